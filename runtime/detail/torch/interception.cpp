// The boxed fallback that sees every PyTorch op on a managed tensor, and pins its arguments.
#include <algorithm>
#include <optional>

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <twinmem/runtime/detail/activations/op_watch.h>
#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/runtime/detail/model/assignments.h>
#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/torch/collectives.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/runtime/detail/torch/op_call.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

/// Runs one op on this rank, with its managed arguments pinned. They are the last values of the
/// stack.
class LocalRun {
 public:
  LocalRun(const c10::OperatorHandle& op, c10::DispatchKeySet keys, const OpInfo& info)
      : op_(op),
        below_(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey)),
        info_(info) {}

  void run(Stack& stack) const {
    if (info_.reads_later) copy_arguments(stack);
    if (info_.splits) {
      const std::vector<std::size_t> ends = batch_ends(arguments(stack));
      if (ends.size() > 1) {
        run_in_batches(stack, ends);
        return;
      }
    }
    run_whole(stack);
  }

 private:
  [[nodiscard]] c10::ArrayRef<c10::IValue> arguments(const Stack& stack) const {
    return torch::jit::last(stack, info_.writes.size());
  }
  [[nodiscard]] c10::ArrayRef<c10::IValue> results(const Stack& stack) const {
    return torch::jit::last(stack, op_.schema().returns().size());
  }

  /// Nothing tells when the op is done with a managed tensor, so it gets a copy that cannot move.
  void copy_arguments(Stack& stack) const {
    const auto unmanaged = [](const at::Tensor& tensor) {
      return tensor.key_set().has(kKey) ? tensor.clone() : tensor;
    };
    for (c10::IValue& value : std::span(stack).last(info_.writes.size())) {
      if (value.isTensor()) {
        value = unmanaged(value.toTensor());
      } else if (value.isTensorList()) {
        std::vector<at::Tensor> tensors = value.toTensorVector();
        std::ranges::transform(tensors, tensors.begin(), unmanaged);
        value = tensors;
      }
    }
  }

  void run_whole(Stack& stack) const {
    // What an optimizer makes from the first argument is named after it.
    const bool watched = (info_.makes_like || info_.splits) && RuntimeCore::adopting();
    const c10::IValue source = watched ? arguments(stack).front() : c10::IValue();
    Pins pins;
    const auto run_op = [&] { op_.redispatchBoxed(below_, &stack); };
    info_.passes || pin(arguments(stack), pins) ? run_op() : pins.run_in_place(run_op);
    if (info_.collective) {
      hold_until_done(std::move(pins), results(stack));
      return;
    }
    if (info_.rebinds) {
      const Lock lock;
      if (locate(stack.back().toTensor())) set_key(stack.back().toTensor(), true);
    }
    if (info_.precedes_numpy) copy_for_numpy(stack.back());
    if (watched && !results(stack).empty()) {
      pins.release();
      adopt(source, results(stack).front());
    }
  }

  /// Returns false if the op is to read its one managed tensor where that is.
  bool pin(c10::ArrayRef<c10::IValue> values, Pins& pins) const {
    const Lock lock;
    absl::InlinedVector<TensorAccess, 8> uses;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Access access = info_.writes[i] != 0 ? Access::Write : Access::Read;
      each_tensor(values[i], [&](const at::Tensor& tensor) { uses.push_back({&tensor, access}); });
    }
    add_uses(pins, uses);
    release_finished_collectives();
    try {
      pins.acquire();
      return true;
    } catch (const OutOfMemoryError&) {
      if (!is_plain_read(uses, pins)) throw;
    } catch (const HostMemoryError&) {
      if (!is_plain_read(uses, pins)) throw;
    }
    return false;
  }

  /// Such a read must work when all memory is full, so that the user can get the weights out.
  [[nodiscard]] bool is_plain_read(std::span<const TensorAccess> uses, const Pins& pins) const {
    int managed = 0;
    for (const auto& [tensor, access] : uses) {
      if (!locate(*tensor)) continue;
      const RuntimeCore* runtime = runtime_of(*tensor);
      if (access != Access::Read || runtime == nullptr || runtime->training_now()) return false;
      ++managed;
    }
    return managed == 1 && !info_.collective && pins.can_run_in_place();
  }

  /// An array would go on pointing at memory that an eviction frees. Only the emulated device lets
  /// a managed tensor get this far, and a copy is what `.cpu().numpy()` gives on a GPU.
  static void copy_for_numpy(c10::IValue& result) {
    const at::Tensor& tensor = result.toTensor();
    if (tensor.is_cpu() && tensor.key_set().has(kKey)) result = tensor.clone();
  }

  static void adopt(const c10::IValue& source, const c10::IValue& made) {
    if (source.isTensor() && made.isTensor()) {
      RuntimeCore::adopt_made(source.toTensor(), made.toTensor(), TensorKind::OptimizerState);
    } else if (source.isTensorList() && made.isTensorList()) {
      const auto sources = source.toListRef();
      const auto tensors = made.toListRef();
      for (std::size_t i = 0; i < std::min(sources.size(), tensors.size()); ++i) {
        RuntimeCore::adopt_made(sources[i].toTensor(), tensors[i].toTensor(), TensorKind::Other);
      }
    }
  }

  /// Where to cut the lists so that each batch is a small part of the limit.
  static std::vector<std::size_t> batch_ends(c10::ArrayRef<c10::IValue> values) {
    if (!values.front().isTensorList()) return {};
    const std::size_t count = values.front().toListRef().size();
    std::vector<std::size_t> ends;
    std::int64_t batch_bytes = 0;
    const Lock lock;
    for (std::size_t i = 0; i < count; ++i) {
      std::int64_t bytes = 0;
      std::int64_t most_bytes = kNever;
      for (const c10::IValue& value : values) {
        if (!value.isTensorList() || value.toListRef().size() != count) continue;
        const Managed found = locate(value.toListRef()[i].toTensor());
        if (!found || found.entry().pins > 0) continue;
        bytes += found.entry().bytes;
        most_bytes = std::min(most_bytes, batch_bytes_under(found.engine->limits()));
      }
      if (batch_bytes > 0 && batch_bytes + bytes > most_bytes) {
        ends.push_back(i);
        batch_bytes = 0;
      }
      batch_bytes += bytes;
    }
    ends.push_back(count);
    return ends;
  }

  [[nodiscard]] c10::IValue slice(const c10::IValue& value, std::size_t argument, std::size_t count,
                                  std::size_t begin, std::size_t end) const {
    if (value.isList() && value.toListRef().size() == count) {
      c10::impl::GenericList part(value.toList().elementType());
      for (const c10::IValue& element : value.toListRef().slice(begin, end - begin))
        part.push_back(element);
      return part;
    }
    if (value.isTensor() && op_.schema().arguments()[argument].name() == "scalars") {
      return value.toTensor().slice(0, static_cast<std::int64_t>(begin),
                                    static_cast<std::int64_t>(end));
    }
    return value;
  }

  void run_in_batches(Stack& stack, const std::vector<std::size_t>& ends) const {
    const std::vector<c10::IValue> whole = torch::jit::pop(stack, info_.writes.size());
    Stack joined;
    std::size_t begin = 0;
    for (const std::size_t end : ends) {
      Stack batch;
      for (std::size_t i = 0; i < whole.size(); ++i) {
        batch.push_back(slice(whole[i], i, ends.back(), begin, end));
      }
      run_whole(batch);
      for (std::size_t i = 0; i < joined.size(); ++i) joined[i].toList().append(batch[i].toList());
      if (begin == 0) joined = std::move(batch);
      begin = end;
    }
    std::move(joined.begin(), joined.end(), std::back_inserter(stack));
  }

  const c10::OperatorHandle& op_;
  c10::DispatchKeySet below_;
  const OpInfo& info_;
};

