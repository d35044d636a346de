#include <chrono>
#include <random>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <absl/strings/str_join.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/model/agreement.h>
#include <twinmem/runtime/detail/sharding/rank_group.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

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
  c10::intrusive_ptr<c10d::Store> store;
  c10::intrusive_ptr<c10d::Backend::Options> options;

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
  link_->store = group->getStore();
  if (!link_->store && size_ > 1) fail<InvalidArgumentError>("the process group has no store");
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
  broadcast(name, 0)();
  prefix_ = text("twinmem/", name.item<std::int64_t>(), "/");
}

RankGroup::~RankGroup() = default;

std::string RankGroup::key(std::int64_t round, int rank) const {
  return text(prefix_, round, "/", rank);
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
  c10d::Store& store = *link_->store;
  const std::int64_t round = round_++;
  std::vector<std::string> keys;
  keys.reserve(size_);
  for (int rank = 0; rank < size_; ++rank) keys.push_back(key(round, rank));
  std::vector<std::string> messages;
  try {
    without_lock([&] {
      store.set(keys[rank_], message);
      store.wait(keys, link_->timeout());
      for (const auto& bytes : store.multiGet(keys))
        messages.emplace_back(bytes.begin(), bytes.end());
      // Every rank has posted this round, so all have read the last one, and its key can go.
      if (round > 0) store.deleteKey(key(round - 1, rank_));
    });
    return messages;
  } catch (const std::exception& error) {
    failure_ = text("rank ", rank_, " lost the process group's store while it was ", doing, " (",
                    message_of(error), ")");
  }
  try {
    std::vector<int> silent;
    without_lock([&] {
      for (int rank = 0; rank < size_; ++rank) {
        if (!store.check({keys[rank]})) silent.push_back(rank);
      }
    });
    if (!silent.empty()) {
      failure_ = text("rank ", rank_, " was ", doing, ", but ", name_ranks(silent),
                      " did not answer within the process group's timeout of ",
                      std::chrono::duration<double>(link_->timeout()).count(),
                      " s. A rank has died, or is not running the model: one that leaves the "
                      "model to others must wait in the runtime's barrier()");
    }
  } catch (const std::exception& error) {
    log(LogLevel::Debug, "cannot tell which ranks are silent: ", message_of(error));
  }
  check_intact();
  return messages;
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
