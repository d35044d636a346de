#include <algorithm>

#include <absl/container/flat_hash_set.h>

#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/runtime/detail/optim/executors.h>
#include <twinmem/runtime/detail/torch/profiler_range.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

/// Smaller tensors move in packs, and are not worth a job on the CPU.
constexpr std::int64_t kLeastCpuElements = 1 << 18;
/// How far ahead of their use the CPU's weights start back to the device. Each such copy waits for
/// the CPU, and every later copy waits behind it.
constexpr std::int64_t kReloadAheadBytes = std::int64_t{192} << 20;

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

}  // namespace

/// `p.data`, and so pickling, copy a tensor without any op. They do clone its backend metadata,
/// which is the chance to run the weight's update before its bytes are read through the copy.
class DeferredUpdates::CopyTrap final : public c10::BackendMeta {
 public:
  CopyTrap(std::weak_ptr<DeferredUpdates> core, Member& member)
      : core_(std::move(core)), member_(member) {}

  [[nodiscard]] c10::intrusive_ptr<BackendMeta> clone(
      const c10::intrusive_ptr<BackendMeta>& /*self*/) const override {
    if (!Engine::any_deferred() || in_forked_child()) return nullptr;
    try {
      const Lock lock;
      if (const auto core = core_.lock(); core && !core->busy_) core->run(member_);
    } catch (const Error& error) {
      rethrow_through_torch(error);
    }
    return nullptr;
  }

 private:
  std::weak_ptr<DeferredUpdates> core_;
  Member& member_;
};

std::shared_ptr<DeferredUpdates> DeferredUpdates::create(optim::AdamOptions options) {
  return {new DeferredUpdates(std::move(options)), [](DeferredUpdates* core) {
            if (!in_forked_child()) Lock::run_when_idle([core] { delete core; });
          }};
}

DeferredUpdates::DeferredUpdates(optim::AdamOptions options)
    : options_(std::move(options)), control_(options_.loss_scale) {
  cpu_kernels();
}

DeferredUpdates::~DeferredUpdates() {
  Engine::deferred_count -= pending_count_;
}

DeferredUpdates::Member& DeferredUpdates::member_for(const at::Tensor& weight) {
  if (!weight.defined()) fail<InvalidArgumentError>("twinmem's Adam was given an undefined tensor");
  if (const auto found = by_weight_.find(weight.unsafeGetTensorImpl()); found != by_weight_.end()) {
    return *found->second;
  }
  if (options_.accumulate_in_fp32 && weight.requires_grad() && weight.grad_dtype() != c10::kFloat) {
    const at::Tensor earlier = std::exchange(weight.mutable_grad(), {});
    weight.set_grad_dtype(c10::kFloat);
    if (earlier.defined()) weight.mutable_grad() = earlier.to(c10::kFloat);
  }
  Member& member = members_.emplace_back(weight, std::ssize(members_), options_.moments_dtype);
  by_weight_[weight.unsafeGetTensorImpl()] = &member;
  return member;
}

void DeferredUpdates::add(std::span<const at::Tensor> weights) {
  const Lock lock;
  for (const at::Tensor& weight : weights) member_for(weight);
}

void DeferredUpdates::attach(RuntimeCore& runtime) {
  const Lock lock;
  std::int64_t extra_bytes = 0;
  std::int64_t op_bytes = 0;
  const Member* largest = nullptr;
  for (const Member& member : members_) {
    const at::Tensor& weight = member.weight();
    if (!weight.requires_grad() ||
        (member.engine() != nullptr && member.engine() != &runtime.engine()))
      continue;
    const std::int64_t gradient_bytes =
        weight.numel() * (options_.accumulate_in_fp32 ? 4 : weight.element_size());
    if (!weight.grad().defined()) extra_bytes += gradient_bytes;
    extra_bytes += weight.numel() * member.state_bytes_per_element();
    const std::int64_t bytes =
        weight.numel() * weight.element_size() + gradient_bytes + kLeastStagingBytes;
    if (bytes <= op_bytes) continue;
    op_bytes = bytes;
    largest = &member;
  }
  if (largest != nullptr) runtime.check_training(extra_bytes, op_bytes, largest->weight());
  attached_ = runtime.engine().weak_from_this();
  runtime.engine().defer(shared_from_this());
}

void DeferredUpdates::watch(const at::Tensor& tensor, Member& member, Role role) {
  auto& watchers = watchers_[storage_of(tensor)];
  const auto same = [&](const Watcher& other) {
    return other.member == &member && other.role == role;
  };
  if (std::none_of(watchers.begin(), watchers.end(), same)) watchers.push_back({&member, role});
}

void DeferredUpdates::watch_state(Member& member) {
  if (member.engine() == nullptr) return;
  watch(member.values(), member, Role::Weight);
  for (const at::Tensor& tensor : member.state()) {
    if (tensor.defined()) watch(tensor, member, Role::State);
  }
}

