#include <algorithm>
#include <utility>

#include <twinmem/runtime/detail/activations/kept_results.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/runtime/detail/torch/random_state.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

/// A smaller op is not even tried.
constexpr double kLeastFlops = 1e8;
/// A site that has no verdict after so many iterations gets no more trials.
constexpr int kMostTrialsOfSite = 4;

std::int64_t bytes_of_storage(const at::Tensor& tensor) {
  return static_cast<std::int64_t>(tensor.storage().nbytes());
}

/// Calls `visit` with each result that has memory on `device`.
template <typename Values, typename Visit>
void each_on_device(Values& results, c10::Device device, const Visit& visit) {
  for (auto& value : results) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    if (value.toTensor().device() == device && bytes_of_storage(value.toTensor()) > 0) visit(value);
  }
}

/// The sum of the tensor's memory as integers, in a CPU tensor that the device has yet to fill.
at::Tensor checksum(const at::Tensor& tensor) {
  const WithoutModes unseen;
  const at::Tensor words =
      tensor_on(tensor.storage(), c10::kLong, {bytes_of_storage(tensor) / 8}, {1});
  return words.sum().to(c10::kCPU, c10::kLong, /*non_blocking=*/true);
}

}  // namespace

KeptResults::Record::~Record() {
  site->live_bytes -= bytes;
}

std::shared_ptr<KeptResults::Site> KeptResults::site_for(const CostlyOp& op, std::string name) {
  std::shared_ptr<Site>& site = by_name_[name];
  if (!site) {
    site = sites_.emplace_back(std::make_shared<Site>());
    site->name = std::move(name);
    site->rate_key = {op.name(), op.first_argument().scalar_type()};
  }
  return site;
}

std::weak_ptr<KeptResults::Trial> KeptResults::start_trial(const std::shared_ptr<Site>& site,
                                                           double flops) {
  const std::int64_t iteration = engine_->statistics().current().iteration;
  // One trial is enough, unless its forward was never followed by a backward.
  if (site->verdict != Site::Verdict::Unknown) return {};
  if (std::exchange(site->tried_in, iteration) != iteration) {
    if (++site->trial_count > kMostTrialsOfSite) {
      site->verdict = Site::Verdict::Differs;
      return {};
    }
  } else if (site->live_bytes == 0) {
    return {};
  }
  const auto& trial =
      trials_.emplace_back(std::make_shared<Trial>(engine_->device().state()->streams()));
  trial->site = site;
  trial->flops = flops;
  return trial;
}

void KeptResults::run_trial(CostlyOp& op, const std::weak_ptr<Trial>& trial) {
  if (trial.expired()) return op.run();
  if (const Lock lock; const auto alive = trial.lock()) alive->laps.start();
  op.run();
  const Lock lock;
  const auto alive = trial.lock();
  if (!alive) return;
  alive->laps.stop();
  // This lap ends when the checksum has arrived.
  alive->laps.start();
  alive->checksums.push_back(checksum(op.results().front().toTensor()));
  alive->laps.stop();
}

std::unique_ptr<KeptResults::Record> KeptResults::run_first(CostlyOp& op, ForwardScope& scope) {
  const int number = scope.op_count++;
  const double flops = op.flops();
  const c10::Device device = op.first_argument().device();
  std::unique_ptr<Record> record;
  if (flops >= (keeps_all_ ? 1 : kLeastFlops)) {
    const Lock lock;
    if (engine_ != nullptr && device == engine_->backend().torch_device()) {
      const std::string_view what =
          op.name().find("attention") == std::string_view::npos ? op.name() : "attention";
      auto site = site_for(op, scope.name_for(text("kept ", what), number));
      if (site->verdict != Site::Verdict::Differs) {
        // NOLINTNEXTLINE(modernize-make-unique): a temporary Record would run its destructor.
        record.reset(new Record{.owner = weak_from_this(),
                                .site = site,
                                .weights_version = weights_version_,
                                .random_position = random_position(device),
                                .trial = start_trial(site, flops)});
      }
    }
  }
  if (!record) {
    op.run();
    return nullptr;
  }
  run_trial(op, record->trial);

  const Lock lock;
  const auto results = op.results();
  each_on_device(results, device, [&](const c10::IValue& result) {
    record->bytes += bytes_of_storage(result.toTensor());
  });
  Site& site = *record->site;
  site.now.flops += flops;
  site.now.bytes += record->bytes;
  site.now.held_bytes = std::max(site.now.held_bytes, site.live_bytes += record->bytes);
  if (site.chosen && engine_ != nullptr) keep(op, *record, flops);
  return record;
}

void KeptResults::keep(const CostlyOp& op, Record& record, double flops) {
  const Site& site = *record.site;
  const double seconds = flops / flops_per_second_.at(site.rate_key);
  const c10::Device device = engine_->backend().torch_device();
  Stack copies = op.results().vec();
  try {
    each_on_device(copies, device, [&](c10::IValue& value) {
      const WithoutModes unseen;
      const at::Tensor& result = value.toTensor();
      const std::int64_t bytes = bytes_of_storage(result);
      const c10::Storage copy = device_storage(engine_->backend(), bytes);
      bytes_of(copy).copy_(bytes_of(result.storage()));
      value = tensor_on(copy, result, result.storage_offset() * result.element_size());
      if (!keeps_all_ && !engine_->worth_placing(bytes, "")) return;
      const double share = static_cast<double>(bytes) / static_cast<double>(record.bytes);
      engine_->take_activation(copy, {.name = site.name, .saves_seconds = share * seconds});
    });
    record.results = std::move(copies);
  } catch (const OutOfMemoryError& error) {
    log(LogLevel::Debug, site.name, " found no room: ", error.what());
    dropped_bytes_ += record.bytes;
    outdated_ = true;
  }
}

