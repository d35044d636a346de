#include <algorithm>
#include <cstring>

#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/torch/profiler_range.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

std::int64_t bytes_or_none(const std::optional<Size>& limit, std::int64_t whole_bytes) {
  return limit ? limit->bytes_of(whole_bytes) : kNever;
}

}  // namespace

/// Brackets a change of the model data on the device, for the collector.
class Engine::Change {
 public:
  explicit Change(Engine& engine) : engine_(engine) {
    if (engine_.change_depth_++ > 0) return;
    engine_.residency_.list().record_non_model(engine_.collector_.pause());
  }
  ~Change() {
    if (--engine_.change_depth_ == 0) engine_.collector_.resume(engine_.residency_.device_bytes());
  }
  Change(const Change&) = delete;
  Change& operator=(const Change&) = delete;

 private:
  Engine& engine_;
};

std::shared_ptr<Engine> Engine::create(const Device& device,
                                       std::shared_ptr<PlacementPolicy> policy,
                                       const Limits& limits) {
  const Lock lock;
  return {new Engine(device, std::move(policy), limits), [](Engine* engine) {
            if (!in_forked_child()) Lock::run_when_idle([engine] { delete engine; });
          }};
}

Engine::Engine(const Device& device, std::shared_ptr<PlacementPolicy> policy, const Limits& limits)
    : device_(device),
      state_(*device.state()),
      model_data_limit_bytes_(bytes_or_none(limits.model_data_limit, device.total_bytes())),
      planner_(residency_, std::move(policy)),
      accounts_(device.state()),
      transfers_({.owner = this,
                  .device = device.state(),
                  .arena = std::make_shared<HostArena>(
                      device.state(), bytes_or_none(limits.host_limit, physical_host_bytes())),
                  .stalls = accounts_.stalls()},
                 residency_, accounts_),
      collector_(device.state()),
      timer_(state_.streams(), residency_.list()) {
  if (limits.memory_limit) {
    const std::int64_t bytes = limits.memory_limit->bytes_of(device.total_bytes());
    if (bytes > device.total_bytes()) {
      log(LogLevel::Warning, "memory_limit is ", format_bytes(bytes), ", but ", device.name(),
          " has only ", format_bytes(device.total_bytes()));
    }
    cap_.emplace(device.state(), bytes);
  }
  state_.refresh();
  backend().gauge().add(this);
}

Engine::~Engine() {
  shut_down();
}

template <typename Call>
void Engine::each_deferred(Call call) {
  // By index, since a call may add to the list.
  for (std::size_t i = 0; i < deferred_.size(); ++i) {
    if (const auto work = deferred_[i].lock()) call(*work);
  }
}

void Engine::defer(const std::shared_ptr<DeferredWork>& work) {
  bool known = false;
  each_deferred([&](const DeferredWork& other) { known = known || &other == work.get(); });
  if (known) return;
  const auto unused = std::find_if(deferred_.begin(), deferred_.end(),
                                   [](const auto& other) { return other.expired(); });
  (unused != deferred_.end() ? *unused : deferred_.emplace_back()) = work;
}

void Engine::settle(TensorId id) {
  const Request request{id, Access::Read};
  each_deferred([&](DeferredWork& work) { work.before_use(*this, {&request, 1}); });
}

void Engine::settle() {
  each_deferred([](DeferredWork& work) { work.settle(); });
}

void Engine::end_deferring() {
  settle();
  each_deferred([&](DeferredWork& work) { work.forget(*this); });
}

void Engine::gradient_arrived(const at::Tensor& weight) {
  each_deferred([&](DeferredWork& work) { work.gradient_arrived(weight); });
}

void Engine::shut_down() {
  each_deferred([&](DeferredWork& work) { work.forget(*this); });
  deferred_.clear();
  runtime = nullptr;
  backend().gauge().remove(this);
  for (TensorId id = 0; id < residency_.id_count(); ++id) transfers_.remove(id);
  transfers_.let_arena_go();
  cap_.reset();
}

