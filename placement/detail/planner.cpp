#include <cxxabi.h>

#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include <twinmem/placement/detail/planner.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::detail {
namespace {

std::string describe_pinned(const Residency& residency) {
  constexpr int kMostNamed = 6;
  std::vector<TensorId> pinned;
  for (TensorId id = 0; id < residency.id_count(); ++id) {
    if (residency.entry(id).present && residency.entry(id).pins > 0) pinned.push_back(id);
  }
  std::stable_sort(pinned.begin(), pinned.end(), [&](TensorId a, TensorId b) {
    return residency.entry(a).bytes > residency.entry(b).bytes;
  });
  std::string names;
  for (int i = 0; i < std::min<std::int64_t>(std::ssize(pinned), kMostNamed); ++i) {
    absl::StrAppend(&names, i == 0 ? "" : ", ", residency.name(pinned[i]), " (",
                    format_bytes(residency.entry(pinned[i]).bytes), ")");
  }
  if (pinned.size() > kMostNamed)
    absl::StrAppend(&names, " and ", pinned.size() - kMostNamed, " more");
  if (residency.fixed_bytes() > 0) {
    absl::StrAppend(&names, names.empty() ? "" : ", with ", format_bytes(residency.fixed_bytes()),
                    " of buffers");
  }
  return names;
}

}  // namespace

std::int64_t Conditions::hard_limit_bytes() const {
  return std::min(limits.model_data_bytes,
                  limits.capacity_bytes - non_model_bytes + reclaimable_bytes);
}

Conditions Conditions::with_activations(std::int64_t activation_bytes) const {
  Conditions wider = *this;
  wider.limits.model_data_bytes += std::min(activation_bytes, kNever - limits.model_data_bytes);
  return wider;
}

std::string Conditions::advice(std::int64_t model_bytes, std::int64_t more_bytes) const {
  // A batch cannot shrink without end.
  constexpr std::int64_t kMostShrinking = 32;
  const std::int64_t lasting = std::min(lasting_bytes, non_model_bytes);
  const std::int64_t passing = non_model_bytes - lasting;
  const std::int64_t left = limits.capacity_bytes - lasting - model_bytes;
  const bool batch_matters =
      !stepping && passing + more_bytes > 0 && left > (passing + more_bytes) / kMostShrinking;
  return text("Of the memory that twinmem cannot move, ", format_bytes(lasting),
              " was there before this ", stepping ? "optimizer step" : "pass", " began, and ",
              format_bytes(passing), stepping ? " is the step's own" : " is activations", ". ",
              batch_matters ? "Raise the memory limit or use a smaller batch"
                            : "Raise the memory limit, or free tensors that the program keeps on "
                              "the device, such as a cache or a model that is not managed");
}

Planner::Planner(const Residency& residency, std::shared_ptr<PlacementPolicy> policy)
    : residency_(residency), policy_(std::move(policy)) {
  if (!policy_) fail<InvalidArgumentError>("the policy is null");
  request_.candidates = Candidates(residency_);
  request_.tensors = &residency_;
}

template <typename Call>
auto Planner::ask(const char* method, Call call) {
  asking_ = true;
  const absl::Cleanup done = [this] { asking_ = false; };
  ++answer_;
  try {
    return call();
  } catch (const PolicyError&) {
    throw;
  } catch (const OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    fail<PolicyError>(method, "() of the policy \"", policy_->name(), "\" failed: ", error.what());
  } catch (const abi::__forced_unwind&) {
    // The thread is being ended, as Python does to a daemon at exit.
    throw;
  } catch (...) {
    fail<PolicyError>(method, "() of the policy \"", policy_->name(),
                      "\" threw something that is not a std::exception");
  }
}

void Planner::describe(const Conditions& conditions) {
  const ComputeList& list = residency_.foresight().guide();
  if (request_.trace != list.sized_trace()) request_.trace = list.sized_trace();
  request_.size_class = list.size_class();
  request_.warmup = !request_.trace;
  request_.on_trace = list.on_trace();
  request_.compute_index = list.index();
  request_.limits = conditions.limits;
  request_.non_model_bytes = conditions.non_model_bytes;
  if (request_.trace && list.index() >= 0) {
    request_.non_model_bytes =
        std::max(request_.non_model_bytes, request_.trace->non_model_bytes[list.index()]);
  }
  request_.room_bytes = conditions.with_activations(residency_.activations().bytes())
                            .limits.room_beside(request_.non_model_bytes);
  request_.model_bytes = residency_.device_bytes();
  request_.held_bytes = residency_.held_bytes();
  request_.demand_bytes = residency_.demand_bytes();
  request_.demand = residency_.demand();
  request_.needed_bytes = 0;
  mentioned_in_.resize(residency_.id_count());
}

void Planner::check_fit(Conditions conditions) const {
  if (request_.demand_bytes == 0) return;
  const std::int64_t needed = residency_.model_data().needed_bytes();
  conditions.non_model_bytes += residency_.activations().needed_bytes();
  const std::int64_t limit = conditions.hard_limit_bytes();
  if (needed <= limit) return;
  const bool over_model_data_limit = needed > conditions.limits.model_data_bytes;
  const std::string cause =
      over_model_data_limit
          ? text("model_data_limit is ", format_bytes(conditions.limits.model_data_bytes),
                 ". Raise it to at least ", needed, " bytes")
          : text("only ", format_bytes(std::max<std::int64_t>(limit, 0)),
                 " is free: other data takes ", format_bytes(conditions.non_model_bytes),
                 " of the capacity of ", format_bytes(conditions.limits.capacity_bytes), ". ",
                 conditions.advice(needed, 0));
  // Trainer and Accelerate look for these words before they try a smaller batch.
  const char* lead = over_model_data_limit ? "" : "The device is out of memory. ";
  fail<OutOfMemoryError>(lead, format_bytes(needed),
                         " of model data must be on the device at once, but ", cause,
                         ". In use: ", describe_pinned(residency_));
}

