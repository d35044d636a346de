// Feeds damaged traces and sizes to their readers. Each must refuse its input with a named error,
// or give something that the rest of the library can use.
//
//     fuzz_readers [ROUNDS [SEED]]
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>

#include <twinmem/placement/replay.h>
#include <twinmem/tracer/detail/files.h>
#include <twinmem/tracer/trace_file.h>

#include "plain/workloads.h"

using namespace twinmem;

namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

/// Returns whether the text was accepted.
bool try_trace(const std::string& json) {
  std::shared_ptr<const Trace> trace;
  try {
    trace = std::make_shared<Trace>(trace_from_json(json));
  } catch (const InvalidArgumentError&) {
    return false;
  }
  require(trace_from_json(trace_to_json(*trace)) == *trace, "it changed on its way through a file");
  try {
    const std::int64_t bound = lower_bound_bytes(*trace);
    for (const char* policy : {"auto", "gemini"}) {
      const ReplayResult result = replay(trace, policy);
      require(!result.steady || result.move_volume >= bound, "a policy beat the lower bound");
      require(result.peak_model_bytes <= trace->limits.model_data_limit_bytes,
              "the limit was broken");
      require(result.step_seconds >= result.stall_seconds * 0.999,
              "a step was shorter than its stalls");
    }
  } catch (const OutOfMemoryError&) {
    return false;
  }
  return true;
}

bool try_size(const std::string& text) {
  try {
    const Size size(text);
    const std::int64_t bytes = size.bytes_of(1 << 20);
    require(size.is_fraction() ? bytes >= 0 && bytes <= 1 << 20 : bytes >= 1, "it is out of range");
    return true;
  } catch (const InvalidArgumentError&) {
    return false;
  }
}

class Mutator {
 public:
  Mutator(std::mt19937& random, std::vector<std::string> samples, std::vector<std::string> words)
      : random_(random), samples_(std::move(samples)), words_(std::move(words)) {}

  std::string next() {
    std::string text = samples_[below(samples_.size())];
    for (std::size_t edits = 1 + below(3); edits > 0; --edits) edit(text);
    return text;
  }

 private:
  std::size_t below(std::size_t count) { return random_() % count; }

  void edit(std::string& text) {
    constexpr const char* kDigits = "0123456789";
    const std::size_t at = below(text.size() + 1);
    const std::size_t kind = below(8);
    if (kind == 0) {
      text.erase(at, below(12));
    } else if (kind == 1) {
      text.replace(at, 1, 1, static_cast<char>(random_()));
    } else if (kind == 2) {
      text.insert(at, text.substr(below(text.size() + 1), below(40)));
    } else if (kind == 3) {
      text.insert(at, words_[below(words_.size())]);
    } else if (const std::size_t first = text.find_first_of(kDigits, at);
               first != std::string::npos) {
      // Changing a number mostly keeps the text well formed, and so reaches what lies behind the
      // parser.
      text.replace(first, text.find_first_not_of(kDigits, first) - first,
                   kind == 4 ? words_[below(words_.size())] : std::to_string(below(12)));
    }
  }

  std::mt19937& random_;
  std::vector<std::string> samples_;
  std::vector<std::string> words_;
};

bool fuzz(const char* name, Mutator mutator, bool (*attempt)(const std::string&),
          std::int64_t rounds) {
  std::int64_t accepted = 0;
  for (std::int64_t round = 0; round < rounds; ++round) {
    const std::string input = mutator.next();
    try {
      accepted += attempt(input) ? 1 : 0;
    } catch (const std::exception& error) {
      std::cerr << name << " failed in round " << round << ": " << error.what() << "\n\""
                << absl::CEscape(input) << "\"\n";
      return false;
    }
  }
  std::cout << name << ": " << accepted << " of " << rounds << " accepted\n";
  // A run that was refused throughout, or never, would have shown little.
  return accepted > rounds / 100 && accepted < rounds;
}

}  // namespace

int main(int count, char** arguments) {
  std::int64_t rounds = 30'000;
  std::uint32_t seed = 1;
  if (count > 3 || (count > 1 && !absl::SimpleAtoi(arguments[1], &rounds)) ||
      (count > 2 && !absl::SimpleAtoi(arguments[2], &seed))) {
    std::cerr << "usage: fuzz_readers [ROUNDS [SEED]]\n";
    return 2;
  }
  std::mt19937 random(seed);
  std::vector<std::string> traces(
      5, detail::read_file(TWINMEM_TEST_DATA "/trace-v1.json", kMostTraceBytes));
  for (int i = 0; i < 20; ++i) {
    Trace trace = *testing::random_trace(random, 7, 14, 9);
    trace.limits.memory_limit_bytes = 24;
    traces.push_back(trace_to_json(trace));
  }
  const std::vector<std::string> numbers = {"0",
                                            "-1",
                                            "0.5",
                                            "1e-320",
                                            "1e18",
                                            "1e999",
                                            "2147483648",
                                            "72057594037927936",
                                            "288230376151711744",
                                            "9223372036854775807",
                                            "18446744073709551616"};
  std::vector<std::string> json_words = {
      "null", "[", "]", "{}", "[[]]", ",", "\"create\"", "\"members\":[0],", "\\ud800"};
  std::vector<std::string> size_words = {"GiB", "kb",  "%",     "_", ",",        ".",   "e",
                                         "inf", "nan", "0x1p3", " ", "\xc2\xa0", "\xc2"};
  for (auto* words : {&json_words, &size_words})
    words->insert(words->end(), numbers.begin(), numbers.end());
  const bool passed =
      fuzz("traces", {random, traces, json_words}, &try_trace, rounds) &&
      fuzz("sizes", {random, {"24GiB", "1.5 gb", "80%", "1_000_000", "24e9", "0.25"}, size_words},
           &try_size, 3 * rounds);
  return passed ? 0 : 1;
}
