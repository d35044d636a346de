// An engine's life, its iterations and its limits.
#include <algorithm>

#include <absl/cleanup/cleanup.h>

#include <twinmem/placement/detail/saved_trace.h>
#include <twinmem/placement/detail/schedule/trace_parts.h>
#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/engine/packing.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>

namespace twinmem::detail {
namespace {

/// After so many passes under a plan of their own, the iteration may never end. It is then no
/// longer timed or sampled, which would cost time and memory for ever.
constexpr std::int64_t kPassesOfEndlessRun = 16;

std::int64_t bytes_or_none(const std::optional<Size>& limit, std::int64_t whole_bytes) {
  return limit ? limit->bytes_of(whole_bytes) : kNever;
}

}  // namespace

Managed locate(const c10::Storage& storage) {
  const Block* block = Block::of(storage);
  if (block == nullptr) return {};
  return {static_cast<Engine*>(block->owner()), block->id()};
}

Engine::Change::Change(Engine& engine) : engine_(engine) {
  Lock::check_held();
  if (engine_.change_depth_++ > 0) return;
  Residency& residency = engine_.residency_;
  const std::int64_t other_bytes = engine_.collector_.pause();
  const Residency::Totals& activations = residency.activations();
  residency.foresight().record_non_model(other_bytes - activations.device_bytes -
                                         engine_.given_back_bytes_);
  engine_.most_model_bytes_ = std::max(engine_.most_model_bytes_, residency.model_data().bytes());
  engine_.most_other_bytes_ = std::max(
      engine_.most_other_bytes_, other_bytes + activations.host_bytes - residency.kept_bytes());
}

Engine::Change::~Change() {
  if (--engine_.change_depth_ == 0)
    engine_.collector_.resume(engine_.residency_.model_data().device_bytes);
}

std::shared_ptr<Engine> Engine::create(const Device& device,
                                       std::shared_ptr<PlacementPolicy> policy,
                                       const Limits& limits, Payloads payloads) {
  const Lock lock;
  return {new Engine(device, std::move(policy), limits, payloads), DeleteWhenIdle()};
}

Engine::Engine(const Device& device, std::shared_ptr<PlacementPolicy> policy, const Limits& limits,
               Payloads payloads)
    : device_(device),
      state_(*device.state()),
      payloads_(payloads),
      model_data_limit_bytes_(bytes_or_none(limits.model_data_limit, device.total_bytes())),
      planner_(residency_, std::move(policy)),
      accounts_(device.state()),
      transfers_({.owner = this,
                  .device = device.state(),
                  .arena = std::make_shared<HostArena>(
                      device.state(), bytes_or_none(limits.host_limit, physical_host_bytes())),
                  .stalls = accounts_.stalls()},
                 residency_, accounts_, [this](TensorId id) { return written_unannounced(id); }),
      collector_(device.state()),
      timer_(state_.streams(), residency_.list()),
      pass_timer_(state_.streams(), residency_.foresight().pass()) {
  open_disk(limits);
  if (planner_.policy().follows_passes()) residency_.foresight().plan_by_passes();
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
  begin_phase(false);
}

Engine::~Engine() {
  shut_down();
}

void Engine::shut_down() {
  await_turn();
  clients_.clear();
  backend().gauge().remove(this);
  transfers_.close_disk();
  for (TensorId id = 0; id < residency_.id_count(); ++id) transfers_.remove(id);
  transfers_.let_arena_go();
  cap_.reset();
}

void Engine::check_callable(const char* operation) const {
  if (in_forked_child()) {
    fail<StateError>(operation,
                     " is not possible in a forked process: managed tensors stay with the ",
                     "parent. Start the process with \"spawn\", or pass it a copy on the CPU");
  }
  await_turn();
  if (planner_.asking()) {
    fail<PolicyError>("the policy \"", planner_.policy().name(),
                      "\" called back into its manager (", operation,
                      "). A policy may only read the request that it is given");
  }
}

bool Engine::await_turn() const {
  Lock::check_held();
  if (!turn_.kept_by_other()) return false;
  // The other thread may drop the engine once it is back.
  const auto alive = weak_from_this().lock();
  turn_.await();
  return true;
}

void Engine::wait_unlocked(absl::FunctionRef<void()> wait) {
  const Lock lock;
  const absl::Cleanup back = [this] {
    if (emptied_.empty()) return;
    Lock::run_when_idle([self = shared_from_this(), ids = std::exchange(emptied_, {})] {
      for (const TensorId id : ids) {
        Block* block = self->transfers_.block(id);
        if (block != nullptr && block->storages().empty()) self->block_emptied(*block);
      }
    });
  };
  turn_.keep_during(wait);
}

void Engine::run_undisturbed(absl::FunctionRef<void()> work) {
  await_turn();
  const Change change(*this);
  wait_unlocked(work);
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
          .reclaimable_bytes = backend().gauge().reclaimable_bytes(this),
          .lasting_bytes = lasting_bytes_,
          .stepping = stepping_};
}