bool Planner::first_mention(const char* method, TensorId id) {
  if (id < 0 || id >= residency_.id_count()) {
    fail<PolicyError>(method, "() of the policy \"", policy_->name(), "\" named the unknown id ",
                      id);
  }
  return std::exchange(mentioned_in_[id], answer_) != answer_;
}

Planner::Bytes Planner::accept_prefetch(Bytes spare) {
  const Prefetch answer = ask("prefetch", [&] { return policy_->prefetch(request_); });
  for (const TensorId id : answer.write_back) {
    if (!first_mention("prefetch", id)) continue;
    const auto& entry = residency_.entry(id);
    if (entry.evictable() && entry.dirty) decision_.write_back.push_back(id);
  }
  ++answer_;
  Bytes taken;
  bool fits = true;
  for (const TensorId id : answer.fetch) {
    if (!first_mention("prefetch", id)) continue;
    const auto& entry = residency_.entry(id);
    if (!entry.present || entry.on_device || entry.pins > 0) continue;
    const Bytes more{taken.all + entry.bytes,
                     taken.model_data + (entry.activation() ? 0 : entry.bytes)};
    fits = fits && more.all <= spare.all && more.model_data <= spare.model_data;
    if (!fits) continue;
    taken = more;
    decision_.prefetch.push_back(id);
  }
  return taken;
}

void Planner::add_model_victims(std::int64_t bytes, std::vector<TensorId>& victims) const {
  const Order order = request_.warmup ? Order::LeastRecentlyUsed : Order::FurthestNextUse;
  for (const Candidate& candidate : request_.candidates.by(order)) {
    if (candidate.kind == TensorKind::Activation || mentioned_in_[candidate.id] == answer_)
      continue;
    victims.push_back(candidate.id);
    bytes -= candidate.bytes;
    if (bytes <= 0) return;
  }
}

void Planner::choose_victims(Bytes needed, std::vector<TensorId>& victims) {
  needed.all = std::min(needed.all, request_.held_bytes);
  needed.model_data = std::min(needed.model_data, residency_.model_data().held_bytes);
  request_.needed_bytes = std::max(needed.all, needed.model_data);
  if (request_.needed_bytes <= 0) return;
  std::int64_t freed = 0;
  for (const TensorId id : ask("evict", [&] { return policy_->evict(request_); })) {
    const char* fault = nullptr;
    if (!first_mention("evict", id)) {
      fault = "twice";
    } else if (residency_.entry(id).pins > 0) {
      fault = "which is pinned";
    } else if (!residency_.entry(id).on_device) {
      fault = "which is not on the device";
    }
    if (fault != nullptr) {
      fail<PolicyError>("evict() of the policy \"", policy_->name(), "\" named ",
                        residency_.name(id), " (id ", id, "), ", fault);
    }
    const auto& entry = residency_.entry(id);
    freed += entry.bytes;
    // An activation goes only for room that the model data which must go anyway does not make.
    const bool for_capacity = needed.all > std::max<std::int64_t>(needed.model_data, 0);
    if (!for_capacity && (entry.activation() || needed.model_data <= 0)) continue;
    victims.push_back(id);
    needed.all -= entry.bytes;
    if (!entry.activation() && needed.model_data > 0) needed.model_data -= entry.bytes;
  }
  if (freed < request_.needed_bytes) {
    fail<PolicyError>("evict() of the policy \"", policy_->name(), "\" freed ", freed, " of the ",
                      request_.needed_bytes, " bytes needed, with ", request_.held_bytes,
                      " on offer");
  }
  if (needed.model_data > 0) add_model_victims(needed.model_data, victims);
}

std::int64_t Planner::budget_bytes(const Conditions& conditions) {
  describe(conditions);
  const std::int64_t budget = ask("budget_bytes", [&] { return policy_->budget_bytes(request_); });
  return std::max<std::int64_t>(
      0,
      std::min(budget,
               conditions.with_activations(residency_.activations().bytes()).hard_limit_bytes()));
}

const Decision& Planner::decide(const Conditions& conditions) {
  decision_.write_back.clear();
  decision_.evict.clear();
  decision_.prefetch.clear();
  decision_.demand = residency_.demand();
  const std::int64_t budget = budget_bytes(conditions);
  check_fit(conditions);
  const std::int64_t wanted = request_.model_bytes + request_.demand_bytes;
  const Residency::Totals& model = residency_.model_data();
  const std::int64_t model_limit = conditions.limits.model_data_bytes;
  const Bytes ahead = accept_prefetch(
      {budget - (wanted - request_.held_bytes), model_limit - model.needed_bytes()});
  choose_victims({wanted + ahead.all - budget,
                  model.device_bytes + model.demand_bytes + ahead.model_data - model_limit},
                 decision_.evict);
  return decision_;
}

std::vector<TensorId> Planner::relieve(std::int64_t bytes, const Conditions& conditions,
                                       std::int64_t model_bytes) {
  describe(conditions);
  std::vector<TensorId> victims;
  choose_victims({bytes, model_bytes}, victims);
  return victims;
}

}  // namespace twinmem::detail
