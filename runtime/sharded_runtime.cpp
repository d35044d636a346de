#include <algorithm>
#include <array>
#include <sstream>

#include <ATen/ops/empty_strided.h>

#include <twinmem/runtime/detail/checkpoint/streaming.h>
#include <twinmem/runtime/detail/checkpoint/training.h>
#include <twinmem/runtime/detail/engine/spilled_storages.h>
#include <twinmem/runtime/detail/sharding/setup.h>
#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem {
namespace {

using detail::fail;
using detail::Lock;
using detail::ShardedWeight;
using detail::Sharder;

constexpr std::array kFigures = {&RankStats::h2d_bytes,        &RankStats::d2h_bytes,
                                 &RankStats::move_volume,      &RankStats::evictions,
                                 &RankStats::gathered_bytes,   &RankStats::reduced_bytes,
                                 &RankStats::share_bytes,      &RankStats::peak_chunk_bytes,
                                 &RankStats::peak_model_bytes, &RankStats::rounds};
/// A weight, its gradient and two moments.
constexpr std::int64_t kCopiesInTraining = 4;

c10::Device origin_of(const ModelTensors& model) {
  if (model.weights.empty() || model.weights[0].tensor.is_meta()) return c10::kCPU;
  return model.weights[0].tensor.device();
}

at::Tensor in_old_layout(const ShardedWeight& weight, const at::Tensor& values) {
  if (values.strides() == c10::IntArrayRef(weight.strides)) return values;
  const at::Tensor old = at::empty_strided(weight.sizes, weight.strides, values.options());
  return old.is_non_overlapping_and_dense() ? old.copy_(values) : values;
}

/// The share, or a copy of it. It is undefined if it went with a file that the user has changed.
at::Tensor readable_share(const at::Tensor& share) {
  if (detail::changed_file_of(share.storage()) == nullptr) return share;
  try {
    return detail::copy_out(share);
  } catch (const DiskError&) {
    return {};
  }
}

/// Collective. This rank's share of each weight, which is undefined if any rank has lost its own.
std::vector<at::Tensor> shares_to_gather(Sharder& sharder) {
  const Lock lock;
  std::vector<at::Tensor> shares;
  std::string has_share;
  for (const ShardedWeight& weight : sharder.model().weights) {
    shares.push_back(readable_share(weight.parameter));
    has_share += shares.back().defined() ? 'y' : 'n';
  }
  for (const std::string& note : sharder.meet("gathering the weights", has_share)) {
    for (std::size_t i = 0; i < shares.size(); ++i) {
      if (note.at(i) == 'n') shares[i].reset();
    }
  }
  return shares;
}

}  // namespace

RankStats& RankStats::operator+=(const RankStats& other) {
  for (const auto figure : kFigures) this->*figure += other.*figure;
  return *this;
}

ShardedRuntime::ShardedRuntime(const ModelTensors& model, c10::Device origin,
                               const detail::Sharded& sharded)
    : Manager(sharded.local->core().engine().shared_from_this()),
      local_(sharded.local),
      sharder_(sharded.sharder),
      thread_limit_(sharded.thread_limit),
      model_(model),
      origin_(origin),
      rank_(sharder_->group().rank()),
      ranks_(sharder_->group().size()),
      ranks_on_host_(sharded.ranks_on_host),
      chunk_bytes_(sharder_->model().chunk_bytes) {}

std::unique_ptr<ShardedRuntime> ShardedRuntime::create(
    const ModelTensors& model, const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
    ManageOptions options, const Sharding& sharding) {
  const c10::Device origin = origin_of(model);
  auto group = std::make_unique<detail::RankGroup>(process_group, options.device.torch_device());
  return std::unique_ptr<ShardedRuntime>(new ShardedRuntime(
      model, origin,
      detail::shard_model(model, std::move(group), std::move(options), sharding, false)));
}

std::unique_ptr<ShardedRuntime> ShardedRuntime::create_unfilled(
    const ModelTensors& model, const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
    ManageOptions options, const Sharding& sharding) {
  const c10::Device origin = origin_of(model);
  auto group = std::make_unique<detail::RankGroup>(process_group, options.device.torch_device());
  return std::unique_ptr<ShardedRuntime>(new ShardedRuntime(
      model, origin,
      detail::shard_model(model, std::move(group), std::move(options), sharding, true)));
}