void DeferredUpdates::bind(Member& member) {
  member.bind(attached_.lock().get());
  if (Engine* engine = member.engine()) engine->defer(shared_from_this());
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

void DeferredUpdates::gradient_arrived(const at::Tensor& weight) {
  const auto found = by_weight_.find(weight.unsafeGetTensorImpl());
  if (found == by_weight_.end()) return;
  Member& member = *found->second;
  // The sum is measured while it is still on the device, once it is probably complete.
  if (++member.arrivals < member.usual_arrivals) return;
  const at::Tensor& gradient = weight.grad();
  Block* block = block_of(gradient);
  const bool usable_type =
      gradient.scalar_type() == c10::kFloat || format_of(gradient.scalar_type()) != Format::Fp32;
  if (block == nullptr || block->exposed || !usable_type ||
      gradient.strides() != weight.strides() || !gradient.is_non_overlapping_and_dense()) {
    return;
  }
  const Busy busy(*this);
  control_.fit(weight.device(), std::ssize(members_));
  measure(member, gradient);
  member.measured = {gradient.storage().getWeakStorageImpl(), gradient._version()};
  watch(gradient, member, Role::Gradient);
  if (!member.for_cpu) return;
  try {
    const TensorId id = block->id();
    engine_of(*block).transfers().replicate({&id, 1});
  } catch (const HostMemoryError& error) {
    log(LogLevel::Debug, "a write-back was put off: ", error.what());
  }
}

std::vector<std::pair<DeferredUpdates::Member*, PendingUpdate>> DeferredUpdates::prepare_updates(
    const std::vector<UpdateGroup>& groups) {
  std::vector<std::pair<Member*, PendingUpdate>> updates;
  absl::flat_hash_set<const Member*> stepping;
  for (const UpdateGroup& group : groups) {
    for (const at::Tensor& weight : group.weights) {
      Member& member = member_for(weight);
      if (!weight.grad().defined()) continue;
      member.check();
      if (stepping.insert(&member).second)
        updates.emplace_back(&member, PendingUpdate{group.settings});
    }
  }
  std::optional<c10::Device> device;
  for (auto& [member, update] : updates) {
    bind(*member);
    if (std::exchange(device, control_.device()).value_or(control_.device()) != control_.device()) {
      fail<InvalidArgumentError>("twinmem's Adam needs all parameters on one device, but ",
                                 member->name(), " is on ", control_.device().str(),
                                 ". Use an optimizer for each device");
    }
    if (member->engine() == nullptr) member->make_state(Place::Device);
    update.gradient = member->gradient();
    const bool current = member->has_measured(storage_of(update.gradient)) &&
                         member->measured->version == member->weight().grad()._version();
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

void DeferredUpdates::put_off(std::vector<std::pair<Member*, PendingUpdate>> updates) {
  for (auto& [member, update] : updates) {
    member->pending = std::move(update);
    member->count_write();
  }
  pending_count_ += std::ssize(updates);
  Engine::deferred_count += std::ssize(updates);
  watchers_.clear();
  for (Member& member : members_) {
    member.measured.reset();
    member.usual_arrivals = std::exchange(member.arrivals, 0);
    watch_state(member);
    if (!member.pending || member.engine() == nullptr) continue;
    watch(member.pending->gradient, member, Role::Gradient);
    member.weight().unsafeGetTensorImpl()->set_backend_meta(
        c10::make_intrusive<CopyTrap>(weak_from_this(), member));
  }
}

void DeferredUpdates::start_cpu_share() {
  std::vector<Member*> waiting;
  Engine* engine = nullptr;
  std::int64_t elements = 0;
  std::int64_t link_bytes = 0;
  for (Member& member : members_) {
    member.for_cpu = false;
    if (!member.pending || (engine != nullptr && member.engine() != engine)) continue;
    engine = member.engine();
    waiting.push_back(&member);
    elements += member.values().numel();
    link_bytes += member.values().numel() *
                  (member.state_bytes_per_element() - member.values().element_size());
  }
  if (engine == nullptr) return;
  // The verdict is on the current stream, which later uses must follow even if they are on another.
  engine->backend().note_compute_access(nullptr, 0, false);
  // The CPU takes the weights that are needed last, which gives it the whole forward to work in.
  std::stable_sort(waiting.begin(), waiting.end(),
                   [](const Member* a, const Member* b) { return a->needed_at < b->needed_at; });
  const double share = cpu_share();
  double left = share * static_cast<double>(elements);
  for (auto member = waiting.rbegin(); member != waiting.rend(); ++member) {
    const auto count = static_cast<double>((*member)->values().numel());
    if (count / 2 > left) break;
    (*member)->for_cpu = options_.cpu_share || count >= kLeastCpuElements;
    left -= count;
  }
  std::erase_if(waiting, [](const Member* member) { return !member->for_cpu; });
  if (!options_.cpu_share) tuner_.after_step(*engine, elements, link_bytes);
  if (waiting.empty()) return;
  try {
    const at::Tensor& decided = control_.decided();
    host_decided_ = engine->transfers().arena().allocate(decided.numel());
    host_decided_->writer = engine->device().state()->streams().copy(
        Stream::ToHost, host_decided_->data, decided.data_ptr(), decided.numel());
    engine->accounts().count_move(Place::Host, TensorKind::Other, decided.numel());
    for (Member* member : waiting) {
      update_on_cpu(*member, *host_decided_, options_.seed);
      to_reload_.push_back(member);
      block_of(member->values())->awaits_cpu = true;
      watch_state(*member);
    }
  } catch (const HostMemoryError& error) {
    log(LogLevel::Info, "some updates stay on the device: ", error.what());
  }
}

void DeferredUpdates::step(const std::vector<UpdateGroup>& groups, const at::Tensor& outer_scale) {
  settle();
  std::vector<std::pair<Member*, PendingUpdate>> updates;
  at::Tensor squared_norm;
  {
    const Busy busy(*this);
    updates = prepare_updates(groups);
    squared_norm = control_.add_up();
  }
  // Without the Lock, since a collective may have to wait for threads that need it.
  if (options_.sum_over_ranks) options_.sum_over_ranks(squared_norm);
  {
    const Busy busy(*this);
    last_norm_ = control_.judge(options_.max_grad_norm.value_or(0),
                                options_.loss_scale_growth_interval, outer_scale);
    put_off(std::move(updates));
  }
  // The step is taken, so a failure from here on must not invite a second call. What could not be
  // started stays queued for its next use.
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

void DeferredUpdates::reload_up_to(const Member& member) {
  const auto bytes_of = [](const Member& other) {
    return static_cast<std::int64_t>(other.values().nbytes());
  };
  const auto queued = [](const Member& other) {
    const Block* block = block_of(other.values());
    return block != nullptr && block->awaits_cpu;
  };
  while (!to_reload_.empty() &&
         (queued(member) || reloading_bytes_ < bytes_of(member) + kReloadAheadBytes)) {
    const Member& next = *to_reload_.front();
    to_reload_.pop_front();
    reloading_bytes_ += bytes_of(next);
    if (Block* block = block_of(next.values())) {
      block->awaits_cpu = false;
      block->reload();
    }
  }
  reloading_bytes_ -= bytes_of(member);
}

void DeferredUpdates::run(Member& member) {
  if (!member.pending) return;
  const ProfilerRange range("twinmem::update");
  const Busy busy(*this);
  Engine* engine = member.engine();
  if (engine != nullptr) engine->check_callable("an update that was put off");
  if (member.pending->on_cpu) {
    reload_up_to(member);
    engine->device().state()->streams().wait(*member.pending->on_cpu, engine->accounts().stalls());
  } else {
    update_on_device(member, control_, options_.seed);
    watch_state(member);
  }
  member.pending.reset();
  member.needed_at = ++run_count_;
  --Engine::deferred_count;
  if (--pending_count_ > 0) return;
  to_reload_.clear();
  reloading_bytes_ = 0;
  host_decided_.reset();
  tuner_.after_updates();
}

void DeferredUpdates::settle() {
  // The Lock is given up in between, which is when a finished gradient is freed.
  for (Member& member : members_) {
    const Lock lock;
    run(member);
  }
}

void DeferredUpdates::before_use(Engine& engine, std::span<const Request> requests) {
  if (busy_) return;
  for (const Request& request : requests) {
    const bool write = request.access != Access::Read;
    const Block* block = engine.transfers().block(request.id);
    if ((!write && pending_count_ == 0) || block == nullptr) continue;
    for (const c10::StorageImpl* storage : block->storages()) {
      const auto found = watchers_.find(storage);
      if (found == watchers_.end()) continue;
      for (const auto [member, role] : absl::InlinedVector<Watcher, 1>(found->second)) {
        if (role == Role::Gradient) {
          // Gradients come and go, so the address may be another's by now.
          if (write && member->has_measured(storage)) member->measured.emplace();
          if (write && member->pending && storage_of(member->pending->gradient) == storage)
            run(*member);
          continue;
        }
        run(*member);
        if (!write || role != Role::Weight) continue;
        const Busy busy(*this);
        member->before_outside_write();
      }
    }
  }
}

void DeferredUpdates::forget(Engine& engine) {
  const Busy busy(*this);
  for (Member& member : members_) {
    if (member.engine() != &engine) continue;
    if (member.pending) {
      if (member.pending->on_cpu)
        engine.device().state()->streams().synchronize(*member.pending->on_cpu);
      --pending_count_;
      --Engine::deferred_count;
    } else if (engine.runtime != nullptr && !engine.runtime->closed()) {
      member.reconcile();
    }
    member.unbind();
  }
  to_reload_.clear();
  reloading_bytes_ = 0;
  if (pending_count_ == 0) host_decided_.reset();
  tuner_ = {};
}

}  // namespace twinmem::detail
