#include <algorithm>

#include <ATen/ops/tensor.h>
#include <absl/cleanup/cleanup.h>
#include <absl/container/flat_hash_set.h>

#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/optim/advice.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/runtime/detail/optim/executors.h>
#include <twinmem/runtime/detail/optim/kernels/cpu_loops.h>
#include <twinmem/runtime/detail/optim/kernels/launch.h>
#include <twinmem/runtime/detail/torch/profiler_range.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

StepOptions checked(StepOptions options) {
  const double norm = options.max_grad_norm.value_or(1);
  require(norm > 0, "max_grad_norm", norm, "above zero");
  require_loss_scale(options.loss_scale);
  require_not_negative("loss_scale_growth_interval",
                       static_cast<double>(options.loss_scale_growth_interval));
  const double cpu_share = options.cpu_share.value_or(0);
  require(cpu_share >= 0 && cpu_share <= 1, "cpu_share", cpu_share, "in [0, 1]");
  // A bad TWINMEM_SIMD is refused here, so that the kernels need not throw.
  chosen_simd();
  return options;
}

/// The ranks that hold the shares of these weights, or null if they are whole. It looks at all
/// weights, since a rank whose shares are empty or have no gradient must take part in the sum too.
std::shared_ptr<Distribution> ranks_of(const std::vector<UpdateGroup>& groups) {
  std::optional<std::shared_ptr<Distribution>> common;
  for (const UpdateGroup& group : groups) {
    for (const at::Tensor& weight : group.weights) {
      std::shared_ptr<Distribution> own = distribution_of(weight);
      if (!own && (weight.numel() == 0 || !weight.requires_grad())) continue;
      if (own && own->ranks() == 1) own = nullptr;
      if (!common) common = own;
      if (own == *common) continue;
      fail<InvalidArgumentError>(
          "twinmem's optimizer has weights of a sharded model and others beside them, so it cannot "
          "tell their joint norm. Shard them together, use an optimizer for each, or in C++ give "
          "the option sum_over_ranks");
    }
  }
  return common.value_or(nullptr);
}

}  // namespace

DeferredUpdates::Busy::Busy(DeferredUpdates& owner) : owner_(owner) {
  // Another thread may have given up the Lock in the middle of an update.
  for (const auto& joined : std::vector(owner.joined_)) {
    if (const auto runtime = joined.lock()) runtime->engine().await_turn();
  }
  outer_ = std::exchange(owner.busy_, true);
}

std::shared_ptr<DeferredUpdates> DeferredUpdates::create(StepOptions options) {
  return {new DeferredUpdates(checked(std::move(options))), DeleteWhenIdle()};
}

DeferredUpdates::DeferredUpdates(StepOptions options)
    : options_(std::move(options)), control_(options_.loss_scale), cpu_share_(options_.cpu_share) {}

DeferredUpdates::~DeferredUpdates() = default;

DeferredUpdates::Member* DeferredUpdates::find(const at::Tensor& weight) const {
  const auto found = by_weight_.find(key_of(weight));
  return found != by_weight_.end() ? found->second : nullptr;
}

DeferredUpdates::Member& DeferredUpdates::take_in(const at::Tensor& weight,
                                                  const std::shared_ptr<const UpdateRule>& rule) {
  if (!weight.defined()) {
    fail<InvalidArgumentError>("twinmem's optimizer was given an undefined tensor");
  }
  if (Member* known = find(weight)) return *known;
  if (options_.accumulate_in_fp32 && weight.requires_grad() && weight.grad_dtype() != c10::kFloat) {
    const at::Tensor earlier = std::exchange(weight.mutable_grad(), {});
    weight.set_grad_dtype(c10::kFloat);
    if (earlier.defined()) weight.mutable_grad() = earlier.to(c10::kFloat);
  }
  Member& member = members_.emplace_back(weight, std::ssize(members_), rule);
  by_weight_[key_of(weight)] = &member;
  return member;
}

