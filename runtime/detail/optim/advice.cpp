#include <twinmem/runtime/detail/optim/advice.h>
#include <twinmem/runtime/detail/optim/rules/adam.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {

void advise_8bit_state(RuntimeCore& runtime, const std::vector<at::Tensor>& weights,
                       std::int64_t state_bytes) {
  const std::shared_ptr<const UpdateRule> rule = make_adam8bit_rule({});
  std::int64_t coded_bytes = 0;
  for (const at::Tensor& weight : weights) {
    coded_bytes += rule_for(rule, weight.numel(), weight.is_contiguous())
                       ->state_bytes(weight.scalar_type(), weight.numel());
  }
  const Lock lock;
  runtime.engine().set_host_advice(
      3 * coded_bytes >= 2 * state_bytes
          ? ""
          : text(". The optimizer's state takes ", format_bytes(state_bytes),
                 ", and that of twinmem's AdamW8bit would take ", format_bytes(coded_bytes)));
}

}  // namespace twinmem::detail
