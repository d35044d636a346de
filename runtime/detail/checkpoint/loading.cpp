#include <algorithm>
#include <iterator>
#include <optional>
#include <set>

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <twinmem/runtime/detail/checkpoint/loading.h>
#include <twinmem/runtime/detail/checkpoint/stages.h>
#include <twinmem/runtime/detail/checkpoint/streaming.h>
#include <twinmem/runtime/detail/optim/rules/adam.h>
#include <twinmem/runtime/detail/torch/random_state.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

using nlohmann::json;

constexpr const char* kWayOut =
    "Build it as it was, or load the weights alone (in Python, pass optimizers=False)";

/// Whether a weight that is about to be loaded is read from a file of the user's. If that file has
/// changed, the weight lets go of it, so that the load can repair the run.
bool stays_in_own_file(const at::Tensor& weight) {
  const Lock lock;
  const Managed found = locate(weight);
  const DiskFile* file = found ? found.engine->own_file(found.id) : nullptr;
  if (file == nullptr) return false;
  if (!file->changed()) return true;
  found.engine->forget_disk_values(found.id);
  return false;
}

}  // namespace

Restoration::Restoration(RuntimeCore& runtime, Distribution* ranks,
                         const std::filesystem::path& path)
    : runtime_(runtime),
      model_(ranks),
      reader_(path),
      description_(json::parse(reader_.index().extra)) {}

void Restoration::understand(absl::FunctionRef<void()> work) const {
  try {
    work();
  } catch (const json::exception& error) {
    fail<InvalidArgumentError>("the index of ", reader_.origin(), " is damaged: ", error.what());
  }
}

std::size_t Restoration::optimizer_count(const std::string& role) const {
  const auto list = description_.find(role + "s");
  return list != description_.end() ? list->size() : 0;
}

void Restoration::add_model(const std::vector<Piece>& pieces, bool convert) {
  model_.add(pieces);
  for (const Piece& piece : pieces) model_pieces_.push_back(model_.placed(piece));
  reader_.check(model_pieces_, convert);
}

void Restoration::check(const std::vector<Piece>& pieces) {
  std::vector<Piece> placed;
  placed.reserve(pieces.size());
  for (const Piece& piece : pieces) placed.push_back(model_.placed(piece));
  reader_.check(placed, false);
}

void Restoration::add(const std::vector<Piece>& pieces) {
  check(pieces);
  for (const Piece& piece : pieces) pieces_.push_back(model_.placed(piece));
}

at::Tensor Restoration::read_now(const std::string& section, const std::string& name) {
  const TensorType* type = reader_.type_of(section, name);
  if (type == nullptr) {
    fail<InvalidArgumentError>("the index of ", reader_.origin(), " is damaged: it lacks ", name);
  }
  // The index's shape is believed only once the files have confirmed it.
  Piece piece{section,
              {name},
              at::empty(type->shape, at::device(c10::kMeta).dtype(type->dtype)),
              type->shape};
  reader_.check({piece}, false);
  piece.values = staging_tensor(type->numel(), type->dtype).view(type->shape);
  reader_.read({piece});
  return piece.values;
}

void Restoration::add_random_state() {
  understand([&] {
    const json& by_rank = description_.at("random");
    if (std::ssize(by_rank) != model_.ranks()) return;
    for (const auto& [key, device] : random_devices(runtime_.engine().device().torch_device())) {
      for (const json& pair : by_rank.at(model_.rank()).at("dict")) {
        if (pair.at(0) != key) continue;
        const at::Tensor state = read_now(kExtraSection, pair.at(1).at("tensor"));
        on_finish([device, state] { set_random_state(device, state); });
      }
    }
  });
}

void Restoration::resolve_numbers(const std::string& section, json& node) {
  if (node.is_object() && node.contains("tensor")) {
    const at::Tensor value = read_now(section, node["tensor"]);
    if (value.numel() == 1) node = value.item<double>();
  } else if (node.is_structured()) {
    for (json& item : node) resolve_numbers(section, item);
  }
}