void DeferredUpdates::add(const std::vector<UpdateGroup>& groups) {
  const Lock lock;
  for (const UpdateGroup& group : groups) {
    for (const at::Tensor& weight : group.weights) take_in(weight, group.rule).set_rule(group.rule);
  }
}

void DeferredUpdates::set_local_shard(const at::Tensor& weight, LocalShard shard) {
  const Lock lock;
  member_of(weight).set_local_shard(std::move(shard));
  norm_factors_.reset();
}

void DeferredUpdates::set_sum_over_ranks(std::function<void(at::Tensor&)> sum) {
  const Lock lock;
  options_.sum_over_ranks = std::move(sum);
}

void DeferredUpdates::attach(RuntimeCore& runtime) {
  const Lock lock;
  Growth growth;
  std::int64_t op_bytes = 0;
  const Member* largest = nullptr;
  for (const Member& member : members_) {
    const at::Tensor& weight = member.weight();
    const RuntimeCore* owner = member.runtime();
    if (!member.trains() || (owner != nullptr && owner != &runtime)) continue;
    const std::int64_t gradient_bytes =
        weight.numel() * (options_.accumulate_in_fp32 ? 4 : weight.element_size());
    const auto add = [&](std::int64_t bytes) {
      growth.bytes += bytes;
      growth.largest_bytes = std::max(growth.largest_bytes, bytes);
      ++growth.tensor_count;
    };
    if (!weight.grad().defined()) add(gradient_bytes);
    for (const StatePart& part : member.parts()) add(part.bytes(weight.numel()));
    const std::int64_t bytes =
        weight.numel() * weight.element_size() + gradient_bytes + least_staging_bytes(member);
    if (bytes <= op_bytes) continue;
    op_bytes = bytes;
    largest = &member;
  }
  advise_on_host_memory(runtime);
  if (largest != nullptr) runtime.check_training(growth, op_bytes, largest->weight());
  attached_ = runtime.weak_from_this();
  join(runtime);
  // A write that comes before a weight's next step must find its remainder.
  const Busy busy(*this);
  for (Member& member : members_) {
    if (member.pending || member.runtime() != &runtime || !member.remainder().defined()) continue;
    if (!distribution_of(member.weight()) && member.state_fits()) bind(member);
  }
}

void DeferredUpdates::join(RuntimeCore& runtime) {
  const auto same = [&](const auto& other) { return other.lock().get() == &runtime; };
  if (std::ranges::any_of(joined_, same)) return;
  joined_.push_back(runtime.weak_from_this());
  runtime.add_client(shared_from_this());
  runtime.engine().add_client(shared_from_this());
  advise_on_host_memory(runtime);
}

void DeferredUpdates::advise_on_host_memory(RuntimeCore& runtime) const {
  std::vector<at::Tensor> weights;
  std::int64_t state_bytes = 0;
  for (const Member& member : members_) {
    if (!member.trains()) continue;
    weights.push_back(member.values());
    state_bytes += member.state_bytes();
  }
  advise_8bit_state(runtime, weights, state_bytes);
}

void DeferredUpdates::watch(const at::Tensor& tensor, Member& member, Role role) {
  auto& watchers = watchers_[storage_key(tensor)];
  const auto same = [&](const Watcher& other) {
    return other.member == &member && other.role == role;
  };
  if (std::none_of(watchers.begin(), watchers.end(), same)) watchers.push_back({&member, role});
}

void DeferredUpdates::watch_state(Member& member) {
  if (member.runtime() == nullptr) return;
  watch(member.values(), member, Role::Weight);
  for (const StateTensor& each : member.state()) watch(each.tensor, member, Role::State);
}

void DeferredUpdates::bind(Member& member, bool stepping) {
  const auto attached = attached_.lock();
  member.bind(attached && !attached->closed() ? attached.get() : nullptr, stepping);
  if (RuntimeCore* runtime = member.runtime()) join(*runtime);
  if (!warned_of_cuts_ && member.cut_inside_granules()) {
    warned_of_cuts_ = true;
    log(LogLevel::Warning, "the ranks share ", member.name(), " in the middle of a block, so such ",
        "weights keep fp32 state",
        member.local_shard() ? "" : ". Shard the model with the option whole_blocks");
  }
  watch_state(member);
  control_.fit(member.weight().device(), std::ssize(members_));
}

