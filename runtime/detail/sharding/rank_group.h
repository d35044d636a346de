#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/functional/function_ref.h>

#include <twinmem/stateful_tensor/device.h>

namespace c10d {
class ProcessGroup;
}

namespace twinmem::detail {

class Engine;

/// A process group, as far as sharding needs it. After a failure of the transport the ranks are out
/// of step for good, so every later call throws the same StateError at once.
///
/// No call holds the Lock while it waits. Until `set_engine`, the caller must not hold it.
class TWINMEM_API RankGroup {
 public:
  /// Orders the compute stream after a collective. Call it once.
  using Wait = std::function<void()>;

  /// Making one is collective.
  RankGroup(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::Device device);
  ~RankGroup();
  RankGroup(const RankGroup&) = delete;
  RankGroup& operator=(const RankGroup&) = delete;

  /// NCCL takes device memory at the first use of each of its algorithms, which would be when the
  /// device is full. This uses them now, and has `device` leave room for more. It is collective.
  void warm_up(const Device& device);

  /// Waits keep the turn of `engine` from now on. It must outlive them.
  void set_engine(Engine& engine) { engine_ = &engine; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Every rank's message. It goes through the group's store, so it waits for no stream and cannot
  /// be confused with a collective of the user's. `doing` is for the error if a rank stays silent.
  std::vector<std::string> exchange(const std::string& message, const std::string& doing);
  /// The same for a text of any length. It uses collectives, so a rank that dies is noticed at
  /// once, but all ranks must be known to have come here.
  std::vector<std::string> all_gather_text(const std::string& own);
  /// Runs `work`, and throws on every rank if it has failed on any.
  void agree(const std::string& doing, const std::function<void()>& work);

  // These work in place on a flat tensor, whose memory must stay where it is until the wait. Rank
  // r's part is the r-th of equal ones.
  [[nodiscard]] Wait all_gather(const at::Tensor& whole);
  [[nodiscard]] Wait reduce_scatter(const at::Tensor& whole);
  [[nodiscard]] Wait all_reduce(const at::Tensor& values);
  [[nodiscard]] Wait broadcast(const at::Tensor& values, int root);

  void check_intact() const;
  /// Says that this rank could not do what the others count on.
  void give_up(const std::string& reason);

 private:
  struct Link;

  /// Runs something that waits for other ranks.
  void without_lock(absl::FunctionRef<void()> wait);
  template <typename Start>
  Wait launch(const char* collective, Start start);

  std::unique_ptr<Link> link_;
  Engine* engine_ = nullptr;
  c10::Device device_;
  int rank_;
  int size_;
  std::string failure_;
};

/// "rank 1", "ranks 0, 2".
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace twinmem::detail
