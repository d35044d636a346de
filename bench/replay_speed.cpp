// Times loading, replay and the lower bound on traces of ten thousand to ten million uses, in CPU
// seconds. The trace is training of the 3B shape in 24 GiB, with as many passes an iteration as the
// length needs.
//
//     replay_speed [USES]...
#include <ctime>
#include <iostream>
#include <vector>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include <twinmem/placement/replay.h>
#include <twinmem/tracer/trace_file.h>

#include "plain/workloads.h"

using namespace twinmem;

namespace {

template <typename Call>
double cpu_seconds(Call call) {
  const std::clock_t start = std::clock();
  call();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

std::int64_t uses_of(int passes) {
  return std::ssize(testing::deferred_training(testing::llama_3b(), passes)->uses);
}

void measure(std::int64_t uses) {
  const std::int64_t more_passes = (uses - uses_of(1)) / (uses_of(2) - uses_of(1)) + 1;
  const auto trace = testing::deferred_training(
      testing::llama_3b(), 1 + static_cast<int>(std::max<std::int64_t>(more_passes, 0)));
  const ReplayOptions options{.memory_limit = "24GiB"};
  {
    const std::string json = trace_to_json(*trace);
    absl::PrintF("| %d | %s | %.3f s ", trace->uses.size(), format_bytes(std::ssize(json)),
                 cpu_seconds([&] { trace_from_json(json); }));
  }
  absl::PrintF("| %.3f s ", cpu_seconds([&] { lower_bound_bytes(*trace, options); }));
  for (const char* policy : {"auto", "gemini", "lru"})
    absl::PrintF("| %.3f s ", cpu_seconds([&] { replay(trace, policy, options); }));
  absl::PrintF("|\n");
}

}  // namespace

int main(int count, char** arguments) {
  std::vector<std::int64_t> lengths;
  for (int i = 1; i < count; ++i) {
    if (!absl::SimpleAtoi(arguments[i], &lengths.emplace_back())) {
      std::cerr << "usage: replay_speed [USES]...\n";
      return 2;
    }
  }
  if (lengths.empty()) lengths = {10'000, 1'000'000, 10'000'000};
  absl::PrintF(
      "| Uses | File | Parsing | Lower bound | `auto` | `gemini` | `lru` "
      "|\n|---|---|---|---|---|---|---|\n");
  for (const std::int64_t uses : lengths) measure(uses);
}
