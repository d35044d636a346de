#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/stateful_tensor/detail/tensor_keeper.h>
#include <twinmem/stateful_tensor/ledger.h>

namespace twinmem::detail {

/// Joins the StatefulTensors of one manager to its engine's blocks. Calls need the Lock.
///
/// A payload may be a view of the user's larger buffer, so its storage is never taken over. The
/// block borrows the bytes, and the payload tensor is pointed at a storage of the block's own.
class TensorRegistry final : public TensorKeeper, public EngineClient {
 public:
  explicit TensorRegistry(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}
  ~TensorRegistry() override;
  TensorRegistry(const TensorRegistry&) = delete;
  TensorRegistry& operator=(const TensorRegistry&) = delete;

  TensorId add(const std::shared_ptr<StatefulTensor>& tensor);
  void remove(const std::shared_ptr<StatefulTensor>& tensor);
  [[nodiscard]] Ledger ledger() const;

  [[nodiscard]] bool on_device(const StatefulTensor& tensor) const override;
  at::Tensor payload(const StatefulTensor& tensor, bool write) override;
  void begin_compute(const StatefulTensor& tensor, bool write) override;
  void end_compute(const StatefulTensor& tensor) override;
  void replace(StatefulTensor& tensor, const at::Tensor& payload) override;
  void move(StatefulTensor& tensor, const Where& where) override;
  at::Tensor take(StatefulTensor& tensor) override;

 private:
  struct Member {
    std::shared_ptr<StatefulTensor> tensor;
    /// The payload's version when its writes were last accounted for.
    std::uint32_t version = 0;
  };

  void attach(TensorId id, const at::Tensor& payload);
  void detach(StatefulTensor& tensor);
  void point_at_block(TensorId id, const at::Tensor& payload);
  /// Whether the payload's version has changed since the last call.
  bool written_unannounced(TensorId id) override;

  std::shared_ptr<Engine> engine_;
  std::vector<Member> members_;
  std::int64_t added_count_ = 0;
};

}  // namespace twinmem::detail