Usage Engine::usage() const {
  const std::int64_t fixed_bytes = residency_.fixed_bytes();
  const Residency::Totals& model = residency_.model_data();
  return {.device_bytes = model.device_bytes,
          .pinned_bytes = model.device_bytes - model.held_bytes - fixed_bytes,
          .fixed_bytes = fixed_bytes,
          .host_bytes = model.host_bytes};
}

TensorId Engine::last_used(TensorKind kind) const {
  TensorId last = -1;
  for (TensorId id = 0; id < residency_.id_count(); ++id) {
    if (entry(id).kind == kind && (last < 0 || entry(id).last_use > entry(last).last_use))
      last = id;
  }
  return last;
}

std::int64_t Engine::free_bytes(bool for_activation) const {
  const Conditions now = conditions().with_activations(
      for_activation ? kNever : residency_.activations().device_bytes);
  return now.limits.room_beside(now.non_model_bytes) - residency_.device_bytes();
}

void Engine::check_limit(std::int64_t bytes, const std::string& need,
                         const std::string& way_out) const {
  const std::int64_t limit = std::min(model_data_limit_bytes_, state_.capacity_bytes());
  if (bytes <= limit) return;
  fail<OutOfMemoryError>(limit == model_data_limit_bytes_ ? "model_data_limit" : "the memory limit",
                         " is ", format_bytes(limit), ", but ", need, ". Raise it to at least ",
                         bytes, " bytes", way_out);
}

std::int64_t Engine::host_capacity_bytes(std::int64_t freed_bytes) const {
  const HostArena& arena = transfers_.arena();
  return std::min(arena.limit_bytes(),
                  arena.mapped_bytes() + HostArena::unmapped_room_bytes() + freed_bytes);
}

void Engine::check_total(const Growth& growth) const {
  const std::int64_t device_room = limits().room_beside(0);
  const std::int64_t total = residency_.model_data().bytes() + growth.bytes;
  if (total <= device_room) return;
  const std::int64_t host_room = host_capacity_bytes(growth.freed_host_bytes);
  const std::int64_t host_limit = transfers_.arena().limit_bytes();
  // A tensor leaves before another comes, so both are on the host for a moment. And the one that
  // leaves may free more of the device than the other takes.
  const std::int64_t away =
      total - std::max<std::int64_t>(device_room - 2 * growth.largest_bytes, 0);
  const std::int64_t needed = HostArena::bytes_for(
      away, total / std::max<std::int64_t>(residency_.id_count() + growth.tensor_count, 1));
  if (needed <= host_room) return;
  if (has_disk()) return check_disk_room(growth, needed);
  fail<HostMemoryError>(
      "the model data will take ", format_bytes(total), ", but the device may hold ",
      format_bytes(device_room), " and the host ", format_bytes(host_room),
      host_room == host_limit ? " (host_limit)" : " (its available RAM)",
      ". Allow more of either, or let disk= name a folder to spill to. ",
      "With room to swap, the host needs at least ", needed, " bytes", transfers_.arena().advice());
}

bool Engine::has_room(std::int64_t bytes) const {
  if (bytes <= free_bytes()) return true;
  const Conditions now = conditions();
  const std::int64_t in_reach = now.limits.capacity_bytes - now.limits.slack_bytes -
                                now.non_model_bytes - residency_.device_bytes() +
                                residency_.held_bytes();
  return bytes <= in_reach &&
         (has_disk() || transfers_.arena().has_room(bytes + residency_.host_bytes()));
}

