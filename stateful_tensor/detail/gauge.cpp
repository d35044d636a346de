#include <algorithm>
#include <mutex>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/gauge.h>

namespace twinmem::detail {

Gauge::Watch::Watch(Gauge& gauge) : gauge_(gauge) {
  const std::scoped_lock lock(gauge_.mutex_);
  gauge_.watches_.push_back(this);
  gauge_.watched_ = true;
}

Gauge::Watch::~Watch() {
  const std::scoped_lock lock(gauge_.mutex_);
  std::erase(gauge_.watches_, this);
  gauge_.watched_ = !gauge_.watches_.empty();
}

void Gauge::report(std::int64_t allocated_bytes) {
  const std::scoped_lock lock(mutex_);
  for (Watch* watch : watches_) {
    if (watch->peak_bytes() < allocated_bytes) watch->restart(allocated_bytes);
  }
}

bool Gauge::reclaim(std::int64_t bytes) {
  if (in_forked_child()) return false;
  const Lock lock;
  // The manager with the most evictable bytes is asked first.
  std::vector<Reclaimer*> order = reclaimers_;
  std::stable_sort(order.begin(), order.end(), [](const Reclaimer* a, const Reclaimer* b) {
    return a->reclaimable_bytes() > b->reclaimable_bytes();
  });
  std::int64_t freed = 0;
  for (Reclaimer* reclaimer : order) {
    if (freed < bytes) freed += reclaimer->reclaim(bytes - freed);
  }
  return freed > 0;
}

bool Gauge::prefetching() const {
  if (in_forked_child()) return false;
  const Lock lock;
  return std::any_of(reclaimers_.begin(), reclaimers_.end(),
                     [](const Reclaimer* reclaimer) { return reclaimer->prefetching(); });
}

std::string Gauge::explain(std::int64_t asked_bytes) const {
  if (in_forked_child()) return "";
  const Lock lock;
  return reclaimers_.empty() ? "" : reclaimers_.back()->explain(asked_bytes);
}

std::int64_t Gauge::reclaimable_bytes(const Reclaimer* except) const {
  std::int64_t bytes = 0;
  for (const Reclaimer* reclaimer : reclaimers_) {
    if (reclaimer != except) bytes += reclaimer->reclaimable_bytes();
  }
  return bytes;
}

}  // namespace twinmem::detail
