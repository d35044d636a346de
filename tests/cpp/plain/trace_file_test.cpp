#include <unistd.h>

#include <filesystem>
#include <fstream>

#include <twinmem/stateful_tensor/errors.h>
#include <twinmem/tracer/detail/files.h>
#include <twinmem/tracer/trace_file.h>

#include "testing.h"
#include "workloads.h"

using namespace twinmem;
namespace fs = std::filesystem;

namespace {

constexpr const char* kSample = TWINMEM_TEST_DATA "/trace-v1.json";

std::string sample() {
  return detail::read_file(kSample, kMostTraceBytes);
}

std::string sample_with(const std::string& old, const std::string& replacement) {
  std::string json = sample();
  return json.replace(json.find(old), old.size(), replacement);
}

struct ScratchFile {
  fs::path path = fs::temp_directory_path() / ("twinmem-trace-test-" + std::to_string(getpid()));
  ~ScratchFile() {
    std::error_code ignored;
    fs::remove(path, ignored);
  }
};

}  // namespace

TEST_CASE("a trace of version 1 is read") {
  const Trace trace = load_trace(kSample);
  CHECK(trace.tensors.size() == 6);
  CHECK(trace.tensors[3] == TracedTensor{"größe.weight.grad", TensorKind::Gradient, 1000});
  CHECK(trace.tensors[5].members == std::vector<TensorId>{1, 2});
  CHECK(trace.uses[0] == TensorUse{0, Access::Read, false, 2});
  CHECK(trace.uses[3] == TensorUse{3, Access::Create, true, 4});
  CHECK(trace.frees == std::vector<TensorFree>{{3, 7}});
  CHECK(trace.non_model_bytes == std::vector<std::int64_t>{3000, 3000, 4000, 2000, 100, 100, 100});
  CHECK(trace.period_seconds == std::vector<double>{0, 0.5, 0.75, 0.25, 0, 0, 0.125});
  CHECK(trace.h2d_bytes_per_second == 2000);
  CHECK(trace.d2h_bytes_per_second == 1000);
  CHECK(trace.fixed_bytes == 64);
  CHECK(trace.limits == TracedLimits{16000, 8000, 3064, 80});
  CHECK_FALSE(trace.recomputes);
  std::string upgraded = sample_with("\"version\": 1", "\"version\": 2");
  CHECK(trace_to_json(trace) == upgraded.insert(upgraded.find("\"limits"), "\"recomputes\": 0,\n"));
}

TEST_CASE("a trace of version 2 is read, and written again byte for byte") {
  const char* path = TWINMEM_TEST_DATA "/trace-v2.json";
  const Trace trace = load_trace(path);
  CHECK(trace.recomputes);
  CHECK(trace.tensors[1] == TracedTensor{"activation 0 of block", TensorKind::Activation, 2000});
  CHECK(trace.tensors[2].saves_seconds == 0.25);
  CHECK(trace_to_json(trace) == detail::read_file(path, kMostTraceBytes));
}

TEST_CASE("any trace comes back from its file as it was") {
  const ScratchFile file;
  std::mt19937 random(1);
  for (int i = 0; i < 50; ++i) {
    Trace trace = *testing::random_trace(random, 6, 20, 1000);
    trace.tensors[0].name = "a \"name\"\n\\ <b>";
    for (double& seconds : trace.period_seconds) seconds /= 7;
    if (i % 2 == 0) trace.period_seconds.clear();
    save_trace(trace, file.path);
    REQUIRE(load_trace(file.path) == trace);
  }
}

TEST_CASE("a trace is read as other tools save it") {
  const Trace trace = load_trace(kSample);
  CHECK(trace_from_json("\xef\xbb\xbf" + sample()) == trace);
  CHECK(trace_from_json(sample_with("\"bytes\":1000", "\"bytes\" :\r\n 1e3")) == trace);
  CHECK(trace_from_json(sample_with("\"uses\"", R"("note": {"uses": [[{"bytes": 1}]]}, "uses")")) ==
        trace);
  CHECK(trace_from_json(sample_with("\"kind\"", R"("note": [{"bytes": "x"}], "kind")")) == trace);
  std::string utf16 = "\xff\xfe";
  for (const char16_t unit :
       std::u16string(uR"({"uses": [[0, "read", 1]], "periods": [[1, 0, null]], "version": 1,
      "tensors": [{"bytes": 8, "name": "größe 😀"}], "format": "twinmem-trace"})")) {
    utf16 += {static_cast<char>(unit % 256), static_cast<char>(unit / 256)};
  }
  CHECK(trace_from_json(utf16).tensors ==
        std::vector<TracedTensor>{{"größe 😀", TensorKind::Other, 8}});
}

TEST_CASE("a trace that is cut anywhere is refused as cut") {
  const std::string json = sample();
  for (std::size_t length = 1; length + 1 < json.size(); ++length) {
    CAPTURE(length);
    CHECK_FAILS(trace_from_json(json.substr(0, length)), InvalidArgumentError, "cut short");
  }
}

