#include <array>
#include <chrono>
#include <random>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/model/agreement.h>
#include <twinmem/runtime/detail/sharding/mailbox.h>
#include <twinmem/runtime/detail/sharding/rank_group.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/device_state.h>

namespace twinmem::detail {
namespace {

/// NCCL chooses its algorithm and protocol by the size of a message.
constexpr std::array<std::int64_t, 3> kWarmUpBytes = {4 << 10, 1 << 20, 32 << 20};
/// For what NCCL still takes later, such as buffers for point-to-point calls or another group.
constexpr std::int64_t kCollectivesRoomBytes = std::int64_t{512} << 20;

/// The same memory as a tensor that owns nothing. Gloo drops its tensors on threads of its own,
/// at some later time. If those owned the memory, it would not be free when the wait ends.
at::Tensor unowned(const at::Tensor& values, c10::ScalarType type) {
  const auto count = static_cast<std::int64_t>(values.nbytes() / c10::elementSize(type));
  return at::for_blob(values.data_ptr(), {count})
      .options(values.options().dtype(type))
      .target_device(values.device())
      .make_tensor();
}

at::Tensor summable(const at::Tensor& values) {
  return unowned(values, c10::toRealValueType(values.scalar_type()));
}

}  // namespace

struct RankGroup::Link {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  c10::intrusive_ptr<c10d::Backend::Options> options;
  std::unique_ptr<Mailbox> mailbox;

  [[nodiscard]] std::chrono::milliseconds timeout() const {
    return options ? options->timeout : kProcessGroupDefaultTimeout;
  }
};

std::string name_ranks(const std::vector<int>& ranks) {
  return text(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranks, ", "));
}

RankGroup::RankGroup(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::Device device)
    : link_(std::make_unique<Link>(Link{group})),
      device_(device),
      rank_(group ? group->getRank() : 0),
      size_(group ? group->getSize() : 0) {
  if (!group) fail<InvalidArgumentError>("the process group is null");
  const c10::intrusive_ptr<c10d::Store> store = group->getStore();
  if (!store && size_ > 1) fail<InvalidArgumentError>("the process group has no store");
  if (group->hasBackends()) {
    try {
      link_->options = group->getBackend(device.type())->getBackendOptions();
    } catch (const c10::Error& error) {
      fail<InvalidArgumentError>("the process group cannot carry tensors on ", device.str(),
                                 ". Use NCCL for a GPU and Gloo for the emulated device (",
                                 message_of(error), ")");
    }
  }
  // A store outlives a restart by torchrun, so keys that a counter named could be left over.
  std::random_device random;
  const std::int64_t drawn = (std::int64_t{random()} << 31) ^ random();
  const at::Tensor name = at::full({1}, drawn, at::TensorOptions(at::kLong).device(device));
  try {
    broadcast(name, 0)();
  } catch (const StateError& error) {
    if (!absl::StrContains(error.what(), "Duplicate GPU")) throw;
    fail<InvalidArgumentError>("rank ", rank_, " shares ", device.str(), " with another rank, ",
                               "which NCCL refuses. Give each its own GPU with ",
                               "torch.cuda.set_device (", error.what(), ")");
  }
  link_->mailbox = std::make_unique<Mailbox>(
      store, text("twinmem/", name.item<std::int64_t>(), "/"), rank_, size_);
}

RankGroup::~RankGroup() = default;

void RankGroup::warm_up(const Device& device) {
  const bool by_nccl = device_.is_cuda() && link_->options && link_->options->backend == "nccl";
  if (!by_nccl) return;
  for (const std::int64_t bytes : kWarmUpBytes) {
    const at::Tensor values =
        at::zeros({size_ * (bytes / 2 / size_)}, at::TensorOptions(at::kBFloat16).device(device_));
    all_gather(values)();
    reduce_scatter(values)();
    all_reduce(values)();
    broadcast(values, 0)();
  }
  device.synchronize();
  const Lock lock;
  device.state()->backend().leave_room_outside(size_ > 1 ? kCollectivesRoomBytes : 0);
  device.state()->refresh(false);
}

void RankGroup::check_intact() const {
  if (failure_.empty()) return;
  fail<StateError>(failure_, ". The ranks are out of step: restart them from the last checkpoint");
}

void RankGroup::give_up(const std::string& reason) {
  if (failure_.empty() && size_ > 1) failure_ = reason;
}

