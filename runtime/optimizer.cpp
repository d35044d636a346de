#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/runtime/optimizer.h>

namespace twinmem::optim {

Optimizer::~Optimizer() {
  core_->settle_when_idle();
}

void Optimizer::step(const at::Tensor& gradient_scale) {
  core_->step(update_groups(), gradient_scale);
}

void Optimizer::flush() {
  core_->settle();
}

at::Tensor Optimizer::scale_loss(const at::Tensor& loss) const {
  return core_->scale_loss(loss);
}

at::Tensor Optimizer::last_grad_norm() const {
  return core_->last_norm();
}

double Optimizer::cpu_share() const {
  return core_->cpu_share();
}

}  // namespace twinmem::optim
