#include <algorithm>

#include <twinmem/runtime/detail/sharding/routine.h>

namespace twinmem::detail {
namespace {

// These bound the record of a loop that never steps or never stops.
constexpr int kMostStopsInStep = 1024;
constexpr std::size_t kMostErrands = 1 << 16;

}  // namespace

bool Routine::follow(const Errand& errand) {
  if (!following_) return false;
  const std::vector<Errand>& known = stretches_.at(place_).errands;
  if (seen_.size() == known.size() || known[seen_.size()] != errand) return false;
  seen_.push_back(errand);
  return true;
}

std::vector<Errand> Routine::leave() {
  if (!std::exchange(following_, false)) return {};
  const std::vector<Errand>& known = stretches_.at(place_).errands;
  return {known.begin() + std::ssize(seen_), known.end()};
}

bool Routine::reduces_between(std::size_t first, std::size_t last) const {
  const std::vector<Errand>& known = stretches_.at(place_).errands;
  return std::any_of(known.begin() + static_cast<std::ptrdiff_t>(first),
                     known.begin() + static_cast<std::ptrdiff_t>(last),
                     [](const Errand& errand) { return !errand.offers.empty(); });
}

void Routine::note(Errand errand) {
  spoilt_ = spoilt_ || seen_.size() >= kMostErrands;
  if (!spoilt_) seen_.push_back(std::move(errand));
}

void Routine::arrive(const std::string& stop, bool is_step) {
  std::vector<Errand> seen = std::exchange(seen_, {});
  if (std::exchange(spoilt_, false) || seen.empty()) {
    stretches_.erase(place_);
  } else {
    Stretch& stretch = stretches_[place_];
    stretch.known = stretch.errands == seen;
    stretch.errands = std::move(seen);
  }
  place_ = {is_step ? 0 : std::min(place_.first + 1, kMostStopsInStep), stop};
  const auto next = stretches_.find(place_);
  following_ = next != stretches_.end() && next->second.known;
}

}  // namespace twinmem::detail
