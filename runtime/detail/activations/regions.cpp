#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <c10/core/GradMode.h>

#include <twinmem/runtime/detail/activations/activations.h>
#include <twinmem/runtime/detail/activations/regions.h>
#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

/// How far a recomputation has got in its region.
struct Cursor {
  std::weak_ptr<Region> region;
  std::size_t next = 0;

  /// The record of the op that `op` repeats. After one op that differs, there are no more.
  std::unique_ptr<KeptResults::Record> advance(const CostlyOp& op) {
    const auto alive = region.lock();
    if (!alive || next == alive->ops.size() || alive->ops[next].signature != op.signature()) {
      region.reset();
      return nullptr;
    }
    const Lock lock;
    return std::move(alive->ops[next++].record);
  }
};

/// A non-reentrant checkpoint recomputes inside the unpack hook, under one more pair of hooks.
struct HookedRun {
  Cursor cursor;
  std::size_t depth = 0;
  /// As in the forward, ops count from the first save on.
  bool started = false;
  HookedRun* outer = nullptr;
};

/// A reentrant checkpoint recomputes in its own node, after unpacking its inputs.
struct NodeRun {
  Cursor cursor;
  int backward_id = -1;
  std::uint64_t node_number = 0;

  [[nodiscard]] bool running() const {
    return backward_id == running_backward_id() && node_number == running_node_number();
  }
};

thread_local HookedRun* hooked_run = nullptr;
/// Points at the thread's `NodeRun` once it has one.
thread_local NodeRun* node_run = nullptr;
/// A kernel may call further costly ops, which a kept result would skip.
thread_local bool inside_op = false;

std::shared_ptr<void> start_hooked_run(const std::shared_ptr<Region>& region) {
  hooked_run = new HookedRun{{region}, user_hooks().depth + 1, false, hooked_run};
  return std::shared_ptr<HookedRun>(hooked_run, [](const HookedRun* run) {
    hooked_run = run->outer;
    delete run;
  });
}

void start_node_run(const std::shared_ptr<Region>& region) {
  struct ThreadRun {
    NodeRun run;
    ThreadRun() { node_run = &run; }
    ~ThreadRun() { node_run = nullptr; }
  };
  thread_local ThreadRun own;
  if (running_backward_id() < 0 || own.run.running()) return;
  const std::uint64_t node = running_node_number();
  // A function's node is made before its forward runs, so earlier ops are not the function's.
  const auto first = std::ranges::upper_bound(region->ops, node, {}, &Region::Op::node_number);
  own.run = {
      {region, static_cast<std::size_t>(first - region->ops.begin())}, running_backward_id(), node};
}

/// The recomputation that an op of this thread belongs to, or null.
Cursor* current_cursor() {
  if (hooked_run != nullptr) {
    const bool counts = hooked_run->started && hooked_run->depth == user_hooks().depth;
    return counts ? &hooked_run->cursor : nullptr;
  }
  return node_run != nullptr && !node_run->cursor.region.expired() && node_run->running()
             ? &node_run->cursor
             : nullptr;
}

/// The region that an op of the forward belongs to, or null.
std::shared_ptr<Region> current_region(OpenRegions& open) {
  if (const UserHooks hooks = user_hooks(); hooks.depth > open.outer_depth) {
    const auto found = std::ranges::find(open.hooked, hooks, &OpenRegions::Hooked::hooks);
    return found != open.hooked.end() ? found->region : nullptr;
  }
  if (c10::GradMode::is_enabled()) {
    open.without_gradients.reset();
  } else if (!open.without_gradients) {
    open.without_gradients = std::make_shared<Region>();
  }
  return open.without_gradients;
}

void run_in_forward(CostlyOp& op, ForwardScope& scope) {
  const std::shared_ptr<Region> region = current_region(*scope.regions);
  const auto owner = scope.owner.lock();
  if (!region || !owner) return op.run();
  Region::Op entry{op.signature(), next_node_number()};
  entry.record = owner->kept().run_first(op, scope);
  region->has_records = region->has_records || entry.record;
  region->ops.push_back(std::move(entry));
}

}  // namespace

bool recomputing_under_hooks() {
  return hooked_run != nullptr;
}

std::function<std::shared_ptr<void>()> follow_save(ForwardScope* scope) {
  const UserHooks hooks = user_hooks();
  if (hooked_run != nullptr) {
    hooked_run->started = hooked_run->started || hooks.depth == hooked_run->depth;
    return nullptr;
  }
  if (scope == nullptr) return nullptr;
  OpenRegions& open = *scope->regions;
  std::erase_if(open.hooked, [&](const OpenRegions::Hooked& each) {
    return each.hooks.depth >= hooks.depth && each.hooks != hooks;
  });
  if (hooks.depth <= open.outer_depth) {
    const std::shared_ptr<Region> region = std::exchange(open.without_gradients, nullptr);
    if (!region || !region->has_records) return nullptr;
    return [region] {
      start_node_run(region);
      return nullptr;
    };
  }
  if (open.hooked.empty() || open.hooked.back().hooks != hooks) {
    open.hooked.push_back({hooks, keep_user_hooks(), std::make_shared<Region>()});
  }
  const std::shared_ptr<Region>& region = open.hooked.back().region;
  if (!region->has_records) return nullptr;
  return [region] { return start_hooked_run(region); };
}

void run_in_region(CostlyOp& op) {
  if (inside_op) return op.run();
  Cursor* cursor = current_cursor();
  const auto scope = hooked_run == nullptr ? current_forward_scope() : nullptr;
  if ((cursor == nullptr && !scope) || !runs_plainly() || in_forked_child()) return op.run();
  inside_op = true;
  const absl::Cleanup outside = [] { inside_op = false; };
  if (cursor == nullptr) return run_in_forward(op, *scope);
  const std::unique_ptr<KeptResults::Record> record = cursor->advance(op);
  // A custom function's own backward runs without gradients, and repeats nothing.
  if (record && (hooked_run != nullptr || c10::GradMode::is_enabled())) {
    KeptResults::run_again(op, *record);
  } else {
    op.run();
  }
}

}  // namespace twinmem::detail
