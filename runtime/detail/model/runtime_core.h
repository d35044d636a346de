#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <twinmem/runtime/detail/model/changes.h>
#include <twinmem/runtime/detail/model/distribution.h>
#include <twinmem/runtime/detail/model/gate.h>
#include <twinmem/runtime/detail/model/model_data.h>
#include <twinmem/runtime/detail/model/units.h>

namespace twinmem::detail {

/// The most model data that one batch of a list op or of an optimizer step should pin.
std::int64_t batch_bytes_under(const PlacementLimits& limits);

class Activations;
class RuntimeCore;

/// Something that puts work on a runtime's weights off, such as twinmem's optimizer. It is called
/// with the Lock held.
class RuntimeClient {
 public:
  virtual ~RuntimeClient() = default;
  /// Backward has made or added to `weight.grad()`.
  virtual void gradient_arrived(const at::Tensor& weight) = 0;
  /// Runs all that is put off.
  virtual void settle() = 0;
  /// Lets go of all that refers to `runtime`, which stops managing. If the runtime is not yet
  /// `closed()`, its tensors live on and can still be used.
  virtual void leave(RuntimeCore& runtime) = 0;
};

/// A runtime's working parts, and the calls that hooks make. Exported for the Python binding alone.
class TWINMEM_API RuntimeCore : public std::enable_shared_from_this<RuntimeCore> {
 public:
  /// The runtime may be dropped from any thread.
  static std::shared_ptr<RuntimeCore> create(std::shared_ptr<Engine> engine,
                                             ActivationMode activations);
  ~RuntimeCore();
  RuntimeCore(const RuntimeCore&) = delete;
  RuntimeCore& operator=(const RuntimeCore&) = delete;

  /// If it throws, the model is as it was. Tensors on the meta device get memory without values,
  /// and return there if the runtime closes before `mark_filled`.
  /// A caller that `has_own_views` of the weights has warned of the user's itself.
  void take_model(const ModelTensors& model, bool has_own_views = false);
  /// Takes in more tensors, and passes over those that it has. If it throws, no value is lost, and
  /// it can be called again.
  void take_more(const ModelTensors& more);
  /// `take_model` takes the weights without values to need no room on the disk. Call this once it
  /// is known which are read from files of their own. It throws unless the others will fit.
  void check_room_beside_files();
  void mark_filled();
  /// Returns the tensors that still wait for their values to the meta device.
  void give_up_filling();
  /// See `Changes::watch`.
  void watch_changes(const std::vector<at::Tensor>& tensors);
  /// Throws unless `name` suits a new member: see checkpoint/members.h.
  static void check_member_name(const std::string& name);
  /// Has `close` give these back too: views that took the place of a managed tensor, and tensor
  /// subclasses whose gradients are watched.
  void remember(const std::vector<at::Tensor>& tensors);
  /// Throws unless the gradients and state in `growth` will fit, and `op_bytes` at once for
  /// `weight`.
  void check_training(const Growth& growth, std::int64_t op_bytes, const at::Tensor& weight);

  /// Makes sure that `weights` and their gradients are managed, whatever was assigned to them.
  /// Only the thread that `trains_here` looks at the gradients.
  void take_weights(const std::vector<at::Tensor>& weights,
                    const std::function<std::string(std::size_t)>& name_at = nullptr);
  /// Manages the gradient of a shard that PyTorch has cut. Both are the plain tensors inside its
  /// DTensors, which autograd does not see. `is_new` says that the gradient has just been made.
  void take_local_gradient(const at::Tensor& weight, const at::Tensor& gradient, bool is_new);
  /// Manages optimizer state of `weight`. `is_new` says that the running step has just made it.
  void take_state(const at::Tensor& weight, const std::string& key, const at::Tensor& state,
                  bool is_new);
  /// Gives `state` managed memory of its own, with its values unless it is on the meta device.
  void place_state(const at::Tensor& weight, const std::string& key, const at::Tensor& state);
  [[nodiscard]] bool holds(const at::Tensor& tensor) const;
  [[nodiscard]] std::string taken_as(const at::Tensor& tensor) const;

