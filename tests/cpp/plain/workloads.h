#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include <twinmem/tracer/trace_builder.h>

namespace twinmem::testing {

inline std::shared_ptr<const Trace> built(const TraceBuilder& builder) {
  return std::make_shared<Trace>(builder.build());
}

/// The shape of a decoder, and how long its parts take.
struct Decoder {
  int layers = 0;
  /// The parameters of each weight of a layer.
  std::vector<std::int64_t> layer;
  /// The same for the embedding and for the head.
  std::int64_t table = 0;
  double forward_seconds = 0;
  double backward_seconds = 0;
  std::int64_t non_model_bytes_at_loss = 0;
  double bytes_per_second = 0;
};

inline Decoder llama_3b() {
  return {
      28,
      {9'437'184, 3'145'728, 3'145'728, 9'437'184, 25'165'824, 25'165'824, 25'165'824, 3072, 3072},
      98'304'000,
      4e-3,
      12e-3,
      5'000'000'000,
      49e9};
}

inline Decoder llama_7b() {
  return {32,
          {16'777'216, 16'777'216, 16'777'216, 16'777'216, 45'088'768, 45'088'768, 45'088'768, 4096,
           4096},
          131'072'000,
          14e-3,
          43e-3,
          12'000'000'000,
          49e9};
}

/// Frozen units of equal size, used forward and then backward.
inline std::shared_ptr<const Trace> frozen_units(int units,
                                                 const std::vector<std::int64_t>& unit_bytes,
                                                 double forward_seconds, double backward_seconds,
                                                 double bytes_per_second) {
  TraceBuilder builder(bytes_per_second);
  std::vector<std::vector<TensorId>> ids(units);
  for (auto& unit : ids) {
    for (const std::int64_t bytes : unit_bytes)
      unit.push_back(builder.add_tensor("weight", bytes, TensorKind::Weight));
    builder.add_period({.read = unit, .seconds = forward_seconds});
  }
  for (auto unit = ids.rbegin(); unit != ids.rend(); ++unit)
    builder.add_period({.read = *unit, .seconds = backward_seconds});
  return built(builder);
}

/// Training in bf16 with fp32 moments. Each weight is updated in the first forward, just before its
/// use.
inline std::shared_ptr<const Trace> deferred_training(const Decoder& model, int passes) {
  constexpr std::int64_t kLeastNonModelBytes = 500'000'000;
  constexpr double kUpdateSecondsPerParameter = 8e-12;
  struct Unit {
    std::vector<std::int64_t> parameters;
    std::vector<TensorId> weights;
    std::vector<TensorId> gradients;
  };
  std::vector<Unit> units(model.layers + 2, {model.layer});
  units.front().parameters = units.back().parameters = {model.table};
  const auto non_model_bytes = [&](std::int64_t unit) {
    return kLeastNonModelBytes +
           (model.non_model_bytes_at_loss - kLeastNonModelBytes) * unit / (model.layers + 1);
  };

  TraceBuilder builder(model.bytes_per_second);
  for (int pass = 0; pass < passes; ++pass) {
    for (int i = 0; i < std::ssize(units); ++i) {
      Unit& unit = units[i];
      while (unit.weights.size() < unit.parameters.size()) {
        const std::int64_t count = unit.parameters[unit.weights.size()];
        unit.weights.push_back(builder.add_tensor("weight", 2 * count, TensorKind::Weight));
        unit.gradients.push_back(builder.add_tensor("gradient", 2 * count, TensorKind::Gradient));
        std::vector<TensorId> written{unit.weights.back()};
        for (const int width : {2, 4, 4})
          written.push_back(builder.add_tensor("state", width * count, TensorKind::OptimizerState));
        builder.add_period({.read = {unit.gradients.back()},
                            .write = written,
                            .seconds = kUpdateSecondsPerParameter * static_cast<double>(count),
                            .non_model_bytes = non_model_bytes(i)});
        builder.free(unit.gradients.back());
      }
      builder.add_period({.read = unit.weights,
                          .seconds = i == 0 ? 1e-4 : model.forward_seconds,
                          .non_model_bytes = non_model_bytes(i)});
    }
    for (int i = model.layers + 1; i >= 0; --i) {
      const Unit& unit = units[i];
      const std::int64_t parts = std::ssize(unit.gradients) + 1;
      const double seconds = (i == 0 ? 1e-3 : model.backward_seconds) / static_cast<double>(parts);
      builder.add_period({.read = unit.weights,
                          .seconds = seconds,
                          .non_model_bytes = non_model_bytes(i),
                          .hold = pass + 1 == passes ? 2 * parts - 1 : parts});
      for (auto gradient = unit.gradients.rbegin(); gradient != unit.gradients.rend(); ++gradient) {
        TracePeriod period{.seconds = seconds, .non_model_bytes = non_model_bytes(i)};
        (pass == 0 ? period.create : period.write) = {*gradient};
        builder.add_period(period);
        // Its norm, for clipping.
        if (pass + 1 == passes)
          builder.add_period({.read = {*gradient}, .non_model_bytes = non_model_bytes(i)});
      }
    }
  }
  return built(builder);
}

/// Any mix of reads, writes, creations, frees and overlapping pins, at 1 byte a second.
inline std::shared_ptr<const Trace> random_trace(std::mt19937& random, int tensors, int periods,
                                                 int most_bytes) {
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  TraceBuilder builder(1);
  for (int i = 0; i < tensors; ++i) builder.add_tensor("t", 1 + below(most_bytes));
  for (int i = 0; i < periods; ++i) {
    TracePeriod period{.seconds = static_cast<double>(below(2 * most_bytes)),
                       .non_model_bytes = below(4) == 0 ? below(most_bytes) : 0,
                       .hold = below(6) == 0 ? 2 : 1};
    do {
      const int access = below(10);
      (access < 6   ? period.read
       : access < 9 ? period.write
                    : period.create)
          .push_back(below(tensors));
    } while (below(5) == 0);
    builder.add_period(period);
    if (below(8) == 0) builder.free(below(tensors));
  }
  return built(builder);
}

}  // namespace twinmem::testing