void DeferredUpdates::measure(Member& member, const at::Tensor& gradient) {
  Pins pins;
  pins.add(gradient, Access::Read);
  pins.acquire();
  member.measured.emplace();
  control_.measure(member.index(), gradient.const_data_ptr(), gradient.numel(),
                   format_of(gradient.scalar_type()));
}

/// Measures a gradient while it is still on the device, so that `step` need not fetch it again.
void DeferredUpdates::gradient_arrived(const at::Tensor& weight) {
  Member* member = find(weight);
  if (member == nullptr || !member->arrivals.add()) return;
  const Busy busy(*this);
  const at::Tensor& gradient = weight.grad();
  const Managed found = locate(gradient);
  const bool usable_type =
      gradient.scalar_type() == c10::kFloat || format_of(gradient.scalar_type()) != Format::Fp32;
  if (!found || found.engine->exposed(found.id) || !usable_type ||
      gradient.strides() != weight.strides() || !gradient.is_non_overlapping_and_dense()) {
    return;
  }
  control_.fit(weight.device(), std::ssize(members_));
  measure(*member, gradient);
  member->measured = {gradient.storage().getWeakStorageImpl(), version_of(gradient)};
  watch(gradient, *member, Role::Gradient);
  if (!member->for_cpu) return;
  try {
    found.engine->write_back(found.id);
  } catch (const HostMemoryError& error) {
    log(LogLevel::Debug, "a write-back was put off: ", error.what());
  }
}

DeferredUpdates::Updates DeferredUpdates::prepare_updates(const std::vector<UpdateGroup>& groups) {
  Updates updates;
  absl::flat_hash_set<const Member*> stepping;
  for (const UpdateGroup& group : groups) {
    for (const at::Tensor& weight : group.weights) {
      Member& member = take_in(weight, group.rule);
      if (!weight.grad().defined()) continue;
      member.check(*group.rule);
      if (!stepping.insert(&member).second) continue;
      member.set_rule(group.rule);
      updates.emplace_back(&member, PendingUpdate{});
    }
  }
  std::optional<c10::Device> device;
  for (auto& [member, update] : updates) {
    bind(*member, true);
    if (std::exchange(device, control_.device()).value_or(control_.device()) != control_.device()) {
      fail<InvalidArgumentError>("twinmem's optimizer needs all parameters on one device, but ",
                                 member->name(), " is on ", control_.device().str(),
                                 ". Use an optimizer for each device");
    }
    if (member->runtime() == nullptr) member->make_state(Place::Device);
    update.gradient = member->gradient();
    const bool current = member->has_measured(storage_key(update.gradient)) &&
                         member->measured->version == version_of(member->weight().grad());
    if (!current) measure(*member, update.gradient);
  }
  for (Member& member : members_) {
    if (!member.measured || stepping.contains(&member)) continue;
    control_.unmeasure(member.index());
    member.measured.reset();
  }
  if (!device && !members_.empty())
    control_.fit(members_.front().weight().device(), std::ssize(members_));
  return updates;
}

/// This rank's part of the squared norm. Elements that several ranks hold count once in the sum.
at::Tensor DeferredUpdates::own_squared_norm() {
  std::vector<double> factors;
  factors.reserve(members_.size());
  for (const Member& member : members_) {
    factors.push_back(member.local_shard() ? 1.0 / member.local_shard()->replicas : 1);
  }
  if (std::ranges::count(factors, 1.0) == std::ssize(factors)) return control_.add_up();
  if (!norm_factors_.defined() || norm_factors_.numel() != std::ssize(factors) ||
      norm_factors_.device() != control_.device()) {
    norm_factors_ = at::tensor(factors, at::TensorOptions(at::kDouble)).to(control_.device());
  }
  return control_.add_up(norm_factors_);
}