bool KeptResults::hand_back(CostlyOp& op, Record& record) {
  const c10::Device device = engine_->backend().torch_device();
  bool whole = !engine_->adjusting();
  const auto check = [&](const c10::IValue& result) {
    whole = whole && result.toTensor().storage().data() != nullptr;
  };
  each_on_device(record.results, device, check);
  try {
    // Bringing one back can drop the next.
    each_on_device(record.results, device, [&](const c10::IValue& result) {
      check(result);
      if (whole) engine_->give_back(result.toTensor().storage());
    });
  } catch (const OutOfMemoryError&) {
    whole = false;
  } catch (const HostMemoryError&) {
    whole = false;
  }
  if (!whole) {
    dropped_bytes_ += record.bytes;
    outdated_ = true;
    return false;
  }
  op.answer(std::move(record.results));
  engine_->count_kept(record.bytes);
  return true;
}

void KeptResults::run_again(CostlyOp& op, Record& record) {
  {
    const Lock lock;
    const auto self = record.owner.lock();
    if (self && self->engine_ != nullptr) self->engine_->await_turn();
    const bool open = self && self->engine_ != nullptr;
    const bool same_draws =
        open && record.random_position == random_position(op.first_argument().device());
    if (open && !same_draws) {
      record.site->verdict = Site::Verdict::Differs;
      self->outdated_ = self->outdated_ || record.site->chosen;
    }
    if (!same_draws || record.weights_version != self->weights_version_) {
      record.trial.reset();
    } else if (!record.results.empty() && self->hand_back(op, record)) {
      return;
    }
    record.results.clear();
  }
  run_trial(op, record.trial);
}

/// Returns whether a site has passed.
bool KeptResults::read_trials(bool wait) {
  bool passed = false;
  std::erase_if(trials_, [&](const std::shared_ptr<Trial>& trial) {
    if (trial->checksums.size() < 2) return true;
    if (!trial->laps.collect(wait)) return false;
    const auto sum = [&](std::size_t run) {
      return *static_cast<const std::int64_t*>(trial->checksums[run].const_data_ptr());
    };
    Site& site = *trial->site;
    // Zeros, as of an adapter that has just been made, would be the same whatever the input.
    if (sum(0) != sum(1)) {
      site.verdict = Site::Verdict::Differs;
    } else if (sum(0) != 0 && site.verdict == Site::Verdict::Unknown) {
      site.verdict = Site::Verdict::Repeats;
      passed = true;
    }
    // The first run of an op can take far longer, as when cuDNN plans it.
    const std::vector<double>& laps = trial->laps.lap_seconds();
    double& rate = flops_per_second_[site.rate_key];
    rate = std::max(rate, trial->flops / std::max(std::min(laps.at(0), laps.at(2)), 1e-9));
    return true;
  });
  return passed;
}

void KeptResults::end_iteration(bool steady) {
  if (sites_.empty()) return;
  outdated_ = read_trials(!steady) || outdated_;
  KeepingGrounds now{.room = engine_->keeping_room()};
  for (const auto& site : sites_) {
    if (site->now.bytes > site->most.bytes) site->most = site->now;
    site->now = {};
    now.result_bytes += site->most.bytes;
  }
  const std::int64_t capacity_bytes = engine_->limits().capacity_bytes;
  if (!std::exchange(outdated_, false) && !outdated(chosen_for_, now, capacity_bytes)) return;
  chosen_for_ = now;
  choose();
}

void KeptResults::choose() {
  std::vector<Site*> candidates;
  std::vector<Keepable> figures;
  for (const auto& site : sites_) {
    site->chosen = false;
    if (site->verdict != Site::Verdict::Repeats) continue;
    candidates.push_back(site.get());
    figures.push_back(site->most);
    figures.back().seconds = site->most.flops / flops_per_second_.at(site->rate_key);
  }
  KeepingRoom room = chosen_for_.room;
  room.spare_device_bytes -= dropped_bytes_;
  room.host_bytes = engine_->host_capacity_bytes() - dropped_bytes_;
  const std::vector<bool> kept = choose_kept(figures, room);
  std::int64_t bytes = 0;
  double seconds = 0;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    candidates[i]->chosen = kept[i] || keeps_all_;
    bytes += kept[i] ? figures[i].held_bytes : 0;
    seconds += kept[i] ? figures[i].seconds : 0;
  }
  log(LogLevel::Info, "keeping ", std::ranges::count(kept, true), " of ", kept.size(),
      " recomputed results, which take ", format_bytes(bytes), " and save ", seconds,
      " s, with a link of ", room.link_bytes_per_second / 1e9, " GB/s each way");
}

void KeptResults::leave() {
  trials_.clear();
  engine_ = nullptr;
}

}  // namespace twinmem::detail
