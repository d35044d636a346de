#include <algorithm>
#include <cmath>
#include <string_view>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/sharding/sharded_ops.h>
#include <twinmem/runtime/detail/sharding/sharder.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

/// Both are null for a tensor that no sharder knows.
struct Owner {
  Sharder* sharder = nullptr;
  ShardedWeight* weight = nullptr;
};

/// Asks the sharders of all open runtimes, since one op can take the tensors of several models.
Owner owner_of(const at::Tensor& tensor,
               ShardedWeight* (Directory::*find)(const at::Tensor&) const) {
  for (const RuntimeCore* runtime : open_runtimes()) {
    auto* sharder = dynamic_cast<Sharder*>(runtime->distribution().get());
    if (sharder == nullptr) continue;
    if (ShardedWeight* weight = (sharder->directory().*find)(tensor)) return {sharder, weight};
  }
  return {};
}

/// What an op's arguments hold of sharded models.
struct Findings {
  std::vector<Owner> written_weights;
  std::vector<Owner> gradients;
  bool reads_gradient = false;
  /// It takes a tensor of some size that is no gradient's share.
  bool mixes = false;
};

/// Every rank's `values`, stacked.
at::Tensor from_all_ranks(RankGroup& group, const at::Tensor& values) {
  at::Tensor all = at::empty({group.size(), values.numel()}, values.options());
  all[group.rank()].copy_(values.reshape({-1}));
  group.all_gather(all)();
  return all;
}

std::string name_gradients(const std::vector<Owner>& owners) {
  return text("the gradient of ", owners.front().weight->name,
              owners.size() > 1 ? text(" and ", owners.size() - 1, " more") : "");
}

/// The norms of `tensors`, of which gradients' shares stand for the whole gradients. The norm of
/// the ranks' norms is the whole norm, and every rank computes the same bits of it.
std::vector<at::Tensor> whole_norms(const std::vector<at::Tensor>& tensors, double order,
                                    std::optional<c10::ScalarType> type) {
  const Lock lock;
  const OwnOps own;
  std::vector<at::Tensor> filled;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() > 0) filled.push_back(tensor);
  }
  if (!filled.empty()) filled = at::_foreach_norm(filled, order, type);
  struct Batch {
    std::vector<Owner> owners;
    std::vector<std::size_t> indices;
    std::vector<at::Tensor> norms;
  };
  std::vector<Batch> batches;
  std::vector<at::Tensor> norms;
  auto next_filled = filled.begin();
  for (const at::Tensor& tensor : tensors) {
    const auto options =
        tensor.options().dtype(c10::toRealValueType(type.value_or(tensor.scalar_type())));
    norms.push_back(tensor.numel() > 0 ? *next_filled++
                                       : at::full({}, order < 0 ? INFINITY : 0.0, options));
    const Owner owner = owner_of(tensor, &Directory::gradient_of);
    if (owner.sharder == nullptr) continue;
    auto batch = std::find_if(batches.begin(), batches.end(), [&](const Batch& other) {
      return other.owners.front().sharder == owner.sharder &&
             other.norms.front().dtype() == options.dtype();
    });
    if (batch == batches.end()) batch = batches.emplace(batch);
    batch->owners.push_back(owner);
    batch->indices.push_back(norms.size() - 1);
    batch->norms.push_back(norms.back());
  }
  for (const Batch& batch : batches) {
    Sharder& sharder = *batch.owners.front().sharder;
    sharder.meet_with_gradients("taking the norm of " + name_gradients(batch.owners));
    const at::Tensor all = from_all_ranks(sharder.group(), at::stack(batch.norms));
    const at::Tensor joined = order == 0 ? all.sum(0) : at::linalg_vector_norm(all, order, 0);
    for (std::size_t i = 0; i < batch.indices.size(); ++i) {
      norms[batch.indices[i]] = joined[static_cast<std::int64_t>(i)];
    }
  }
  return norms;
}