void DeferredUpdates::put_off(Updates updates) {
  for (auto& [member, update] : updates) {
    member->pending = std::move(update);
    member->count_write();
  }
  pending_count_ += std::ssize(updates);
  watchers_.clear();
  for (Member& member : members_) {
    member.measured.reset();
    member.arrivals.end_step();
    watch_state(member);
    if (!member.pending || member.runtime() == nullptr) continue;
    watch(member.pending->gradient, member, Role::Gradient);
    set_alias_callback(member.weight(), [weak = weak_from_this(), &member] {
      if (const auto self = weak.lock()) self->run_before_alias(member);
    });
  }
}

/// `p.data`, and so pickling, make an alias whose bytes can then be read without any op.
void DeferredUpdates::run_before_alias(Member& member) {
  if (pending_count_ == 0 || in_forked_child()) return;
  try {
    const Lock lock;
    if (RuntimeCore* runtime = member.runtime()) runtime->engine().await_turn();
    if (!busy_) run(member);
  } catch (const Error& error) {
    rethrow_through_torch(error);
  }
}

void DeferredUpdates::start_cpu_share() {
  std::vector<Member*> waiting;
  RuntimeCore* runtime = nullptr;
  for (Member& member : members_) {
    member.for_cpu = false;
    if (!member.pending || (runtime != nullptr && member.runtime() != runtime)) continue;
    runtime = member.runtime();
    waiting.push_back(&member);
  }
  if (runtime == nullptr) return;
  Engine& engine = runtime->engine();
  // The verdict is on the current stream. This makes later uses follow it even if they are on
  // another.
  engine.backend().note_compute_access(nullptr, 0, false);
  std::ranges::stable_sort(waiting, {}, &Member::needed_at);
  const std::vector<Slot*> chosen = cpu_share_.choose(engine, {waiting.begin(), waiting.end()});
  const absl::Cleanup watch_new_state = [&] {
    for (Slot* slot : chosen) {
      auto& member = static_cast<Member&>(*slot);
      member.for_cpu = true;
      watch_state(member);
    }
  };
  cpu_share_.start(engine, chosen, control_, options_.seed);
}

/// Enters the gate of each runtime that manages one of the weights.
std::vector<std::shared_ptr<void>> DeferredUpdates::guard_step(
    const std::vector<UpdateGroup>& groups) {
  const Lock lock;
  std::vector<std::shared_ptr<RuntimeCore>> runtimes;
  for (const UpdateGroup& group : groups) {
    for (const at::Tensor& weight : group.weights) {
      RuntimeCore* runtime = weight.defined() ? runtime_of(weight) : nullptr;
      if (runtime == nullptr || (!runtimes.empty() && runtimes.back().get() == runtime)) continue;
      runtimes.push_back(runtime->shared_from_this());
    }
  }
  std::vector<std::shared_ptr<void>> guards;
  guards.reserve(runtimes.size());
  for (const auto& runtime : runtimes) guards.push_back(runtime->guard_step());
  return guards;
}

void DeferredUpdates::step(const std::vector<UpdateGroup>& groups, const at::Tensor& outer_scale) {
  const auto guards = guard_step(groups);
  settle();
  Updates updates;
  at::Tensor squared_norm;
  std::shared_ptr<Distribution> ranks;
  {
    const Busy busy(*this);
    updates = prepare_updates(groups);
    if (!options_.sum_over_ranks) ranks = ranks_of(groups);
    squared_norm = own_squared_norm();
  }
  // All ranks must clip by the same norm, and skip together.
  if (options_.sum_over_ranks) options_.sum_over_ranks(squared_norm);
  if (ranks) ranks->sum_over_ranks(squared_norm);
  {
    const Busy busy(*this);
    last_norm_ = control_.judge(options_.max_grad_norm.value_or(0),
                                options_.loss_scale_growth_interval, outer_scale);
    put_off(std::move(updates));
  }
  // The step has been counted, so an error from here on would make the caller take it twice. An
  // update that cannot be started stays pending instead.
  try {
    for (Member& member : members_) {
      const Lock lock;
      if (member.pending && member.unguarded()) run(member);
    }
    const Busy busy(*this);
    start_cpu_share();
  } catch (const Error& error) {
    log(LogLevel::Warning, "some updates wait for their next use: ", error.what());
  }
}