  std::shared_ptr<Units::Call> enter_unit(std::vector<at::Tensor> tensors, std::string name);
  void leave_unit(Units::Call& call, const std::vector<at::Tensor>& outputs, bool pin_backward);
  /// See `Runtime::place_activations`.
  std::shared_ptr<void> place_activations();
  /// Call it before weights are written without an op. A step does so itself.
  void before_weights_change();
  /// See `Activations::stress`.
  void stress_activations();
  std::shared_ptr<void> use(const std::vector<at::Tensor>& tensors, bool write);

  /// Starts an optimizer step on this thread, until the token is dropped. With `adopt`, tensors
  /// that the step makes from managed ones are managed as they appear.
  std::shared_ptr<void> begin_step(bool adopt);
  /// Keeps a step that runs outside `begin_step` apart from saves and loads. See `Gate`.
  [[nodiscard]] std::shared_ptr<void> guard_step();
  /// The same for a save, a load or the like. `operation` must be a literal.
  [[nodiscard]] std::shared_ptr<void> guard(const char* operation);
  /// Whether this is the thread that stepped last, or before any step the one that made the
  /// runtime. PyTorch replaces `.grad` with no lock, so no other thread may read it.
  [[nodiscard]] bool trains_here() const;
  /// Whether the caller is inside a forward pass, a backward pass or a step.
  [[nodiscard]] bool training_now() const;
  /// See `Engine::has_room`.
  [[nodiscard]] bool has_room(std::int64_t bytes) const;
  /// How many gradients backward passes have delivered.
  [[nodiscard]] std::int64_t gradients_arrived() const;
  [[nodiscard]] std::int64_t batch_bytes() const;
  void end_iteration();
  void suspend();
  /// Launches the updates that were put off, unless the runtime is closed.
  void settle();
  /// Throws if the runtime is closed. Else it waits until all model data has its final values.
  void quiesce(const char* operation);

  void close();
  /// Ends management without copying anything. Tensors keep the memory that they point at.
  void abandon();
  [[nodiscard]] bool closed() const;

  /// Throws if the runtime is closed, or if its engine may not be called.
  void check_open(const char* operation) const;

  // These need the Lock.
  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] ModelData& data() { return data_; }
  [[nodiscard]] Changes& changes() { return changes_; }
  /// The members of a C++ program, by name. Python looks its own up in their modules.
  [[nodiscard]] std::map<std::string, ModelTensors>& members() { return members_; }
  /// Null if activations are left alone.
  [[nodiscard]] std::shared_ptr<Activations> activations() const { return activations_; }
  void add_client(const std::shared_ptr<RuntimeClient>& client) { clients_.add(client); }
  /// The runtime does not keep it alive.
  void set_distribution(std::weak_ptr<Distribution> spread) { distribution_ = std::move(spread); }
  /// Null unless the model is sharded.
  [[nodiscard]] std::shared_ptr<Distribution> distribution() const { return distribution_.lock(); }

  /// Whether this thread is in a step that adopts: one that manages the tensors which it makes.
  static bool adopting();
  static void adopt_made(const at::Tensor& source, const at::Tensor& made, TensorKind kind);

 private:
  RuntimeCore(std::shared_ptr<Engine> engine, ActivationMode activations);
  void take_checked(const ModelTensors& model);
  void note_gradient(const at::Tensor& weight, const std::string& name, bool is_new);
  void watch_gradient(const at::Tensor& weight, const std::string& weight_name);

  std::shared_ptr<Engine> engine_;
  ModelData data_;
  Changes changes_;
  std::map<std::string, ModelTensors> members_;
  std::shared_ptr<Units> units_;
  std::shared_ptr<Activations> activations_;
  std::shared_ptr<EngineClient> logits_advice_;
  Clients<RuntimeClient> clients_;
  std::weak_ptr<Distribution> distribution_;
  Gate gate_;
  std::thread::id trainer_ = std::this_thread::get_id();
  /// What an optimizer will add to a model that still waits for its values.
  std::optional<Growth> training_growth_;
  std::int64_t weight_bytes_ = 0;
  std::int64_t gradients_arrived_ = 0;
  bool closed_ = false;
};

}  // namespace twinmem::detail
