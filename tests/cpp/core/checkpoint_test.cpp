#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/detail/checkpoint/reader.h>
#include <twinmem/runtime/detail/checkpoint/writer.h>
#include <twinmem/runtime/runtime.h>

#include "fixtures.h"

namespace twinmem::testing {
namespace {

namespace fs = std::filesystem;
using detail::CheckpointReader;
using detail::CheckpointWriter;
using detail::File;
using detail::Piece;

ModelTensors model_of(double value, c10::Device device = c10::kCPU) {
  ModelTensors model;
  for (const char* name : {"a", "b", "c"}) {
    model.weights.push_back({name, at::full({1024}, value, at::device(device))});
  }
  model.buffers.push_back({"count", at::full({}, value, at::device(device).dtype(at::kLong))});
  return model;
}

/// The one value that all of a checkpoint has, or -1.
double value_in(const fs::path& folder, const Device& device) {
  const ModelTensors model = model_of(0, c10::kMeta);
  Runtime runtime(model, {.device = device, .weights = folder});
  const at::Tensor moment = at::empty({4});
  runtime.load(folder, {{"moment", moment}});
  const auto value = model.buffers[0].tensor.item<double>();
  bool same = moment.eq(value).all().item<bool>();
  for (const auto& [name, weight] : model.weights)
    same = same && weight.eq(value).all().item<bool>();
  return same ? value : -1;
}

void save_value(const fs::path& folder, double value, const Device& device) {
  const ModelTensors model = model_of(value);
  Runtime runtime(model, {.device = device, .model_data_limit = 9000});
  model.weights[0].tensor.mul_(1);
  runtime.save(folder, {{"moment", at::full({4}, value)}});
}

std::ptrdiff_t files_in(const fs::path& folder) {
  return std::distance(fs::directory_iterator(folder), fs::directory_iterator());
}

}  // namespace

TEST_CASE("further tensors share the limit, and are in a checkpoint if they were written") {
  struct Teacher {
    struct Item {
      at::Tensor tensor;
      [[nodiscard]] static std::string key() { return "weight"; }
      [[nodiscard]] const at::Tensor& value() const { return tensor; }
    };
    at::Tensor weight;
    [[nodiscard]] std::vector<Item> named_parameters() const { return {{weight}}; }
    [[nodiscard]] static std::vector<Item> named_buffers() { return {}; }
  };
  const TestDevice device;
  const Scratch scratch;
  for (const bool resumes : {false, true}) {
    const ModelTensors model = model_of(1);
    const Teacher teacher{at::full({1024}, resumes ? 7.0 : 3.0)};
    const at::Tensor average = at::full({1024}, 0.0);
    Runtime runtime(model, {.device = device, .model_data_limit = 9000});
    runtime.manage_module(teacher, "teacher");
    runtime.manage_tensors({average}, "ema");
    for (const char* name : {"teacher", "a", "a.b", ""}) {
      CHECK_THROWS_AS(runtime.manage_module(teacher, name), InvalidArgumentError);
    }
    if (resumes) runtime.load(scratch.path);
    average.add_(teacher.weight).add_(model.weights[0].tensor);
    CHECK(average.eq(resumes ? 12 : 4).all().item<bool>());
    CHECK(runtime.totals().evictions > 0);
    runtime.save(scratch.path);
    const CheckpointReader reader(scratch.path);
    CHECK(reader.type_of("members", "ema.0") != nullptr);
    CHECK(reader.type_of("members", "teacher.weight") == nullptr);
  }
  CHECK_THROWS_AS(trust_ops("c10d"), InvalidArgumentError);
}

TEST_CASE("a save that fails at any write leaves a whole checkpoint") {
  const bool lasting = GENERATE(false, true);
  const TestDevice device;
  const Scratch scratch;
  const absl::Cleanup healed = [] { File::fault = nullptr; };
  int nth = 1;
  for (bool failed = true; failed; ++nth) {
    CAPTURE(nth, lasting);
    save_value(scratch.path, 1, device);
    REQUIRE(files_in(scratch.path) == 3);
    int count = 0;
    File::fault = [&] { return ++count == nth || (lasting && count > nth) ? ENOSPC : 0; };
    const std::string error = error_of<Error>([&] { save_value(scratch.path, 2, device); });
    File::fault = nullptr;
    failed = count >= nth;
    CHECK(contains(error, "No space left") == failed);
    // Only the last sync comes after the new index has its name.
    const bool replaced = !failed || files_in(scratch.path) > 3;
    CHECK(value_in(scratch.path, device) == (replaced ? 2 : 1));
  }
  CHECK(nth > 15);
}

TEST_CASE("the folder holds a whole checkpoint at every moment of a save") {
  const TestDevice device;
  const Scratch scratch;
  const absl::Cleanup healed = [] { File::fault = nullptr; };
  save_value(scratch.path / "live", 1, device);
  int moments = 0;
  File::fault = [&] {
    fs::copy(scratch.path / "live", scratch.path / std::to_string(moments++));
    return 0;
  };
  save_value(scratch.path / "live", 2, device);
  File::fault = nullptr;
  for (int i = 0; i < moments; ++i) {
    CHECK(value_in(scratch.path / std::to_string(i), device) == (i == moments - 1 ? 2 : 1));
  }
}

TEST_CASE("ranges that some ranks wrote are read as other ranges") {
  const Scratch scratch;
  const at::Tensor whole = at::arange(35, at::kShort);
  const auto share = [](const at::Tensor& tensor, int rank, int ranks) {
    const int begin = 35 * rank / ranks;
    return std::vector<Piece>{
        {"model", {"w", "tied"}, tensor.slice(0, begin, 35 * (rank + 1) / ranks), {5, 7}, begin}};
  };
  const int writers = GENERATE(1, 2, 4);
  CheckpointWriter writer(scratch.path);
  detail::Index index;
  for (int rank = writers - 1; rank >= 0; --rank) {
    detail::Index unfinished = index;
    unfinished.extra = "{";
    CHECK_FAILS(writer.commit(unfinished), InvalidArgumentError,
                index.sections.empty() ? "JSON" : "each element");
    index.merge(
        CheckpointWriter::write(scratch.path, writer.id(), rank, share(whole, rank, writers)));
  }
  writer.commit(index);
  for (const int readers : {1, 3, 40}) {
    const at::Tensor read = at::full({35}, -1, at::kShort);
    for (int rank = 0; rank < readers; ++rank) {
      CheckpointReader reader(scratch.path);
      reader.check(share(read, rank, readers), false);
      reader.read(share(read, rank, readers));
    }
    CHECK(read.equal(whole));
  }
}

TEST_CASE("a changed byte in any file is refused or harmless") {
  const TestDevice device;
  const Scratch scratch;
  save_value(scratch.path, 1, device);
  std::vector<fs::path> files(fs::directory_iterator(scratch.path), {});
  std::sort(files.begin(), files.end());
  std::mt19937 random(1);
  int refusals = 0;
  for (int round = 0; round < 300; ++round) {
    const fs::path& path = files[round % files.size()];
    const auto at =
        static_cast<std::streamoff>(random() % std::min<std::size_t>(fs::file_size(path), 1500));
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const auto old = static_cast<char>(file.seekg(at).get());
    file.seekp(at).put(static_cast<char>(old ^ (1U << random() % 8))).flush();
    try {
      CAPTURE(path, at);
      const double value = value_in(scratch.path, device);
      CHECK(value == 1);
    } catch (const InvalidArgumentError&) {
      ++refusals;
    }
    file.seekp(at).put(old);
  }
  CHECK(refusals > 200);
}

TEST_CASE("the checksum is Fletcher's") {
  detail::Checksum checksum;
  checksum.add("\1\0\0\0\2\0\0\0", 8);
  checksum.add("\3", 1);
  CHECK(checksum.hex() == "0000000000000006000000000000000a000000000000000f0000000000000015");
}

TEST_CASE("a model on the meta device needs files") {
  const TestDevice device;
  const ModelTensors model = model_of(0, c10::kMeta);
  CHECK_FAILS(Runtime(model, {.device = device}), InvalidArgumentError, "a is on the meta device");
  CHECK(model.weights[0].tensor.is_meta());
}

}  // namespace twinmem::testing
