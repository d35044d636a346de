// Gemini's own case: three tensors that are used in the order 0 1 2 0 1.
#include <functional>

#include <ATen/ops/zeros.h>

#include <twinmem/runtime/stateful_tensor_manager.h>

#include "fixtures.h"

namespace twinmem {
namespace {

using testing::kMiB;

constexpr double kGiB = 1024.0 * kMiB;

struct Case {
  /// Its sizes are those of Gemini's, divided by `scale`.
  explicit Case(const PolicyChoice& policy, std::int64_t scale = 8)
      : manager(device, policy), scale(scale) {
    set_capacity(1.26 * kGiB);
    for (int i = 0; i < 3; ++i) {
      tensors.push_back(std::make_shared<StatefulTensor>(at::zeros({32 * kMiB / scale})));
      manager.register_tensor(tensors.back());
    }
  }

  void set_capacity(double bytes) const {
    device.set_capacity(bytes / static_cast<double>(scale) + other_bytes / 0.9);
  }

  [[nodiscard]] std::string on_device() const {
    std::string ids;
    for (int i = 0; i < 3; ++i) ids += tensors[i]->on_device() ? std::to_string(i) : "";
    return ids;
  }

  /// What is on the device after each use, and the volume in MiB.
  std::string iterate(bool read_only = false) {
    std::string log;
    for (const int i : {0, 1, 2, 0, 1}) {
      tensors[i]->trans_state(TensorState::Compute, read_only);
      manager.adjust_layout();
      log += on_device() + " ";
      tensors[i]->trans_state(TensorState::Hold);
    }
    log += std::to_string(manager.cpu_gpu_move_volume() * scale / kMiB);
    manager.reset();
    return log;
  }

  testing::TestDevice device;
  /// Earlier tests may have left something on a GPU, such as the workspace of cuBLAS.
  double other_bytes = static_cast<double>(device.allocated_bytes());
  StatefulTensorManager manager;
  std::int64_t scale;
  std::vector<std::shared_ptr<StatefulTensor>> tensors;
};

TEST_CASE("gemini places Gemini's case as Gemini does") {
  Case run("gemini", 1);
  CHECK(run.iterate() == "0 01 12 02 12 1024");
  run.set_capacity(0.26 * kGiB / 0.9);
  CHECK(run.iterate() == "01 01 02 02 12 768");
}

TEST_CASE("cpu and cuda place Gemini's case as Gemini does") {
  const bool cpu = GENERATE(true, false);
  Case run(cpu ? "cpu" : "cuda");
  CHECK(run.iterate() == (cpu ? "0 1 2 0 1 1152" : "0 01 012 012 012 384"));
  CHECK(run.iterate() == (cpu ? "0 1 2 0 1 1280" : "012 012 012 012 012 0"));
}

TEST_CASE("uses that only read are never copied back") {
  CHECK(Case("gemini").iterate(true) == "0 01 12 02 12 640");
}

TEST_CASE("next use with wrap-around settles lower on Gemini's case") {
  struct WrapAround final : PlacementPolicy {
    std::vector<TensorId> evict(const EvictionRequest& request) override {
      return request.candidates.by(Order::FurthestNextUse).take(request.needed_bytes);
    }
    std::int64_t budget_bytes(const PlacementContext& context) override {
      return policies::Gemini().budget_bytes(context);
    }
  };
  Case run(std::make_shared<WrapAround>());
  run.iterate();
  run.set_capacity(0.26 * kGiB / 0.9);
  CHECK(run.iterate().ends_with(" 01 768"));
  CHECK(run.iterate() == "01 01 02 02 01 512");
  CHECK(run.iterate() == "01 01 02 02 01 512");
}

TEST_CASE("a policy that calls back into its manager moves nothing") {
  struct Meddler final : PlacementPolicy {
    std::vector<TensorId> evict(const EvictionRequest& request) override {
      if (meddle) meddle();
      return request.candidates.take(request.needed_bytes);
    }
    std::int64_t budget_bytes(const PlacementContext& /*context*/) override { return 0; }
    std::function<void()> meddle;
  };
  const auto policy = std::make_shared<Meddler>();
  Case run(policy, 128);
  // The policy's budget causes the evictions. A GPU's allocator needs more than the scaled
  // capacity.
  run.device.set_memory_fraction(1);
  run.iterate();
  run.tensors[2]->trans_state(TensorState::Compute);
  const std::function<void()> calls[] = {
      [&] { run.manager.adjust_layout(); },
      [&] { run.manager.end_iteration(); },
      [&] { run.manager.register_tensor(std::make_shared<StatefulTensor>()); },
      [&] { run.manager.unregister_tensor(run.tensors[1]); },
      [&] { run.tensors[1]->trans_state(TensorState::Compute); },
      [&] { run.tensors[2]->trans_state(TensorState::Hold); },
      [&] { run.tensors[1]->move_to(Place::Host); },
      [&] { run.tensors[1]->set_null(); }};
  for (const auto& call : calls) {
    policy->meddle = call;
    CHECK_FAILS(run.manager.adjust_layout(), PolicyError, "called back into its manager");
    CHECK(run.on_device() == "1");
    CHECK(run.manager.cpu_gpu_move_volume() == 0);
  }
  policy->meddle = nullptr;
  run.manager.adjust_layout();
  CHECK(run.on_device() == "2");
}

}  // namespace
}  // namespace twinmem
