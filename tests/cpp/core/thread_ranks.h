#pragma once

#include <barrier>
#include <functional>
#include <future>
#include <vector>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <absl/cleanup/cleanup.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "fixtures.h"

namespace twinmem::testing {

/// A process group whose ranks are threads, since PyTorch's packages lack the headers to make a
/// Gloo group in C++. The ranks share twinmem's lock, so one that held it in a wait would stop them
/// all.
class ThreadRank final : public c10d::ProcessGroup {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;
  using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

  struct Meeting {
    explicit Meeting(int ranks) : barrier(ranks), offers(ranks) {}
    std::barrier<> barrier;
    std::vector<at::Tensor> offers;
    c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  };

  ThreadRank(Meeting& meeting, int rank)
      : ProcessGroup(meeting.store, rank, static_cast<int>(meeting.offers.size())),
        meeting_(meeting) {}

  Work broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    tensors[0].copy_(all(tensors[0])[options.rootRank]);
    return {};
  }
  Work allreduce(std::vector<at::Tensor>& tensors,
                 const c10d::AllreduceOptions& /*options*/) override {
    tensors[0].copy_(all(tensors[0]).sum(0));
    return {};
  }
  Work _allgather_base(at::Tensor& whole, at::Tensor& own,
                       const c10d::AllgatherOptions& /*options*/) override {
    whole.copy_(all(own).flatten());
    return {};
  }
  Work _reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                            const c10d::ReduceScatterOptions& /*options*/) override {
    own.copy_(all(whole).sum(0).view({getSize(), -1})[getRank()]);
    return {};
  }

 private:
  /// A copy of every rank's tensor, one in each row.
  at::Tensor all(const at::Tensor& own) {
    meeting_.offers[getRank()] = own;
    meeting_.barrier.arrive_and_wait();
    at::Tensor rows = at::stack(meeting_.offers);
    meeting_.barrier.arrive_and_wait();
    return rows;
  }

  Meeting& meeting_;
};

/// What `body` returns on each rank. It must not use Catch2, which serves only one thread.
template <typename Body>
auto on_ranks(int ranks, Body body) {
  using Result = std::invoke_result_t<Body, ThreadRank::Group>;
  ThreadRank::Meeting meeting(ranks);
  std::vector<std::future<Result>> running;
  running.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    running.push_back(std::async(std::launch::async, [&, rank] {
      const absl::Cleanup leave = [&] { meeting.barrier.arrive_and_drop(); };
      return body(c10::make_intrusive<ThreadRank>(meeting, rank));
    }));
  }
  std::vector<Result> results;
  results.reserve(ranks);
  for (std::future<Result>& each : running) results.push_back(each.get());
  return results;
}

}  // namespace twinmem::testing
