#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/parameter_tracer.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>
#include <twinmem/tracer/monitor.h>

namespace c10 {
class OperatorHandle;
}

namespace twinmem::detail {

/// Sees each op of a tracer's run that takes parameters, keeps only those on the device, and
/// charges the op. An op is seen as the model calls it, above autograd: `linear`, not its parts.
class OpRecorder : public std::enable_shared_from_this<OpRecorder> {
 public:
  explicit OpRecorder(const Device& device) : monitor_(device) {}

  static void check_none_running();
  static void listen_on_this_thread();

  /// `model` must live until `stop`.
  void start(StandIns& model);
  void stop();
  /// Ends the backward of an op, if one is open.
  void end_backward_op();
  /// Needs the Lock, as do the hooks.
  [[nodiscard]] const std::vector<TracedOp>& ops() const { return ops_; }

  std::vector<std::shared_ptr<OpHook>> hooks;
  std::atomic<TrainingPhase> phase = TrainingPhase::Forward;

 private:
  using Stack = std::vector<c10::IValue>;

  struct Parameter {
    NamedTensor named;
    /// A part of its gradient exists, and waits for the rest.
    bool pending = false;
    /// Its gradient has arrived since its latest backward op began.
    bool arrived = false;
  };
  struct Operand {
    std::size_t parameter = 0;
    bool trainable = false;
  };
  /// One op, and the autograd nodes that its forward made.
  struct Call {
    std::string name;
    std::vector<Operand> operands;
    std::uint64_t first_node = 0;
    std::uint64_t end_node = 0;
    /// The backward call that has reached it.
    int backward_id = -1;
    /// Its latest place in `ops_`.
    std::size_t entry = 0;
  };

  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);
  void run(const c10::OperatorHandle& op, c10::DispatchKeySet below, Stack& stack);
  void add_operands(const c10::IValue& value, std::vector<Operand>& operands) const;
  /// Whether an op on `operands` is a part of the open backward op.
  bool resume_backward_op(const std::vector<Operand>& operands);
  void begin_op(Call& call, bool backward);
  void end_forward_op(const std::shared_ptr<Call>& call, c10::ArrayRef<c10::IValue> results);
  void begin_backward_op(const std::shared_ptr<Call>& call);
  /// Leaves only the parameters of an entry on the device, and measures for it from now on.
  void switch_to(std::size_t entry);
  void end_period();
  void set_pending(Parameter& parameter, bool pending);
  void call_hooks(void (OpHook::*hook)(const TracedOp&), std::size_t entry);

  StandIns* model_ = nullptr;
  std::vector<Parameter> parameters_;
  absl::flat_hash_map<StorageKey, std::vector<std::size_t>> by_storage_;
  /// Autograd's hooks refer to these weakly, and so do nothing after the run.
  std::vector<std::shared_ptr<Call>> calls_;
  std::shared_ptr<Call> backward_op_;
  std::int64_t pending_bytes_ = 0;

  std::vector<TracedOp> ops_;
  SyncMemoryMonitor monitor_;
  std::optional<std::size_t> measured_;
  std::shared_ptr<void> pins_;
  bool in_hook_ = false;
};

}  // namespace twinmem::detail