void DeferredUpdates::run(Member& member) {
  if (!member.pending) return;
  const ProfilerRange range("twinmem::update");
  const Busy busy(*this);
  // Another thread may have run it while this one waited for its turn.
  if (!member.pending) return;
  RuntimeCore* runtime = member.runtime();
  if (runtime != nullptr) runtime->engine().check_callable("an update that was put off");
  if (member.pending->on_cpu) {
    cpu_share_.await(runtime->engine(), member);
  } else {
    launch(member);
    watch_state(member);
  }
  member.pending.reset();
  member.needed_at = ++run_count_;
  if (--pending_count_ == 0) cpu_share_.finish_step(runtime ? &runtime->engine() : nullptr);
}

void DeferredUpdates::launch(Member& member) {
  // Training must meet the error, but nothing may keep the user from the weights.
  const auto must_finish = [&] { return member.runtime() && !member.runtime()->training_now(); };
  try {
    update_on_device(member, control_, options_.seed);
    return;
  } catch (const OutOfMemoryError&) {
    if (!must_finish()) throw;
  } catch (const HostMemoryError&) {
    if (!must_finish()) throw;
  }
  rescue_update(member, control_, options_.seed);
}

void DeferredUpdates::settle() {
  // The Lock is given up after each update, which is when its gradient is freed.
  for (Member& member : members_) {
    const Lock lock;
    run(member);
  }
}

void DeferredUpdates::settle_when_idle() noexcept {
  if (!in_forked_child()) Lock::run_when_idle([self = shared_from_this()] { self->settle(); });
}

void DeferredUpdates::before_use(Engine& engine, std::span<const Request> requests) {
  if (busy_) return;
  for (const Request& request : requests) {
    const bool write = request.access != Access::Read;
    if (!write && pending_count_ == 0) continue;
    for (const StorageKey storage : engine.storages(request.id)) {
      const auto found = watchers_.find(storage);
      if (found == watchers_.end()) continue;
      for (const auto [member, role] : absl::InlinedVector<Watcher, 1>(found->second)) {
        if (role == Role::Gradient) {
          // Gradients come and go, so the key may be another storage's by now.
          if (write && member->has_measured(storage)) member->measured.emplace();
          if (write && member->pending && storage_key(member->pending->gradient) == storage)
            run(*member);
          continue;
        }
        run(*member);
        if (!write) continue;
        const Busy busy(*this);
        if (masters_kept_ == 0 && storage_key(member->values()) == storage) {
          member->before_outside_write();
        }
        // Whoever writes a remainder is loading it for the weight as that is now.
        const at::Tensor remainder = member->remainder();
        if (role == Role::State && engine.storages(request.id).size() == 1 && remainder.defined() &&
            storage_key(remainder) == storage) {
          member->accept_weight();
        }
      }
    }
  }
}

void DeferredUpdates::leave(RuntimeCore& runtime) {
  const Busy busy(*this);
  for (Member& member : members_) {
    if (member.runtime() != &runtime) continue;
    if (member.pending) {
      if (member.pending->on_cpu) runtime.engine().device().synchronize();
      --pending_count_;
    } else if (!runtime.closed()) {
      member.reconcile();
    }
    set_alias_callback(member.weight(), nullptr);
    member.unbind();
  }
  cpu_share_.forget_engine(pending_count_ > 0);
  std::erase_if(joined_, [&](const auto& other) {
    return other.expired() || other.lock().get() == &runtime;
  });
}

}  // namespace twinmem::detail
