#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/sharding/rank_group.h>
#include <twinmem/runtime/detail/torch/key.h>

namespace twinmem::detail {

/// While it lives, this thread's ops are sharding's own. Autograd, autocast and the user's dispatch
/// modes do not see them, and they may read a gradient's share.
class OwnOps {
 public:
  OwnOps();
  ~OwnOps();
  OwnOps(const OwnOps&) = delete;
  OwnOps& operator=(const OwnOps&) = delete;

  static bool active();

 private:
  c10::InferenceMode not_inference_{false};
  c10::NoGradGuard no_grad_;
  WithoutKeys unseen_;
};

/// The bytes that went through collectives, the rounds, and the bytes that buffers took, in one
/// iteration or in all.
struct Traffic {
  std::int64_t gathered_bytes = 0;
  std::int64_t reduced_bytes = 0;
  std::int64_t rounds = 0;
  std::int64_t peak_buffer_bytes = 0;
};

/// What the buffers of one runtime share. Calls need the Lock.
class BufferHome {
 public:
  BufferHome(Engine& engine, RankGroup& group) : engine(engine), group(group) {}

  void count(std::int64_t Traffic::* counter, std::int64_t bytes);
  void add_buffer_bytes(std::int64_t bytes);
  [[nodiscard]] std::int64_t buffer_bytes() const { return buffer_bytes_; }
  [[nodiscard]] Traffic last_iteration();
  [[nodiscard]] const Traffic& totals() const { return totals_; }

  Engine& engine;
  RankGroup& group;

 private:
  void follow_iteration();

  std::int64_t iteration_ = 0;
  std::int64_t buffer_bytes_ = 0;
  Traffic current_;
  Traffic last_;
  Traffic totals_;
};

/// A whole chunk of weights or gradients. It is model data, so the policy may evict it whenever it
/// is not pinned: placement never needs a collective. Calls need the Lock.
class Buffer {
 public:
  /// It starts pinned, with no values.
  Buffer(BufferHome& home, const std::string& name, TensorKind kind, std::int64_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  /// Pins it. The result is good until `release`.
  at::Tensor elements(c10::ScalarType type, Access access);
  /// Keeps it pinned for a collective.
  void in_flight(RankGroup::Wait wait) { wait_ = std::move(wait); }
  /// Waits for its collective, if it has one, and unpins it.
  void release();
  void expect_short_life() { home_.engine.expect_short_life(id_); }
  /// Points `storage` into it, for as long as the buffer lives.
  void bind(const c10::Storage& storage, std::int64_t offset_bytes);

  using ListOp = void (*)(at::TensorList targets, at::TensorList sources);
  /// Runs `op` between parts of the buffer and the tensors that they stand for. One call for all
  /// saves launches, and is made unless the buffer leaves too little room for several tensors.
  void for_parts(ListOp op, at::TensorList targets, at::TensorList sources) const;

 private:
  BufferHome& home_;
  TensorId id_;
  std::int64_t bytes_;
  RankGroup::Wait wait_;
  bool pinned_ = true;
};

/// A `Buffer::ListOp`.
void copy_all(at::TensorList targets, at::TensorList sources);

}  // namespace twinmem::detail