TEST_CASE("a malformed trace is refused with the place and the cause") {
  const auto [old, replacement, cause] = GENERATE(table<std::string, std::string, std::string>({
      {"twinmem-trace", "chrome-trace", "lacks \"format\""},
      {"\"version\": 1", "\"version\": \"1\"", "lacks a \"version\""},
      {"\"uses\"", "\"used\"", "lacks \"uses\""},
      {"\"frees\"", "\"uses\"", "uses appears twice"},
      {"[5,\"read\",2]", "[6,\"read\",2]", "uses[1] names the tensor 6, but there are 6"},
      {"[5,\"read\",2]", "[4294967296,\"read\",2]", "uses[1] names the tensor 4294967296"},
      {"[5,\"read\",2]", "[5,\"peek\",2]", "uses[1] needs an access of read, write or create"},
      {"[5,\"read\",2]", "[5,\"read\"]", "uses[1] needs 3 entries, not 2"},
      {"[5,\"read\",2]", "[5,\"read\",1]", "uses[1] is released at 1"},
      {"[5,\"read\",2]", "[5,\"read\",2.5]", "uses[1] needs a whole number"},
      {"[5,\"read\",2]", "5", "uses[1] must be a list"},
      {"[3,100,0.125]", "[2,100,0.125]", "periods cover 6 of its 7 uses"},
      {"[3,100,0.125]", "[4,100,0.125]", "periods[3] has 4 uses"},
      {"[3,100,0.125]", "[3,100,null]", "all periods have seconds, or none"},
      {"[3,100,0.125]", "[3,100,-1]", "a period must last"},
      {"[3,100,0.125]", "[3,100,NaN]", "not JSON: parse error at line 29"},
      {"[3,7]", "[3,8]", "frees[0] comes before use 8"},
      {"\"bytes\":1000", "\"bytes\":-1", "a tensor's bytes must be"},
      {"\"bytes\":1000", "\"bytes\":9223372036854775807", "a tensor's bytes must be"},
      {"\"bytes\":1000", "\"size\":1000", "tensors[0] lacks \"bytes\""},
      {"[1,2]", "[1,5]", "tensors[5] packs the tensor 5"},
      {"\"frees\"", R"("passes": [["nap","",0]], "frees")", "passes[0] needs a kind of"},
      {"\"frees\"", R"("passes": [["step","",8]], "frees")", "passes[0] starts at use 8"},
      {"\"frees\"", R"("recent": [[0,0,0]], "frees")", "takes the pass 0"},
      {"\"frees\"", R"("recent": [[1,0,0]], "frees")", "recent[0] is of the iteration 1"},
      {"\"frees\"", R"("passes": [["step","",0]], "recent": [[0,0,5]], "frees")", "0 to 4, not 5"},
      {"2000.0", "-2000.0", "a link rate must be"},
      {"3064", "0", "a limit must be above zero"},
  }));
  CHECK_FAILS(trace_from_json(sample_with(old, replacement)), InvalidArgumentError, cause);
}

TEST_CASE("a newer trace is refused as newer, whatever else has changed") {
  CHECK_FAILS(trace_from_json(R"({"uses": {"a": 1}, "format": "twinmem-trace", "version": 3})"),
              InvalidArgumentError, "version 3, and this twinmem reads up to version 2");
}

TEST_CASE("what is no trace is refused with the file's name") {
  const ScratchFile file;
  const auto refusal = [&](const char* cause) { return file.path.string() + ": " + cause; };
  CHECK_FAILS(load_trace(file.path), InvalidArgumentError, refusal("No such file"));
  CHECK_FAILS(load_trace(TWINMEM_TEST_DATA), InvalidArgumentError, "it is a folder");
  for (const auto& [content, cause] : {std::pair<std::string, const char*>{"", "it is empty"},
                                       {"\x1f\x8b\x08", "it is compressed"},
                                       {"a,b\n1,2\n", "it is not JSON"},
                                       {"[1, 2]", "it is JSON, but"},
                                       {std::string(100'000, '['), "it is cut short"}}) {
    detail::write_file(file.path, content);
    CHECK_FAILS(load_trace(file.path), InvalidArgumentError, refusal(cause));
  }
  fs::resize_file(file.path, kMostTraceBytes + 1);
  CHECK_FAILS(load_trace(file.path), InvalidArgumentError,
              refusal("it is larger than the limit of 1.00 GiB"));
  CHECK_FAILS(detail::read_file("/dev/zero", 100'000), InvalidArgumentError,
              "larger than the limit");
}

TEST_CASE("the builder refuses what would be no trace") {
  TraceBuilder builder;
  CHECK_FAILS(builder.add_tensor("w", 0), InvalidArgumentError, "at least 1 byte");
  const TensorId id = builder.add_tensor("w", 8);
  CHECK_FAILS(builder.add_period({.read = {id}, .write = {1}}), InvalidArgumentError,
              "no tensor has the id 1");
  CHECK_FAILS(builder.add_period({.seconds = 1}), InvalidArgumentError, "at least one tensor");
  CHECK_FAILS(builder.add_period({.read = {id}, .hold = 0}), InvalidArgumentError, "hold");
  CHECK_FAILS(builder.build(), InvalidArgumentError, "no uses");
}