ShardedRuntime::~ShardedRuntime() {
  if (detail::in_forked_child() || local_->closed()) return;
  try {
    close(false);
  } catch (const std::exception& error) {
    detail::log(detail::LogLevel::Warning, "could not close a runtime: ", error.what());
  }
}

std::shared_ptr<Sharder> ShardedRuntime::sharder(const char* operation) const {
  const Lock lock;
  local_->core().check_open(operation);
  if (!sharder_) fail<StateError>(operation, " is not possible: the runtime is closed");
  return sharder_;
}

const ShardedWeight* ShardedRuntime::find(const at::Tensor& weight) const {
  return sharder("finding a share")->model().find(weight);
}

std::shared_ptr<void> ShardedRuntime::begin_step() {
  const Lock lock;
  sharder("step")->meet_with_gradients(detail::kStepping);
  return sharder("step")->show_shares(true);
}

std::shared_ptr<void> ShardedRuntime::local_shares() {
  const Lock lock;
  return sharder("local_shares")->show_shares(false);
}

std::shared_ptr<void> ShardedRuntime::no_sync() {
  const Lock lock;
  return sharder("no_sync")->hold_gradients_back();
}

void ShardedRuntime::end_iteration() {
  local_->end_iteration();
}

void ShardedRuntime::end_forward() {
  const Lock lock;
  sharder("end_forward")->end_forward();
}

void ShardedRuntime::barrier(const std::string& doing) {
  const Lock lock;
  sharder("barrier")->meet(doing.empty() ? "waiting" : doing);
}

std::shared_ptr<void> ShardedRuntime::use(const std::vector<at::Tensor>& tensors, bool write) {
  std::shared_ptr<void> pins = local_->use(tensors, write);
  const Lock lock;
  if (write && !sharder("use")->showing_shares()) sharder("use")->meet("entering use() to write");
  return pins;
}

std::optional<std::pair<std::int64_t, std::int64_t>> ShardedRuntime::share_range(
    const at::Tensor& weight) const {
  const Lock lock;
  const ShardedWeight* found = find(weight);
  return found != nullptr ? std::optional(std::pair(found->begin, found->end)) : std::nullopt;
}

at::Tensor ShardedRuntime::assemble(const at::Tensor& weight, const at::Tensor& share) {
  const Lock lock;
  const ShardedWeight* found = find(weight);
  if (found == nullptr) fail<InvalidArgumentError>("the tensor is not a weight of this runtime");
  if (!share.defined() || share.dim() != 1 || share.numel() != found->end - found->begin) {
    fail<InvalidArgumentError>("a share of ", found->name, " is flat, with ",
                               found->end - found->begin, " elements on rank ", rank_);
  }
  return in_old_layout(*found, sharder("assemble")->assemble(*found, share));
}

void ShardedRuntime::sum_over_ranks(const at::Tensor& values) {
  const Lock lock;
  if (!values.defined() || values.device() != device().torch_device()) {
    fail<InvalidArgumentError>("sum_over_ranks needs a tensor on ", device().torch_device().str());
  }
  sharder("sum_over_ranks")->sum_over_ranks(values);
}

void ShardedRuntime::save(const std::filesystem::path& folder,
                          const std::vector<ShardedState>& state) {
  detail::save_training(local_->core(), sharder("save").get(), folder, {model_, {}, state});
}

void ShardedRuntime::save(const std::filesystem::path& folder, const optim::Optimizers& optimizers,
                          const std::vector<ShardedState>& state) {
  detail::save_training(local_->core(), sharder("save").get(), folder,
                        {model_, optimizers.list(), state});
}

void ShardedRuntime::load(const std::filesystem::path& path,
                          const std::vector<ShardedState>& state) {
  detail::load_training(local_->core(), sharder("load").get(), path, {model_, {}, state});
}

void ShardedRuntime::load(const std::filesystem::path& path, const optim::Optimizers& optimizers,
                          const std::vector<ShardedState>& state) {
  detail::load_training(local_->core(), sharder("load").get(), path,
                        {model_, optimizers.list(), state});
}