void Engine::check_callable(const char* operation) const {
  if (planner_.asking()) {
    fail<PolicyError>("the policy \"", planner_.policy().name(),
                      "\" called back into its manager (", operation,
                      "). A policy may only read the request that it is given");
  }
  if (in_forked_child()) {
    fail<StateError>(operation,
                     " is not possible in a forked process: managed tensors stay with the ",
                     "parent. Start the process with \"spawn\", or pass it a copy on the CPU");
  }
}

PlacementLimits Engine::limits() const {
  return {.capacity_bytes = state_.capacity_bytes(),
          .model_data_bytes = model_data_limit_bytes_,
          .slack_bytes = state_.slack_bytes()};
}

Conditions Engine::conditions() const {
  const std::int64_t other =
      backend().allocated_bytes() - residency_.device_bytes() - arriving_bytes_;
  return {.limits = limits(),
          .non_model_bytes = std::max<std::int64_t>(other, 0),
          .reclaimable_bytes = backend().gauge().reclaimable_bytes(this)};
}

TensorId Engine::vacant_id(const std::string& name, TensorKind kind) {
  auto& ids = ids_by_name_[name];
  for (const TensorId id : ids) {
    if (!residency_.entry(id).present && residency_.entry(id).kind == kind) return id;
  }
  return ids.emplace_back(residency_.add(name, kind));
}

void Engine::make_room(std::int64_t bytes, bool allocated, const std::string& what) {
  const Conditions now = conditions();
  const std::int64_t limit = allocated ? model_data_limit_bytes_ : now.hard_limit_bytes();
  const std::int64_t excess = residency_.device_bytes() + bytes - limit;
  if (excess <= 0) return;
  if (excess > residency_.held_bytes()) {
    const std::int64_t pinned = residency_.device_bytes() - residency_.held_bytes();
    fail<OutOfMemoryError>("there is no room on the device for ", what, " (", format_bytes(bytes),
                           "): model data may take ",
                           format_bytes(std::max<std::int64_t>(limit, 0)), ", and ",
                           format_bytes(pinned), " of that is pinned. Raise the limit to at least ",
                           pinned + bytes, " bytes of model data");
  }
  transfers_.evict(planner_.relieve(excess, now));
}

void Engine::admit(std::unique_ptr<Block> block) {
  const Change change(*this);
  const TensorId id = block->id();
  const Place place = block->on_device() ? Place::Device : Place::Host;
  if (place == Place::Device) {
    const auto& old = residency_.entry(id);
    const bool replaces_pinned = old.on_device && old.pins > 0;
    make_room(block->bytes() - (replaces_pinned ? old.bytes : 0), true, residency_.name(id));
  }
  transfers_.install(std::move(block), place);
}

void Engine::admit_created(std::unique_ptr<Block> block) {
  const Change change(*this);
  const Request request{block->id(), Access::Create};
  arriving_bytes_ = block->bytes();
  const absl::Cleanup arrived = [this] { arriving_bytes_ = 0; };
  transfers_.install(std::move(block), Place::Host);
  try {
    acquire({&request, 1});
  } catch (...) {
    transfers_.remove(request.id);
    throw;
  }
  unpin(request.id);
}

c10::Storage Engine::make_pinned(const std::string& name, TensorKind kind, std::int64_t bytes) {
  const Change change(*this);
  const Request request{vacant_id(name, kind), Access::Create};
  transfers_.install(transfers_.new_block(request.id, bytes), Place::Host);
  try {
    acquire({&request, 1});
  } catch (...) {
    transfers_.remove(request.id);
    throw;
  }
  return transfers_.block(request.id)->make_storage(0, bytes);
}

c10::Storage Engine::make_zeros(const std::string& name, TensorKind kind, std::int64_t bytes,
                                Place place) {
  const Change change(*this);
  auto block = transfers_.new_block(vacant_id(name, kind), bytes);
  if (place == Place::Device) {
    make_room(bytes, false, name);
    const c10::Storage zeros = device_storage(backend(), bytes);
    bytes_of(zeros).zero_();
    block->take_device_memory(zeros.set_data_ptr({}));
  } else {
    transfers_.reserve_host(*block);
    std::memset(block->host_data(), 0, bytes);
  }
  c10::Storage storage = block->make_storage(0, bytes);
  admit(std::move(block));
  return storage;
}

