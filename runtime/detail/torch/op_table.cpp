#include <algorithm>
#include <array>
#include <string_view>

#include <ATen/core/dispatch/Dispatcher.h>
#include <absl/container/flat_hash_set.h>
#include <absl/container/node_hash_map.h>

#include <twinmem/runtime/detail/torch/op_table.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {
namespace {

using c10::DispatchKey;
using namespace std::string_view_literals;

/// Ops that read no values although their schemas do not say so.
constexpr std::array kNoValues = {"_unsafe_view"sv,
                                  "unsafe_split"sv,
                                  "unsafe_split_with_sizes"sv,
                                  "is_same_size"sv,
                                  "is_set_to"sv,
                                  "is_pinned"sv,
                                  "is_coalesced"sv,
                                  "dense_dim"sv,
                                  "sparse_dim"sv,
                                  "record_stream"sv,
                                  "requires_grad_"sv,
                                  "set_data"sv,
                                  "retain_grad"sv,
                                  "_new_zeros_with_same_feature_meta"sv,
                                  "_has_same_storage_numel"sv};
/// Arguments that normalisation ops write although their schemas do not say so.
constexpr std::array kHiddenWrites = {"running_mean"sv, "running_var"sv, "running_min"sv,
                                      "running_max"sv};
/// Composite ops that keep a raw pointer to an argument while they call other ops.
constexpr std::array kKeepsPointers = {"ctc_loss"sv};
constexpr std::array kLayers = {"linear"sv, "matmul"sv,     "mul"sv,      "add"sv,
                                "addmm"sv,  "layer_norm"sv, "rms_norm"sv, "embedding"sv,
                                "conv1d"sv, "conv2d"sv,     "conv3d"sv,   "group_norm"sv};
/// List ops beside `_foreach_*`.
constexpr std::array kListOps = {"_fused_adam_"sv, "_fused_adamw_"sv, "_fused_sgd_"sv,
                                 "_fused_adagrad_"sv,
                                 "_amp_foreach_non_finite_check_and_unscale_"sv};

/// The namespaces whose schemas say truly what their ops write.
absl::flat_hash_set<std::string>& trusted_namespaces() {
  static auto* const spaces = new absl::flat_hash_set<std::string>{
      "aten", "prims", "inductor", "mkldnn", "mkl", "torchvision", "bitsandbytes"};
  return *spaces;
}

template <typename Names>
bool among(const Names& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool only_composite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CPU) &&
         !op.hasKernelForDispatchKey(DispatchKey::CUDA) &&
         !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
}

OpInfo classify(const c10::OperatorHandle& op, std::string_view space, std::string_view name) {
  const c10::FunctionSchema& schema = op.schema();
  const bool trusted = trusted_namespaces().contains(absl::string_view(space.data(), space.size()));
  OpInfo info;
  for (const c10::Argument& argument : schema.arguments()) {
    const bool declared = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    info.writes.push_back(declared || !trusted || among(kHiddenWrites, argument.name()) ? 1 : 0);
  }
  info.collective = space == "c10d";
  info.reads_later =
      space.starts_with("_c10d_functional") && !schema.is_mutable() && name != "wait_tensor";
  if (space != "aten") return info;

  const auto& returns = schema.returns();
  const bool is_view =
      !schema.is_mutable() && !returns.empty() && returns[0].alias_info() != nullptr;
  const bool like = name.ends_with("_like") || name.starts_with("new_");
  info.passes =
      is_view || op.hasTag(at::Tag::inplace_view) || among(kNoValues, name) ||
      (!schema.is_mutable() && (like || (only_composite(op) && !among(kKeepsPointers, name))));
  info.makes_like = !schema.is_mutable() && (like || name == "clone");
  info.built_in = true;
  info.only_reads = !schema.is_mutable() && among(kLayers, name);
  info.converts = name == "to" || name == "_to_copy";
  info.rebinds = name == "set_";
  info.precedes_assignment = name == "_has_compatible_shallow_copy_type";
  info.precedes_numpy = name == "resolve_neg";
  info.splits = name.starts_with("_foreach_") || among(kListOps, name);
  return info;
}

}  // namespace

void trust_namespace(const std::string& space) {
  if (space.empty() || space.find_first_of(":.") != std::string::npos) {
    fail<InvalidArgumentError>("trust_ops takes a namespace, such as \"mylib\" for ",
                               "torch.ops.mylib.scale, not \"", space, "\"");
  }
  if (space == "c10d") {
    fail<InvalidArgumentError>("the schemas of c10d do not say what its collectives write");
  }
  trusted_namespaces().insert(space);
}

const OpInfo& op_info(const c10::OperatorHandle& op, OpInfo& scratch) {
  static auto* const known = new absl::node_hash_map<const c10::FunctionSchema*, OpInfo>;
  if (const auto found = known->find(&op.schema()); found != known->end()) return found->second;
  const std::string_view full = op.schema().name();
  const std::size_t colons = full.find("::");
  scratch = classify(op, full.substr(0, colons), full.substr(colons + 2));
  if (!full.starts_with("aten::")) return scratch;
  return (*known)[&op.schema()] = scratch;
}

}  // namespace twinmem::detail
