#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/model/aliasing.h>
#include <twinmem/runtime/detail/model/flat_buffers.h>

namespace twinmem::detail {

/// Warns if a weight that is about to get new memory on `device` has a view outside the model.
void warn_of_earlier_views(const ModelTensors& model, c10::Device device);

/// Takes PyTorch tensors into an engine. Calls need the Lock.
///
/// It manages storages, not tensors, since ties and views share one. It keeps no tensor alive: a
/// block goes when its storage does.
class ModelData {
 public:
  explicit ModelData(Engine& engine) : engine_(engine) {}

  /// Throws, with nothing changed, if the model cannot work under the engine's limits.
  void check(const ModelTensors& model) const;
  /// Tensors on the meta device get memory without values, here and in `take_buffers`.
  void take_weights(const std::vector<NamedTensor>& weights);
  void take_buffers(const std::vector<NamedTensor>& buffers);
  /// Ends the loading of a model. If that failed, what was on the meta device returns there.
  void end_loading(bool filled);

  /// Manages a tensor that may be managed already, or may have been given other memory. A view of a
  /// buffer that others refer to is left where it is.
  void take(const at::Tensor& tensor, const std::string& name, TensorKind kind);
  /// Manages a tensor that the iteration has just made and that nothing else writes.
  void take_new(const at::Tensor& tensor, const std::string& name, TensorKind kind);
  /// Gives `tensor` managed memory of its own, with its values unless it is on the meta device.
  void take_apart(const at::Tensor& tensor, const std::string& name, TensorKind kind);
  [[nodiscard]] bool holds(const at::Tensor& tensor) const;
  /// The name that `tensor` itself was taken under, or empty.
  [[nodiscard]] std::string taken_as(const at::Tensor& tensor) const;
  /// The same, but a view has the name of its memory.
  [[nodiscard]] std::string name_of(const at::Tensor& tensor) const;

  /// Counts `tensor` among those that were taken, without moving it.
  void remember(const at::Tensor& tensor, const std::string& name);
  /// The tensors that were taken and still exist.
  [[nodiscard]] std::vector<at::Tensor> tensors() const;
  /// Drops the weak references to them, which stand in the way of `torch.utils.swap_tensors`.
  void forget_tensors();
  /// Tries again to take the views that `take` left where they are, and warns once if some stay.
  void review_views();
  /// Where the first weights were when they were taken.
  [[nodiscard]] c10::Device origin() const { return origin_; }
  [[nodiscard]] bool loading() const { return !unfilled_.empty(); }
  /// The weights that came without values and are read from files of their own. Until
  /// `count_stored`, all that came without values are taken to be.
  [[nodiscard]] Growth stored(bool only_frozen) const;
  void count_stored();

 private:
  struct Record {
    WeakTensor tensor;
    std::string name;
  };

  struct Streamed {
    TensorId id = 0;
    std::int64_t bytes = 0;
    bool frozen = false;
    bool in_own_file = true;
  };

  void remember_model_tensor(const NamedTensor& named);
  /// Copies tensors that share bytes into one new storage.
  void take_copy(const AliasGroup& aliases, TensorKind kind);
  /// Copies the parts of the buffer that `tensor` is in, if nothing else refers to it.
  void take_part(const at::Tensor& tensor, const std::string& name, TensorKind kind);
  void move_to_device(const at::Tensor& tensor);

  Engine& engine_;
  absl::flat_hash_map<TensorKey, Record> records_;
  /// Tensors that wait for their values, each with its former self on the meta device.
  std::vector<std::pair<at::Tensor, at::Tensor>> unfilled_;
  FlatBuffers flat_buffers_;
  std::vector<Streamed> streamed_;
  bool warned_of_views_ = false;
  std::size_t records_after_purge_ = 0;
  c10::Device origin_ = c10::kCPU;
};

}  // namespace twinmem::detail
