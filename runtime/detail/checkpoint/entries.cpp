#include <nlohmann/json.hpp>

#include <twinmem/runtime/detail/checkpoint/entries.h>

namespace twinmem::detail {
namespace {

/// The version of the state of twinmem's optimizers.
constexpr int kStateVersion = 1;

}  // namespace

void ModelEntries::add(const std::vector<Piece>& model) {
  for (const Piece& piece : model) {
    check_piece(piece);
    names_.try_emplace(key_of(piece.values), piece.names[0]);
    // An optimizer's weight of a tensor subclass goes by the name of the first tensor inside it.
    if (piece.follows.defined()) names_.try_emplace(key_of(piece.follows), piece.names[0]);
  }
}

WeightNames ModelEntries::name_weights(const OptimizerEntry& optimizer) const {
  WeightNames names;
  for (const OptimizerEntry::Group& group : optimizer.groups) {
    std::vector<std::string>& own = names.by_group.emplace_back();
    for (const at::Tensor& weight : group.weights) {
      if (const auto known = names_.find(key_of(weight)); known != names_.end()) {
        own.push_back(known->second);
        continue;
      }
      own.push_back(text("parameter ", names.outsiders.size(), " outside the model"));
      names.outsiders.push_back(
          {optimizer.section(), {own.back()}, weight, weight.sizes().vec(), 0, weight});
    }
  }
  return names;
}

std::optional<Share> ModelEntries::share_of(const at::Tensor& weight) const {
  const Lock lock;
  return ranks_ != nullptr && weight.defined() ? ranks_->share_of(weight) : std::nullopt;
}

Piece ModelEntries::placed(Piece piece) const {
  const std::optional<Share> share = share_of(piece.follows);
  if (!share) return piece;
  if (piece.values.numel() != share->end - share->begin) {
    fail<InvalidArgumentError>("the state ", piece.names.at(0), " must have the ",
                               share->end - share->begin,
                               " elements of this rank's share of its weight");
  }
  piece.shape = share->whole_shape;
  piece.begin = share->begin;
  return piece;
}

Piece ModelEntries::state_piece(const OptimizerEntry& optimizer, const at::Tensor& weight,
                                const std::string& weight_name, const StatePart& part,
                                const at::Tensor& values) const {
  const Share share = share_of(weight).value_or(Share{weight.sizes().vec(), 0, weight.numel()});
  const bool empty = share.begin == share.end;
  if (!empty && share.begin % part.elements_per_item != 0) {
    fail<InvalidArgumentError>("this rank's share of ", weight_name,
                               " starts inside an item of its ", part.key,
                               ", so a checkpoint cannot hold that");
  }
  return {optimizer.section(),
          {text(weight_name, ".", part.key)},
          values,
          shape_of(part, share.whole_shape),
          share.begin / part.elements_per_item};
}

std::vector<std::pair<std::string, c10::Device>> random_devices(c10::Device runtime_device) {
  std::vector<std::pair<std::string, c10::Device>> devices{{"cpu", c10::kCPU}};
  if (runtime_device.is_cuda()) devices.emplace_back("cuda", runtime_device);
  return devices;
}

std::string progress_to_json(const DeferredUpdates& updates) {
  const Progress progress = updates.progress();
  return nlohmann::ordered_json{{"version", kStateVersion},
                                {"loss_scale", progress.loss_scale},
                                {"finite_steps", progress.finite_steps},
                                {"skipped_steps", progress.skipped_steps}}
      .dump();
}

Progress progress_from_json(const DeferredUpdates& updates, const std::string& json) {
  try {
    const auto saved = nlohmann::json::parse(json);
    if (const auto version = saved.value("version", nlohmann::json()); version != kStateVersion) {
      fail<InvalidArgumentError>("the optimizer state has the format version ", version.dump(),
                                 ", but this twinmem reads version ", kStateVersion,
                                 ". Upgrade twinmem");
    }
    const StepOptions& options = updates.options();
    const bool dynamic = options.loss_scale_growth_interval > 0;
    const Progress progress{dynamic ? saved.at("loss_scale").get<double>() : options.loss_scale,
                            saved.at("finite_steps").get<std::int64_t>(),
                            saved.at("skipped_steps").get<std::int64_t>()};
    require_loss_scale(progress.loss_scale);
    return progress;
  } catch (const nlohmann::json::exception& error) {
    fail<InvalidArgumentError>("the optimizer's saved loss scale is damaged: ", error.what());
  }
}

}  // namespace twinmem::detail