void Engine::remove(TensorId id) {
  const Change change(*this);
  transfers_.remove(id);
}

void Engine::block_emptied(Block& block) {
  if (follows_storages) remove(block.id());
}

void Engine::block_reloaded(Block& block) {
  accounts_.count_move(Place::Device, residency_.entry(block.id()).kind, block.bytes());
}

void Engine::add_fixed_bytes(std::int64_t bytes) {
  const Change change(*this);
  make_room(bytes, true, "the buffers");
  residency_.add_fixed_bytes(bytes);
  transfers_.note_levels();
}

void Engine::move(TensorId id, Place place) {
  if (residency_.entry(id).on_device == (place == Place::Device)) return;
  const Change change(*this);
  if (place == Place::Host) {
    transfers_.evict({&id, 1});
    return;
  }
  make_room(residency_.entry(id).bytes, false, residency_.name(id));
  transfers_.fetch(id);
}

void Engine::pin(Request request) {
  residency_.pin(request.id, request.access);
  unprepared_.push_back(request.id);
}

void Engine::fetch_demanded(TensorId id) {
  try {
    transfers_.fetch(id);
  } catch (const OutOfMemoryError& error) {
    fail<OutOfMemoryError>("cannot bring ", residency_.name(id), " (",
                           format_bytes(residency_.entry(id).bytes),
                           ") to the device, which holds ", format_bytes(residency_.device_bytes()),
                           " of model data: ", error.what());
  }
}

void Engine::prefetch(const std::vector<TensorId>& ids) {
  prefetching_ = true;
  const absl::Cleanup done = [this] { prefetching_ = false; };
  const std::vector<TensorId> late = std::exchange(late_prefetches_, {});
  bool memory_short = false;
  const auto attempt = [&](TensorId id) {
    try {
      if (!memory_short && !transfers_.block(id)->awaits_cpu) {
        transfers_.fetch(id);
        return;
      }
    } catch (const OutOfMemoryError& error) {
      log(LogLevel::Debug, "a prefetch was put off: ", error.what());
      memory_short = true;
    }
    late_prefetches_.push_back(id);
  };
  for (const TensorId id : ids) attempt(id);
  for (const TensorId id : late) {
    const Block* block = transfers_.block(id);
    if (block == nullptr || block->on_device()) continue;
    if (std::find(ids.begin(), ids.end(), id) != ids.end()) continue;
    if (block->awaits_cpu || residency_.device_bytes() + block->bytes() <=
                                 limits().room_beside(conditions().non_model_bytes)) {
      attempt(id);
    }
  }
}

void Engine::carry_out(const Decision& decision) {
  bool ahead = true;
  try {
    transfers_.evict(decision.evict);
  } catch (const HostMemoryError& error) {
    if (!residency_.list().trace()) throw;
    // A plan can trade many tensors at once, for which the host must hold both sides. What the use
    // itself needs is less.
    log(LogLevel::Debug, "a plan was put off: ", error.what());
    ahead = false;
    const Conditions now = conditions();
    const std::int64_t room = now.limits.room_beside(now.non_model_bytes);
    for (const TensorId id : decision.evict) {
      if (residency_.device_bytes() + residency_.demand_bytes() > room) transfers_.evict({&id, 1});
    }
  }
  for (const TensorId id : decision.demand) {
    if (residency_.entry(id).demanded()) fetch_demanded(id);
  }
  arriving_bytes_ = 0;
  if (!ahead) return;
  // Copies ahead of need are only an attempt to save time, so a lack of memory just ends them.
  try {
    for (const TensorId id : decision.write_back) {
      const auto& entry = residency_.entry(id);
      if (entry.evictable() && entry.dirty && !transfers_.block(id)->exposed)
        transfers_.write_back(id);
    }
  } catch (const HostMemoryError& error) {
    log(LogLevel::Debug, "a write-back was put off: ", error.what());
  }
  prefetch(decision.prefetch);
}