std::string Restoration::with_numbers(const OptimizerEntry& optimizer, const std::string& json) {
  auto node = json::parse(json);
  resolve_numbers(optimizer.section(), node);
  return node.dump();
}

/// The settings of the saved group that has the same weights as each of ours. Order plays no part.
std::vector<std::string> Restoration::match_groups(const json& saved, const WeightNames& names,
                                                   bool converted) const {
  std::vector<std::string> settings;
  for (const std::vector<std::string>& group : names.by_group) {
    const std::set<std::string> own(group.begin(), group.end());
    std::optional<std::vector<std::string>> least_difference;
    const json* nearest = nullptr;
    for (const json& other : saved) {
      std::vector<std::string> difference;
      std::ranges::set_symmetric_difference(own, other.at("weights").get<std::set<std::string>>(),
                                            std::back_inserter(difference));
      if (least_difference && least_difference->size() <= difference.size()) continue;
      least_difference = std::move(difference);
      nearest = &other;
    }
    const std::vector<std::string> difference = least_difference.value_or(group);
    if (nearest == nullptr || !difference.empty() || saved.size() != names.by_group.size()) {
      fail<InvalidArgumentError>(
          "the optimizer's parameter groups are not those of the checkpoint: group ",
          settings.size(), " differs in ", difference.empty() ? "nothing" : some_of(difference),
          ". ", kWayOut);
    }
    json options = nearest->at("options");
    if (converted) convert_settings(options);
    settings.push_back(options.dump());
  }
  return settings;
}

SavedOptimizer Restoration::add_optimizer(const OptimizerEntry& optimizer) {
  WeightNames names = model_.name_weights(optimizer);
  SavedOptimizer found;
  understand([&] {
    const json& saved = description_.at(json::json_pointer(optimizer.pointer()));
    const auto kind = saved.at("kind").get<std::string>();
    const bool converted = converts(kind, optimizer.kind);
    if (kind != optimizer.kind && !converted) {
      fail<InvalidArgumentError>("the checkpoint is of a ", kind, ", not a ", optimizer.kind, ". ",
                                 kWayOut);
    }
    found.settings = match_groups(saved.at("groups"), names, converted);
    add(names.outsiders);
    if (converted) {
      on_finish([kind, own = optimizer.kind] {
        log(LogLevel::Warning, "the state of a ", kind, " was converted for a ", own);
      });
    }
    if (optimizer.updates) {
      const Progress progress = converted && saved.at("extra").empty()
                                    ? Progress{optimizer.updates->options().loss_scale}
                                    : progress_from_json(*optimizer.updates, saved["extra"].dump());
      on_finish([updates = optimizer.updates, progress] { updates->load_progress(progress); });
    } else if (converted) {
      found.converted_steps.emplace();
    } else {
      return;
    }
    for (std::size_t i = 0; i < optimizer.groups.size(); ++i) {
      for (std::size_t j = 0; j < names.by_group[i].size(); ++j) {
        const std::string& name = names.by_group[i][j];
        add_state(optimizer, optimizer.groups[i].weights[j], name,
                  saved.at("state").value(name, json::array()), converted, found);
      }
    }
  });
  found.names = std::move(names.by_group);
  return found;
}

