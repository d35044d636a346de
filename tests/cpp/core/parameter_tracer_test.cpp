#include <map>

#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <torch/nn/modules/linear.h>

#include <twinmem/runtime/parameter_tracer.h>

#include "fixtures.h"

namespace twinmem {
namespace {

using Sizes = std::vector<std::int64_t>;

struct Model {
  /// A layer's weight has `shape`, and its bias the first of those sizes.
  void add(const std::string& name, const Sizes& shape, bool bias = true) {
    weights[name] = at::rand(shape).requires_grad_();
    if (bias) weights[name + ".bias"] = at::rand({shape[0]}).requires_grad_();
  }

  at::Tensor linear(const std::string& name, const at::Tensor& x) {
    return at::linear(x, weights.at(name), weights.at(name + ".bias"));
  }

  at::Tensor norm(const std::string& name, const at::Tensor& x) {
    return at::layer_norm(x, {x.size(-1)}, weights.at(name), weights.at(name + ".bias"));
  }

  [[nodiscard]] ModelTensors tensors() const {
    ModelTensors tensors;
    for (const auto& [name, tensor] : weights) tensors.weights.push_back({name, tensor});
    return tensors;
  }

  std::map<std::string, at::Tensor> weights;
};

struct Log final : OpHook {
  void pre_forward(const TracedOp& op) override { text += "(" + op.parameters[0].name; }
  void post_forward(const TracedOp& /*op*/) override { text += ")"; }
  void pre_backward(const TracedOp& op) override { text += "[" + op.parameters[0].name; }
  void post_backward(const TracedOp& op) override {
    text += op.phase == TrainingPhase::Backward ? "]" : "?";
  }
  std::string text;
};

TEST_CASE("the parameter tracer gives Gemini's figures for its simple model") {
  const testing::TestDevice device;
  Model model;
  model.add("table", {20, 4}, false);
  model.add("a", {8, 4});
  model.add("first", {8});
  model.add("b", {4, 8});
  model.add("second", {4});
  model.add("c", {4, 4});
  ParameterTracer tracer(model.tensors(), {device, at::kHalf});
  const auto forward = [&](const at::Tensor& ids) {
    const at::Tensor x = model.linear("a", at::embedding(model.weights["table"], ids));
    return model.linear("c", model.norm("second", model.linear("b", model.norm("first", x))));
  };
  tracer.backward(tracer.forward(forward, at::arange(16)).sum());
  CHECK(tracer.model_data_list() == Sizes{160, 80, 32, 72, 16, 40, 80, 32, 144, 64, 160, 320});
  REQUIRE(tracer.non_model_data_list().size() == 12);
  // The ids and the embedding's output.
  CHECK(tracer.non_model_data_list()[0] >= 16 * 8 + 16 * 4 * 2);
}

TEST_CASE("the parameter tracer follows repeated layers, and gives the model back") {
  const testing::TestDevice device;
  Model model;
  model.add("a", {5, 5});
  model.add("b", {5, 5});
  model.add("c", {2, 5});
  const at::Tensor weight = model.weights["a"];
  const at::Tensor before = weight.detach().clone();
  const auto log = std::make_shared<Log>();
  ParameterTracer tracer(model.tensors(), {device, at::kHalf});
  tracer.add_hook(log);

  const auto forward = [&](at::Tensor x) {
    for (const char* name : {"a", "b", "a", "b", "c"}) x = model.linear(name, x);
    return x;
  };
  tracer.backward(tracer.forward(forward, at::ones({3, 5})).sum());
  CHECK(tracer.model_data_list() == Sizes{60, 60, 60, 60, 24, 48, 120, 180, 240, 180});
  CHECK(log->text == "(a)(b)(a)(b)(c)[c][b][a][b][a]");
  REQUIRE(tracer.parameter_order().size() == 6);
  CHECK(tracer.parameter_order()[2].name == "b");

  {
    const auto scope = tracer.switch_phase(TrainingPhase::Backward);
    CHECK_THROWS(tracer.forward(forward, at::ones({3, 4})));
  }
  CHECK(tracer.ops().at(0).phase == TrainingPhase::Backward);
  CHECK(tracer.phase() == TrainingPhase::Forward);
  CHECK_FALSE(tracer.running());
  CHECK((weight.equal(before) && weight.scalar_type() == at::kFloat && !weight.grad().defined()));
}

TEST_CASE("the parameter tracer takes a LibTorch module") {
  const testing::TestDevice device;
  torch::nn::Linear model(5, 2);
  ParameterTracer tracer(model, {.device = device});
  tracer.backward(tracer.forward(model, at::ones({3, 5})).sum());
  CHECK(tracer.model_data_list() == Sizes{48, 96});
}

}  // namespace
}  // namespace twinmem