/// A view can be read with no further op, as `torch.save` and `tolist` do. So making one counts as
/// a read for the engine's clients, which then run the updates that they have put off.
void announce_reads(const OpCall& call) {
  for (const c10::IValue& value : call.arguments()) {
    each_tensor(value, [](const at::Tensor& tensor) {
      if (const Managed found = locate(tensor)) found.engine->announce({found.id, Access::Read});
    });
  }
}

/// Runs a read of weights that their unit has pinned, and returns false for any other op. Such an
/// op has nothing to wait for, and with no gradients or modes nothing but PyTorch's kernels runs
/// inside it. So its parts, of which `linear` has six, need not be seen.
bool run_on_pinned(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  constexpr c10::DispatchKeySet kPlainKeys(
      {kKey, c10::DispatchKey::AutogradFunctionality, c10::DispatchKey::ADInplaceOrView,
       c10::DispatchKey::BackendSelect, c10::DispatchKey::Dense});
  if (c10::GradMode::is_enabled() ||
      (keys - kPlainKeys).highestPriorityTypeId() != c10::DispatchKey::Undefined) {
    return false;
  }
  Pins pins;
  {
    const Lock lock;
    OpInfo scratch;
    if (!op_info(op, scratch).only_reads) return false;
    bool pinned = true;
    for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
      each_tensor(value, [&](const at::Tensor& tensor) {
        if (!pinned || !tensor.key_set().has(kKey)) return;
        const Managed found = locate(tensor);
        pinned = found && found.entry().pins > 0 && found.entry().on_device &&
                 !distribution_of(tensor) && !gatherer_of(tensor);
        if (pinned) pins.add(tensor, Access::Read);
      });
    }
    if (!pinned) return false;
    // The unit's own pins give way if the op's result needs the room.
    pins.acquire();
  }
  const WithoutKeys unseen(kKey);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  return true;
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  try {
    if (run_on_pinned(op, keys, stack)) return;
    OpInfo scratch;
    std::optional<OpCall> call;
    std::optional<OpWatch> watch;
    std::shared_ptr<Distribution> distribution;
    {
      const Lock lock;
      call.emplace(OpCall{op.schema(), op_info(op, scratch), *stack});
      adopt_assigned();
      // Another library's op may pass a cast weight to a kernel of its own at any later time.
      watch.emplace(*call, call->info.built_in && keys.has_any(c10::autocast_dispatch_keyset));
      if (call->info.precedes_assignment) expect_assignment(call->arguments().front().toTensor());
      if (call->info.passes) {
        announce_reads(*call);
      } else {
        distribution = distribution_for(*call);
      }
    }
    const auto run = [&] { LocalRun(op, keys, call->info).run(*stack); };
    distribution ? distribution->run_op(*call, run) : run();
    watch->finish(*stack);
  } catch (const Error& error) {
    rethrow_through_torch(error);
  }
}

}  // namespace

void install_interception() {
  install_fallback(kKey, torch::CppFunction::makeFromBoxedFunction<&intercept>(), "twinmem");
}

}  // namespace twinmem::detail