void Restoration::add_state(const OptimizerEntry& optimizer, const at::Tensor& weight,
                            const std::string& name, const json& pairs, bool converted,
                            SavedOptimizer& found) {
  const std::shared_ptr<DeferredUpdates> updates = optimizer.updates;
  const std::vector<StateParts> forms =
      updates ? updates->forms(weight) : make_adam8bit_rule({})->forms(weight.scalar_type());
  std::int64_t step = 0;
  std::vector<std::string> keys;
  for (const json& pair : pairs) {
    if (pair.at(0) == "step") {
      json count = pair.at(1);
      resolve_numbers(optimizer.section(), count);
      step = count.get<std::int64_t>();
      require_not_negative("a saved step count", static_cast<double>(step));
    } else {
      keys.push_back(pair.at(0).is_string() ? pair[0].get<std::string>() : pair[0].dump());
    }
  }
  const Share share =
      model_.share_of(weight).value_or(Share{weight.sizes().vec(), 0, weight.numel()});
  const StoredState stored = find_state(reader_, optimizer.section(), name, share, forms, keys);
  for (const std::string& key : keys) {
    if (stored.source.find(key) == nullptr) found.other_key = text("\"", key, "\"");
  }
  if (!updates) {
    if (!stored.source.parts.empty()) found.converted_steps.value()[name] = step;
    for_stock_[key_of(weight)] = stored;
    return;
  }
  for (const StatePart& part : converted ? StateParts() : updates->parts(weight)) {
    const StatePart* saved = stored.source.find(part.key);
    if (saved == nullptr || !part.is_moment() || saved->dtype == part.dtype) continue;
    fail<InvalidArgumentError>("the optimizer keeps no ", c10::toString(saved->dtype), " ",
                               part.key, " for ", name, ". Build it as it was when it was saved");
  }
  with_state_.insert(key_of(weight));
  const bool has_state = !stored.source.parts.empty();
  if (has_state) on_reserve([=] { updates->make_state(weight); });
  on_finish([=] {
    // Asking for the state settles what the optimizer makes of the new weight, so it comes first.
    const WeightState present = updates->state(weight);
    WeightState read{step};
    std::vector<StateTensor> targets;
    for (const StatePart& part : has_state ? updates->parts(weight) : StateParts()) {
      targets.push_back({part, present.find(part.key)});
      read.parts.push_back({std::string(part.key), targets.back().tensor});
    }
    fill_state(stored.source, targets, weight, stored.begin);
    updates->load_state(weight, read, DeferredUpdates::Source::Saved);
  });
}

void Restoration::add_moments(const at::Tensor& weight, const at::Tensor& first,
                              const at::Tensor& second) {
  const std::vector<StateTensor> targets{{{adam_keys::kFirst, first.scalar_type()}, first},
                                         {{adam_keys::kSecond, second.scalar_type()}, second}};
  on_finish([=, stored = for_stock_.at(key_of(weight))] {
    fill_state(stored.source, targets, weight, stored.begin);
  });
}

void Restoration::reserve() {
  for (const auto& work : reserving_) work();
}

void Restoration::read() {
  for (const Piece& piece : model_pieces_) {
    // A frozen weight that was written again would need room in the spill file.
    if (stays_in_own_file(piece.values) && reader_.has_same_bytes(piece)) continue;
    // An optimizer that keeps more precision than the weight must hear of the write.
    if (!masters_kept_ && !with_state_.contains(key_of(piece.values))) {
      const Lock lock;
      if (const Managed found = locate(piece.values)) {
        found.engine->announce({found.id, Access::Write});
      }
    }
    reader_.read({piece});
  }
  reader_.read(pieces_);
  for (const auto& work : finishing_) work();
}

void load_checkpoint(RuntimeCore& runtime, Distribution* ranks, const std::filesystem::path& path,
                     absl::FunctionRef<void(Restoration&)> plan) {
  const std::shared_ptr<void> no_step = runtime.guard("load");
  runtime.before_weights_change();
  // State that is made in inference mode could never be updated.
  const c10::InferenceMode ordinary_tensors(false);
  Stages stages(ranks, "loading a checkpoint");
  std::optional<Restoration> restoration;
  stages.run([&] {
    plan(restoration.emplace(runtime, ranks, path));
    restoration->reader().check_index();
    runtime.quiesce("load");
  });
  stages.run([&] { restoration->reserve(); });
  stages.run([&] {
    restoration->read();
    runtime.quiesce("load");
  });
}

}  // namespace twinmem::detail