std::string Engine::explain(std::int64_t asked_bytes) const {
  // Inside a change, the request is for model data, which a smaller batch would not shrink.
  const std::int64_t kept = residency_.device_bytes() - residency_.held_bytes();
  const bool own = change_depth_ > 0;
  std::string advice =
      text("twinmem has ", format_bytes(usage().device_bytes), " of model data there, and ",
           format_bytes(kept), " of that is in use or is buffers. ",
           conditions().advice(kept + (own ? asked_bytes : 0), own ? 0 : asked_bytes));
  if (own) return advice;
  clients_.each([&](const EngineClient& client) { advice += client.advise(*this, asked_bytes); });
  return advice;
}

void Engine::begin_phase(bool stepping) {
  lasting_bytes_ = conditions().non_model_bytes;
  stepping_ = stepping;
}

void Engine::end_pass() {
  if (residency_.foresight().records_pass()) pass_timer_.end_iteration(residency_.end_pass());
}

void Engine::begin_call(PassKind kind, std::string_view module) {
  begin_phase(kind == PassKind::Step);
  Foresight& foresight = residency_.foresight();
  if (!foresight.note_call(kind, module)) return;
  const Change change(*this);
  end_pass();
  foresight.set_limits(room_limits(limits()));
  foresight.begin_pass(kind, module);
  if (foresight.guided_passes() < kPassesOfEndlessRun) return;
  timer_.give_up();
  collector_.finish();
}

void Engine::end_backward() {
  if (residency_.foresight().kind() == PassKind::Training) begin_call(PassKind::AfterBackward);
}

void Engine::end_iteration() {
  check_callable("end_iteration");
  const Change change(*this);
  timer_.stop();
  collector_.end_period(residency_.model_data().host_bytes, false);
  given_back_bytes_ = 0;
  end_pass();
  const bool first = !residency_.list().trace() || accounts_.history().empty();
  const Outcome outcome = residency_.end_iteration();
  const bool steady = is_steady(outcome);
  if (residency_.list().trace()) {
    collector_.finish();
    // Packs are of use only to a model that moves. What packing moves counts for this iteration.
    if (payloads_ == Payloads::FollowStorages && accounts_.current().evictions > 0 &&
        !std::exchange(packed_, true)) {
      Packer(residency_, transfers_, limits()).pack_small_tensors();
    }
    // If nothing has left the device by now, the host copies from the start are dead weight.
    const IterationStats totals = accounts_.totals();
    if (first && totals.evictions == 0 && totals.d2h_bytes == 0) {
      transfers_.release_replicas();
      transfers_.arena().trim();
    }
  }
  timer_.end_iteration(outcome);
  if (has_disk()) transfers_.disk()->end_iteration();
  accounts_.end_iteration(steady, collector_.take_peak_bytes());
  transfers_.start_iteration();
  state_.refresh(steady);
  begin_phase(false);
  const IterationStats& last = accounts_.history().back();
  log(LogLevel::Info, "iteration ", last.iteration, steady ? "" : " (traced)", ": ", last.h2d_bytes,
      " bytes to the device, ", last.d2h_bytes, " to the host, ", last.evictions, " evictions");
}

void Engine::follow_saved_trace(const Trace& saved, const std::string& source) {
  check_callable("load_trace");
  if (residency_.list().trace()) {
    fail<StateError>("load_trace stands in for the warm-up, which is over. Call it before the ",
                     "first iteration");
  }
  const bool fits_policy = places_activations_ || !has_activations(saved);
  detail::follow_saved_trace(residency_, fits_policy ? saved : with_resident_activations(saved),
                             source);
  if (payloads_ == Payloads::FollowStorages) {
    Packer(residency_, transfers_, limits()).restore_packs();
  }
}

std::shared_ptr<const Trace> Engine::trace(bool wait) {
  timer_.collect(wait);
  if (residency_.list().trace() || warmup()) return residency_.list().trace_as_taken();
  pass_timer_.collect(wait);
  return residency_.foresight().pass().trace_as_taken();
}

}  // namespace twinmem::detail