void Engine::adjust() {
  const ProfilerRange range("twinmem::adjust");
  const Change change(*this);
  const Decision& decision = planner_.decide(conditions());
  const bool new_period = residency_.list().record_adjustment();
  if (new_period) {
    timer_.stop();
    collector_.end_period(residency_.host_bytes(), true);
  }
  carry_out(decision);
  // The waits come last, so that the prefetches above do not queue behind them.
  for (const TensorId id : unprepared_) {
    const auto& entry = residency_.entry(id);
    if (entry.pins > 0 && entry.on_device) transfers_.block(id)->prepare(entry.writing);
  }
  unprepared_.clear();
  if (new_period) timer_.start();
}

void Engine::acquire(std::span<const Request> requests) {
  check_callable("an operation on a managed tensor");
  each_deferred([&](DeferredWork& work) { work.before_use(*this, requests); });
  const bool all_pinned =
      std::all_of(requests.begin(), requests.end(), [&](const Request& request) {
        return residency_.entry(request.id).pins > 0 && residency_.entry(request.id).on_device;
      });
  if (!all_pinned && !fits(requests) && pin_holder != nullptr) pin_holder->release_spare_pins();
  for (const Request& request : requests) residency_.pin(request.id, request.access);
  try {
    if (all_pinned) {
      for (const Request& request : requests) {
        transfers_.block(request.id)->prepare(request.access != Access::Read);
      }
    } else {
      for (const Request& request : requests) unprepared_.push_back(request.id);
      adjust();
    }
  } catch (...) {
    for (const Request& request : requests) unpin(request.id);
    throw;
  }
}

bool Engine::fits(std::span<const Request> requests) const {
  std::int64_t bytes =
      residency_.device_bytes() - residency_.held_bytes() + residency_.demand_bytes();
  bool missing = false;
  for (const Request& request : requests) {
    const auto& entry = residency_.entry(request.id);
    if (entry.pins == 0) bytes += entry.bytes;
    missing = missing || !entry.on_device;
  }
  return !missing || bytes <= conditions().hard_limit_bytes();
}

std::int64_t Engine::pinnable_bytes() const {
  return conditions().hard_limit_bytes() - residency_.device_bytes() + residency_.held_bytes();
}

std::int64_t Engine::reclaim(std::int64_t bytes) {
  if (planner_.asking() || prefetching_) return 0;
  const Change change(*this);
  const std::int64_t before = residency_.device_bytes();
  try {
    if (residency_.held_bytes() == 0 && pin_holder != nullptr) pin_holder->release_spare_pins();
    transfers_.evict(planner_.relieve(bytes, conditions()));
  } catch (const OutOfMemoryError& refusal) {
    log(LogLevel::Debug, refusal.what());
  }
  return before - residency_.device_bytes();
}

void Engine::end_iteration(const std::function<void()>& with_new_trace) {
  check_callable("end_iteration");
  const Change change(*this);
  timer_.stop();
  collector_.end_period(residency_.host_bytes(), false);
  const bool warmup = !residency_.list().trace() || accounts_.history().empty();
  const bool steady = residency_.end_iteration();
  if (residency_.list().trace()) {
    collector_.finish();
    if (with_new_trace) with_new_trace();
    // If nothing has left the device by now, the host copies from the start are dead weight.
    const IterationStats totals = accounts_.totals();
    if (warmup && totals.evictions == 0 && totals.d2h_bytes == 0) {
      transfers_.release_replicas();
      transfers_.arena().trim();
    }
  }
  timer_.end_iteration(steady);
  accounts_.end_iteration(steady, collector_.take_peak_bytes());
  transfers_.start_iteration();
  state_.refresh(steady);
  const IterationStats& last = accounts_.history().back();
  log(LogLevel::Info, "iteration ", last.iteration, steady ? "" : " (traced)", ": ", last.h2d_bytes,
      " bytes to the device, ", last.d2h_bytes, " to the host, ", last.evictions, " evictions");
}

std::shared_ptr<const Trace> Engine::trace(bool wait) {
  timer_.collect(wait);
  return residency_.list().trace();
}

}  // namespace twinmem::detail
