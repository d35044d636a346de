#include <algorithm>

#include <ATen/ops/empty.h>
#include <nlohmann/json.hpp>

#include <twinmem/runtime/detail/checkpoint/stored_state.h>

namespace twinmem::detail {

bool converts(const std::string& saved_kind, const std::string& kind) {
  const auto both_among = [&](std::initializer_list<std::string_view> kinds) {
    return std::ranges::count(kinds, saved_kind) > 0 && std::ranges::count(kinds, kind) > 0;
  };
  return saved_kind != kind && (both_among({"twinmem AdamW", "twinmem AdamW8bit", "torch AdamW"}) ||
                                both_among({"twinmem Adam", "torch Adam"}));
}

void convert_settings(nlohmann::json& settings) {
  if (settings.value("amsgrad", false)) {
    fail<InvalidArgumentError>(
        "the checkpoint's optimizer uses amsgrad, which only it can go on with");
  }
  for (const char* key :
       {"foreach", "fused", "capturable", "differentiable", "fp32_state", "twinmem_loss_scale"}) {
    settings.erase(key);
  }
}

StoredState find_state(CheckpointReader& reader, const std::string& section,
                       const std::string& name, const Share& share,
                       const std::vector<StateParts>& forms, const std::vector<std::string>& keys) {
  const auto listed = [&](const StatePart& part) { return std::ranges::count(keys, part.key) > 0; };
  auto form = std::ranges::find_if(forms, [&](const StateParts& each) {
    return std::ranges::any_of(
        each, [&](const StatePart& part) { return part.is_moment() && listed(part); });
  });
  if (form == forms.end()) form = forms.begin();
  StoredState stored{.begin = share.begin};
  if (std::ranges::none_of(*form, listed)) return stored;
  for (StatePart part : *form) {
    const std::string full = text(name, ".", part.key);
    if (!listed(part) && !part.is_moment()) continue;
    if (!listed(part))
      fail<InvalidArgumentError>(reader.origin(), " lacks the ", part.key, " of ", name);
    // A stock optimizer keeps its moments in the type of the weight.
    const TensorType* type = reader.type_of(section, full);
    if (type != nullptr && c10::isFloatingType(part.dtype) && c10::isFloatingType(type->dtype)) {
      part.dtype = type->dtype;
    }
    const std::int64_t first = share.begin / part.elements_per_item;
    const std::int64_t count = share.begin < share.end ? part.items(share.end) - first : 0;
    const at::Tensor stand_in = at::empty({count}, at::device(c10::kMeta).dtype(part.dtype));
    reader.check({{section, {full}, stand_in, shape_of(part, share.whole_shape), first}}, false);
    stored.source.parts.push_back(part);
  }
  stored.source.read = [&reader, section, name](const StatePart& part, std::int64_t first,
                                                const at::Tensor& items) {
    reader.read_items(section, text(name, ".", part.key), first, items);
  };
  return stored;
}

}  // namespace twinmem::detail
