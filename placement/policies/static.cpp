#include <algorithm>
#include <array>
#include <utility>

#include <twinmem/placement/policies.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::policies {
namespace {

double checked_share(const char* name, double share) {
  if (!(share >= 0) || share > 1) {
    detail::fail<InvalidArgumentError>(name, " must be in [0, 1], not ", share);
  }
  return share;
}

}  // namespace

/// Gives each tensor a home, and follows those that are at home on the host while they visit the
/// device. All tensors are looked at once an iteration, and otherwise only the visitors.
class Static::Homes {
 public:
  explicit Homes(const StaticOptions& options) {
    quota(TensorKind::Weight).share =
        checked_share("offload_param_frac", options.offload_param_frac);
    quota(TensorKind::OptimizerState).share =
        checked_share("offload_optim_frac", options.offload_optim_frac);
  }

  /// The visitors that are no longer in use.
  std::vector<Candidate> overdue(const PlacementContext& context) {
    const TensorTable& tensors = *context.tensors;
    const bool went_back = context.compute_index < std::exchange(index_, context.compute_index);
    if (went_back || context.trace != trace_ || &tensors != table_ ||
        tensors.id_count() < std::ssize(homes_)) {
      start_over(context);
    }
    while (std::ssize(homes_) < tensors.id_count()) {
      homes_.push_back(Home::Unknown);
      notice(tensors.tensor(static_cast<TensorId>(homes_.size() - 1)));
    }
    for (const TensorId id : context.demand) notice(tensors.tensor(id));

    std::vector<Candidate> held;
    std::erase_if(visitors_, [&](TensorId id) {
      const Candidate tensor = tensors.tensor(id);
      if (tensor.pinned) return false;
      if (tensor.on_device) {
        held.push_back(tensor);
        return false;
      }
      homes_[id] = Home::Host;
      return true;
    });
    return held;
  }

  [[nodiscard]] bool visiting(TensorId id) const { return homes_[id] == Home::HostButVisiting; }

 private:
  enum class Home : std::uint8_t { Unknown, Device, Host, HostButVisiting };
  struct Quota {
    double share = 0;
    /// What the host is short of its share of the tensors so far.
    double owed_bytes = 0;
  };

  Quota& quota(TensorKind kind) { return quotas_.at(static_cast<std::size_t>(kind)); }

  void start_over(const PlacementContext& context) {
    trace_ = context.trace;
    table_ = context.tensors;
    homes_.clear();
    visitors_.clear();
    for (Quota& each : quotas_) each.owed_bytes = 0;
  }

  void notice(const Candidate& tensor) {
    Home& home = homes_[tensor.id];
    const bool traced = trace_ && tensor.id < std::ssize(trace_->tensors);
    const auto bytes =
        static_cast<double>(std::max(tensor.bytes, traced ? trace_->tensors[tensor.id].bytes : 0));
    if (home == Home::Unknown && bytes > 0) {
      // Carrying the remainder on keeps the host within half a tensor of its share.
      Quota& own = quota(tensor.kind);
      own.owed_bytes += own.share * bytes;
      home = own.owed_bytes >= bytes / 2 ? Home::Host : Home::Device;
      if (home == Home::Host) own.owed_bytes -= bytes;
    }
    if (home != Home::Host) return;
    home = Home::HostButVisiting;
    visitors_.push_back(tensor.id);
  }

  std::array<Quota, kTensorKindCount> quotas_;
  std::vector<Home> homes_;
  std::vector<TensorId> visitors_;
  std::shared_ptr<const Trace> trace_;
  const TensorTable* table_ = nullptr;
  std::int64_t index_ = -1;
};

Static::Static(const StaticOptions& options) : homes_(std::make_unique<Homes>(options)) {}

Static::~Static() = default;

std::int64_t Static::budget_bytes(const PlacementContext& context) {
  std::int64_t staying = context.model_bytes + context.demand_bytes;
  const std::vector<Candidate> overdue = homes_->overdue(context);
  for (const Candidate& tensor : overdue) staying -= tensor.bytes;
  return overdue.empty() ? context.room_bytes : std::min(staying, context.room_bytes);
}

std::vector<TensorId> Static::evict(const EvictionRequest& request) {
  std::vector<TensorId> victims;
  std::int64_t missing = request.needed_bytes;
  for (const Candidate& tensor : homes_->overdue(request)) {
    victims.push_back(tensor.id);
    missing -= tensor.bytes;
  }
  if (missing <= 0) return victims;
  const Order order = request.warmup ? Order::LeastRecentlyUsed : Order::FurthestNextUse;
  for (const Candidate& tensor : request.candidates.by(order)) {
    if (homes_->visiting(tensor.id)) continue;
    victims.push_back(tensor.id);
    missing -= tensor.bytes;
    if (missing <= 0) break;
  }
  return victims;
}

}  // namespace twinmem::policies