std::vector<std::string> RankGroup::exchange(const std::string& message, const std::string& doing) {
  check_intact();
  if (size_ == 1) return {message};
  Mailbox::Delivery delivery;
  without_lock([&] { delivery = link_->mailbox->exchange(message, link_->timeout()); });
  if (!delivery.silent.empty()) {
    failure_ = text("rank ", rank_, " was ", doing, ", but ", name_ranks(delivery.silent),
                    " did not answer within the process group's timeout of ",
                    std::chrono::duration<double>(link_->timeout()).count(),
                    " s. A rank has died, or is not running the model: one that leaves the "
                    "model to others must wait in the runtime's barrier()");
  } else if (delivery.messages.empty()) {
    failure_ = text("rank ", rank_, " lost the process group's store while it was ", doing, " (",
                    delivery.error, ")");
  }
  check_intact();
  return std::move(delivery.messages);
}

void RankGroup::agree(const std::string& doing, const std::function<void()>& work) {
  detail::agree([&](const std::string& report) { return exchange(report, doing); }, doing,
                [&] {
                  work();
                  return std::string();
                });
}

std::vector<std::string> RankGroup::all_gather_text(const std::string& own) {
  if (size_ == 1) return {own};
  const auto gathered = [&](const at::Tensor& row, std::int64_t width) {
    const at::Tensor rows = at::zeros({size_, width}, row.options().device(device_));
    rows[rank_].narrow(0, 0, row.numel()).copy_(row);
    all_gather(rows)();
    return rows.cpu();
  };
  const at::Tensor lengths = gathered(at::full({1}, std::ssize(own), at::kLong), 1);
  const at::Tensor bytes = at::empty({std::ssize(own)}, at::kByte);
  std::copy(own.begin(), own.end(), static_cast<char*>(bytes.data_ptr()));
  const at::Tensor rows = gathered(bytes, lengths.max().item<std::int64_t>() + 1);
  std::vector<std::string> texts;
  texts.reserve(size_);
  for (int rank = 0; rank < size_; ++rank) {
    texts.emplace_back(static_cast<const char*>(rows[rank].const_data_ptr()),
                       lengths[rank].item<std::int64_t>());
  }
  return texts;
}

void RankGroup::without_lock(absl::FunctionRef<void()> wait) {
  if (engine_ != nullptr) return engine_->wait_unlocked(wait);
  Lock::check_not_held();
  wait();
}

template <typename Start>
RankGroup::Wait RankGroup::launch(const char* collective, Start start) {
  check_intact();
  const auto guarded = [this, collective](const auto& call) {
    try {
      without_lock(call);
    } catch (const std::exception& error) {
      if (failure_.empty()) {
        failure_ = text(collective, " failed on rank ", rank_,
                        ", probably because another rank has died (", message_of(error), ")");
      }
      check_intact();
    }
  };
  c10::intrusive_ptr<c10d::Work> work;
  guarded([&] { work = start(*link_->group); });
  return [guarded, work] {
    if (work) guarded([&] { work->wait(); });
  };
}

RankGroup::Wait RankGroup::all_gather(const at::Tensor& whole) {
  return launch("an all-gather", [&](c10d::ProcessGroup& group) {
    at::Tensor bytes = unowned(whole, at::kByte);
    at::Tensor own = bytes.view({size_, -1})[rank_];
    return group._allgather_base(bytes, own);
  });
}

RankGroup::Wait RankGroup::reduce_scatter(const at::Tensor& whole) {
  return launch("a reduce-scatter", [&](c10d::ProcessGroup& group) {
    at::Tensor values = summable(whole);
    at::Tensor own = values.view({size_, -1})[rank_];
    return group._reduce_scatter_base(own, values);
  });
}

RankGroup::Wait RankGroup::all_reduce(const at::Tensor& values) {
  return launch("an all-reduce", [&](c10d::ProcessGroup& group) {
    std::vector<at::Tensor> tensors{summable(values)};
    return group.allreduce(tensors);
  });
}

RankGroup::Wait RankGroup::broadcast(const at::Tensor& values, int root) {
  return launch("a broadcast", [&](c10d::ProcessGroup& group) {
    std::vector<at::Tensor> tensors{unowned(values, at::kByte)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    return group.broadcast(tensors, options);
  });
}

}  // namespace twinmem::detail