RankStats ShardedRuntime::rank_stats(bool totals) const {
  const Lock lock;
  detail::BufferHome& home = sharder("rank_stats")->home();
  const IterationStats moves =
      totals ? this->totals() : last_iteration().value_or(IterationStats{});
  const detail::Traffic traffic = totals ? home.totals() : home.last_iteration();
  return {
      .h2d_bytes = moves.h2d_bytes,
      .d2h_bytes = moves.d2h_bytes,
      .move_volume = moves.move_volume,
      .evictions = moves.evictions,
      .gathered_bytes = traffic.gathered_bytes,
      .reduced_bytes = traffic.reduced_bytes,
      .share_bytes = model_bytes(Place::Device) + model_bytes(Place::Host) - home.buffer_bytes(),
      .peak_chunk_bytes = traffic.peak_buffer_bytes,
      .peak_model_bytes = moves.peak_model_bytes,
      .rounds = traffic.rounds};
}

std::vector<RankStats> ShardedRuntime::stats_by_rank(bool totals) {
  const RankStats own = rank_stats(totals);
  std::string note;
  for (const auto figure : kFigures) note += detail::text(own.*figure, " ");
  const Lock lock;
  std::vector<RankStats> all;
  for (const std::string& other : sharder("stats_by_rank")->meet("collecting statistics", note)) {
    std::istringstream numbers(other);
    RankStats& stats = all.emplace_back();
    for (const auto figure : kFigures) numbers >> stats.*figure;
  }
  return all;
}

void ShardedRuntime::abandon() {
  const Lock lock;
  if (sharder_) sharder_->drop_chunks();
  sharder_.reset();
  thread_limit_.reset();
  local_->core().abandon();
}

void ShardedRuntime::close(bool gather) {
  if (!sharder_) return;
  const std::vector<ShardedWeight> weights = sharder_->model().weights;
  // Each weight and its gradient.
  std::vector<std::pair<at::Tensor, at::Tensor>> wholes;
  std::int64_t bytes = 0;
  {
    const std::shared_ptr<void> shares = local_shares();
    std::vector<at::Tensor> readable;
    if (gather) readable = shares_to_gather(*sharder_);
    for (std::size_t i = 0; i < readable.size(); ++i) {
      const at::Tensor share = std::exchange(readable[i], {});
      const ShardedWeight& weight = weights[i];
      const at::Tensor& own = weight.parameter;
      const at::Tensor values =
          share.defined()
              ? assemble(own, share)
              : at::empty_strided(weight.sizes, weight.strides, own.options().device(c10::kMeta));
      wholes.emplace_back(values, own.grad().defined() ? assemble(own, own.grad()) : at::Tensor());
      bytes += static_cast<std::int64_t>(values.nbytes());
    }
    {
      const Lock lock;
      sharder_->drop_chunks();
    }
    local_->close();
    const Lock lock;
    sharder_.reset();
    thread_limit_.reset();
  }
  for (const ShardedWeight& weight : weights)
    detail::set_gradient_callback(weight.parameter, nullptr);
  const std::vector<NamedTensor> buffers = std::exchange(model_, {}).buffers;
  if (!gather) return;

  const bool fits = kCopiesInTraining * bytes <= device().capacity() - device().allocated_bytes();
  const c10::Device target = fits ? origin_ : c10::kCPU;
  if (target != origin_) {
    detail::log(detail::LogLevel::Warning, "the whole model's data does not fit on ", origin_.str(),
                ", so close() leaves it on the CPU");
  }
  if (std::ranges::any_of(wholes, [](const auto& each) { return each.first.is_meta(); })) {
    detail::log(detail::LogLevel::Warning, "a file of weights= has changed, so close() leaves the ",
                "weights that some rank had only there on the meta device, without values");
  }
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto [values, gradient] = std::exchange(wholes[i], {});
    detail::assign_data(weights[i].parameter, values.is_meta() ? values : values.to(target));
    weights[i].parameter.mutable_grad() = gradient.defined() ? gradient.to(target) : gradient;
  }
  for (const auto& [name, buffer] : buffers) {
    if (buffer.device() != target) buffer.set_data(buffer.to(target));
  }
}

}  // namespace twinmem