/// Runs a norm across the ranks, unless `op` is none or is one along a dimension.
bool run_norm(const c10::FunctionSchema& schema, Stack& stack) {
  const bool of_list = schema.name() == "aten::_foreach_norm";
  const bool of_one = schema.name() == "aten::linalg_vector_norm" || schema.name() == "aten::norm";
  if ((!of_list && !of_one) || schema.is_mutable()) return false;
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  const auto named = [&](const char* name) {
    const auto index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  };
  const c10::IValue dim = named("dim");
  const c10::IValue keepdim = named("keepdim");
  if ((dim.isList() && !dim.toListRef().empty()) || (keepdim.isBool() && keepdim.toBool())) {
    return false;
  }
  const std::vector<at::Tensor> norms =
      whole_norms(of_list ? arguments[0].toTensorVector() : std::vector{arguments[0].toTensor()},
                  arguments[1].isNone() ? 2.0 : arguments[1].toScalar().toDouble(),
                  named("dtype").toOptional<c10::ScalarType>());
  torch::jit::drop(stack, schema.arguments().size());
  stack.push_back(of_list ? c10::IValue(norms) : c10::IValue(norms.front()));
  return true;
}

/// GradScaler's check. All ranks must skip the step if one has found an overflow.
void run_overflow_check(const Findings& found, const at::Tensor& found_inf,
                        c10::function_ref<void()> run_locally) {
  const Lock lock;
  const OwnOps own;
  Sharder& sharder = *found.gradients.front().sharder;
  sharder.meet_with_gradients("checking for an overflow in " + name_gradients(found.gradients));
  run_locally();
  found_inf.copy_(from_all_ranks(sharder.group(), found_inf).max());
}

/// Each rank keeps only its own part of what it writes, so all must write, and none may gather the
/// chunk between two ranks' writes.
void run_write(const Findings& found, c10::function_ref<void()> run_locally) {
  std::vector<std::shared_ptr<void>> whole;
  {
    const Lock lock;
    for (const Owner& owner : found.written_weights) {
      whole.push_back(owner.sharder->gather(owner.weight->whole, Access::Read));
    }
    const Owner& first = found.written_weights.front();
    first.sharder->meet("writing " + first.weight->name);
  }
  run_locally();
}

/// Scaling, clamping and zeroing mean the same on a share as on the whole. Nothing else is sure to.
void check_on_shares(const c10::FunctionSchema& schema, const Findings& found) {
  const Lock lock;
  const auto& [sharder, weight] = found.gradients.front();
  if (found.reads_gradient || found.mixes) {
    fail<StateError>(
        schema.name(), " was given ", weight->name, ".grad, which is only this rank's ",
        "share. Norms, clip_grad_norm_ and GradScaler cover all ranks. An optimizer ",
        "must go to manage() or manage_optimizer(). For anything else, use the ",
        "runtime's whole_gradient() or local_shares(). DistributedDataParallel, and so a ",
        "Trainer, cannot take this model: leave process_group out, and use managed_trainer");
  }
  if (schema.name() == "aten::zero_" || schema.name() == "aten::_foreach_zero_") {
    for (const Owner& owner : found.gradients) owner.sharder->forget_gradient(*owner.weight);
  } else if (sharder->holds_gradients_back()) {
    fail<StateError>(schema.name(), " would change ", weight->name, ".grad while gradients are ",
                     "held back. Run the last backward pass outside no_sync()");
  }
}

Findings examine(const OpCall& call) {
  const Lock lock;
  const auto arguments = call.arguments();
  Findings found;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = call.schema.arguments()[i].alias_info();
    const bool written = alias != nullptr && alias->isWrite();
    const auto look_at = [&](const at::Tensor& tensor) {
      const Owner gradient = owner_of(tensor, &Directory::gradient_of);
      if (gradient.sharder != nullptr && !gradient.sharder->showing_shares()) {
        found.gradients.push_back(gradient);
        found.reads_gradient = found.reads_gradient || !written;
        return;
      }
      found.mixes = found.mixes || tensor.numel() > 1;
      if (!written) return;
      const Owner whole = owner_of(tensor, &Directory::whole_of);
      if (whole.sharder != nullptr) found.written_weights.push_back(whole);
    };
    each_tensor(arguments[i], look_at);
  }
  return found;
}

}  // namespace

void run_sharded_op(const OpCall& call, c10::function_ref<void()> run_locally) {
  const Findings found = examine(call);
  if (found.gradients.empty()) {
    found.written_weights.empty() ? run_locally() : run_write(found, run_locally);
  } else if (call.schema.name() == "aten::_amp_foreach_non_finite_check_and_unscale_") {
    const at::Tensor found_inf = call.arguments()[1].toTensor();
    run_overflow_check(found, found_inf, run_locally);
  } else if (!run_norm(call.schema, call.stack)) {
    check_on_shares(call.schema, found);
    // The ops that this one is made of need no check of their own.
    const OwnOps own;
    run_locally();
  }
}

}  // namespace twinmem::detail
