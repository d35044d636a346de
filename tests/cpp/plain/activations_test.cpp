#include <twinmem/placement/detail/keeping.h>
#include <twinmem/placement/detail/schedule/trace_parts.h>
#include <twinmem/placement/replay.h>
#include <twinmem/stateful_tensor/errors.h>

#include "testing.h"
#include "workloads.h"

namespace twinmem::testing {
namespace {

constexpr int kBlocks = 10;
constexpr std::int64_t kWeightBytes = 100;
constexpr std::int64_t kSavedBytes = 400;
constexpr std::int64_t kKeptBytes = 200;
constexpr auto kActivation = static_cast<std::size_t>(TensorKind::Activation);

/// Frozen blocks. Each saves its input and keeps a result, and the link moves both in a second.
std::shared_ptr<const Trace> checkpointed_blocks() {
  TraceBuilder builder(kSavedBytes + kKeptBytes);
  std::vector<std::array<TensorId, 3>> blocks;
  for (int i = 0; i < kBlocks; ++i) {
    const auto [weight, saved, kept] = blocks.emplace_back(
        std::array{builder.add_tensor("weight", kWeightBytes, TensorKind::Weight),
                   builder.add_tensor("saved", kSavedBytes, TensorKind::Activation),
                   builder.add_kept_result("kept", kKeptBytes, 1)});
    builder.add_period({.read = {weight}, .create = {saved, kept}, .seconds = 2});
  }
  for (int i = kBlocks - 1; i >= 0; --i) {
    const auto [weight, saved, kept] = blocks[i];
    builder.add_period({.read = {weight, saved, kept}, .seconds = 5});
    builder.free(saved);
    builder.free(kept);
  }
  return built(builder);
}

}  // namespace

TEST_CASE("activations count against the memory limit, and not against that of model data") {
  const auto trace = checkpointed_blocks();
  const ReplayResult roomy = replay(trace, "auto", {.model_data_limit = 3 * kWeightBytes});
  CHECK(roomy.peak_model_bytes <= 3 * kWeightBytes);
  CHECK(roomy.peak_device_bytes > kBlocks * (kSavedBytes + kKeptBytes));
  CHECK(roomy.d2h_bytes == 0);

  const std::int64_t limit_bytes = GENERATE(2500, 4000, 6000);
  const ReplayResult tight =
      replay(trace, "auto", {.memory_limit = limit_bytes, .model_data_limit = 3 * kWeightBytes});
  CHECK(tight.steady);
  CHECK(tight.peak_device_bytes <= limit_bytes);
  CHECK(tight.peak_model_bytes <= 3 * kWeightBytes);
  CHECK(tight.d2h_bytes >= kBlocks * (kSavedBytes + kKeptBytes) - limit_bytes);
  CHECK(tight.h2d_bytes_by_kind[kActivation] == tight.d2h_bytes);
  CHECK(tight.stall_seconds == 0);
}

TEST_CASE("a policy that does not place activations holds them all, and computes results again") {
  const auto trace = checkpointed_blocks();
  const Trace resident = detail::with_resident_activations(*trace);
  CHECK(resident.uses.size() == std::size_t{2} * kBlocks);
  CHECK(std::ranges::max(resident.non_model_bytes) == kBlocks * kSavedBytes);

  const std::int64_t limit_bytes = kBlocks * (kSavedBytes + kWeightBytes);
  const ReplayResult result = replay(trace, "lru", {.memory_limit = limit_bytes});
  CHECK(result.move_volume == 0);
  CHECK(result.step_seconds == kBlocks * (2 + 5 + 1));
  CHECK_THROWS_AS(replay(trace, "lru", {.memory_limit = 2500}), OutOfMemoryError);
}

TEST_CASE("results are kept by the time that they save for each byte, as far as there is room") {
  constexpr std::int64_t kBytes = 1'000'000'000;
  const auto result = [](double seconds, double flops = 1e15) {
    return detail::Keepable{seconds, flops, kBytes, kBytes};
  };
  // A product that takes less than its copy, attention, and an op that is bound by memory.
  const std::vector results{result(0.001), result(0.5), result(0.1, kBytes)};
  const auto kept = [&](std::int64_t device_bytes, std::int64_t host_bytes) {
    return detail::choose_kept(results, {device_bytes, host_bytes, 50e9});
  };
  CHECK(kept(10 * kBytes, 0) == std::vector{true, true, false});
  CHECK(kept(2 * kBytes, 0) == std::vector{false, true, false});
  CHECK(kept(0, 10 * kBytes) == std::vector{false, true, false});
  CHECK(kept(0, 0) == std::vector{false, false, false});
  // There is room only for a result that saves next to nothing.
  const std::vector<detail::Keepable> scraps{result(0.5), {0.001, 1e15, 1000, 1000}};
  CHECK(detail::choose_kept(scraps, {kBytes / 2, 0, 50e9}) == std::vector{false, false});
  // The host's room is needed for what must leave the device anyway.
  CHECK(kept(-9 * kBytes, 10 * kBytes) == std::vector{false, false, false});
}

TEST_CASE("a result whose way out is not hidden is kept if its way back is") {
  // Attention of a 1B model at 32K tokens and its products, on a link that copies one in 5.6 ms.
  constexpr std::int64_t kMB = 1'000'000;
  std::vector<detail::Keepable> results(16, {0.01, 4e12, 140 * kMB, 140 * kMB});
  results.push_back({0.12, 8e13, 20'000 * kMB, 20'000 * kMB});
  const auto kept_count = [&](std::int64_t leaving_mb) {
    const detail::KeepingRoom room{-leaving_mb * kMB, 100'000 * kMB, 25e9};
    return std::ranges::count(detail::choose_kept(results, room), true);
  };
  // The forward hides 5,600 MB, and backward 11,200.
  CHECK(kept_count(6000) == 16);
  CHECK(kept_count(10'000) == 8);
  CHECK(kept_count(12'000) == 0);
}

TEST_CASE("the choice of kept results follows a link that proves faster") {
  // Attention of a 1B model at 32K tokens, while 5 GB of model data must leave the device.
  constexpr std::int64_t kMB = 1'000'000;
  const std::vector<detail::Keepable> results(16, {0.01, 4e12, 140 * kMB, 140 * kMB});
  const auto grounds = [](double link, std::int64_t spare_mb, std::int64_t result_mb) {
    return detail::KeepingGrounds{{spare_mb * kMB, 100'000 * kMB, link}, result_mb * kMB};
  };
  const auto outdated = [](const auto& then, const auto& now) {
    return detail::outdated(then, now, 8000 * kMB);
  };
  const auto guessed = grounds(16e9, -5000, 2240);
  const auto timed = grounds(35e9, -5000, 2240);
  CHECK(detail::choose_kept(results, guessed.room) == std::vector(16, false));
  CHECK(detail::choose_kept(results, timed.room) == std::vector(16, true));
  CHECK(outdated(guessed, timed));
  // Kept results slow the link, which must not undo the choice.
  CHECK_FALSE(outdated(timed, guessed));
  CHECK_FALSE(outdated(timed, grounds(38e9, -5100, 2300)));
  CHECK(outdated(timed, grounds(35e9, -6000, 2240)));
  CHECK(outdated(timed, grounds(35e9, -5000, 2500)));
}

}  // namespace twinmem::testing
