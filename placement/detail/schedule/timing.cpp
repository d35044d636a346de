#include <algorithm>
#include <deque>
#include <limits>
#include <numeric>
#include <utility>

#include <twinmem/placement/detail/schedule/timing.h>

namespace twinmem::detail {
namespace {

/// Absences in the order of one of their periods. It repeats with each iteration. See Note [The
/// timing simulation].
class Queue {
 public:
  static constexpr std::int64_t kNoStep = std::numeric_limits<std::int32_t>::max();

  /// Those that come back, by their use.
  static Queue fetches(std::vector<Absence>& absences, std::int32_t periods) {
    Queue queue(periods);
    for (Absence& absence : absences) {
      if (!absence.dies)
        queue.items_.push_back({&absence, absence.to - (absence.to >= periods ? periods : 0)});
    }
    return queue;
  }

  /// The dirty ones, by their release.
  static Queue write_backs(std::vector<Absence>& absences, std::int32_t periods) {
    Queue queue(periods);
    for (Absence* absence : write_back_order(absences, periods))
      queue.items_.push_back({absence, absence->from});
    return queue;
  }

  /// A place in the queue, which must outlive it.
  class Cursor {
   public:
    explicit Cursor(const Queue& queue) : queue_(&queue) {}

    Absence& operator*() const { return *queue_->items_[index_].absence; }
    Absence* operator->() const { return queue_->items_[index_].absence; }
    /// When the absence here is used or released.
    [[nodiscard]] std::int64_t step() const {
      return queue_->items_.empty() ? kNoStep : lap_start_ + queue_->items_[index_].period;
    }
    [[nodiscard]] std::size_t index() const { return index_; }
    /// How many absences lie behind.
    [[nodiscard]] std::int64_t count() const { return count_; }
    void advance() {
      ++count_;
      if (++index_ < queue_->items_.size()) return;
      index_ = 0;
      lap_start_ += queue_->periods_;
    }

   private:
    const Queue* queue_;
    std::size_t index_ = 0;
    std::int64_t lap_start_ = 0;
    std::int64_t count_ = 0;
  };

  struct Item {
    Absence* absence = nullptr;
    std::int32_t period = 0;
  };
  [[nodiscard]] const std::vector<Item>& items() const { return items_; }
  [[nodiscard]] std::int64_t size() const { return std::ssize(items_); }

 private:
  explicit Queue(std::int32_t periods) : periods_(periods) {}

  std::int32_t periods_;
  std::vector<Item> items_;
};

/// The step at which the absence at a cursor of the fetches began.
std::int64_t release_step(const Queue::Cursor& fetch) {
  return fetch.step() - (fetch->to - fetch->from);
}

/// For each period, the most bytes that may be fetched ahead of their use. What is fetched stays
/// until it is used, so this looks at the later periods too.
std::vector<std::int64_t> fetch_room(const Queue& fetches, std::vector<std::int64_t> room) {
  std::vector<std::int64_t> used(room.size());
  for (const auto& [absence, period] : fetches.items()) used[period] += absence->bytes;
  std::int64_t later = room.front() + used.front();
  for (int lap = 0; lap < 2; ++lap) {
    for (std::int64_t period = std::ssize(room) - 1; period >= 0; --period) {
      room[period] = std::min(room[period], later);
      later = room[period] + used[period];
    }
  }
  return room;
}

/// Runs two iterations on a virtual clock. The second must end in the state that it started from,
/// so it makes exactly one iteration's fetches.
class Simulation {
 public:
  Simulation(std::vector<Absence>& absences, const std::vector<std::int64_t>& room,
             const Pace& pace, double write_back_share)
      : absences_(absences),
        room_(room),
        seconds_(pace.seconds),
        periods_(static_cast<std::int32_t>(room.size())),
        h2d_(pace.h2d),
        d2h_(pace.d2h),
        fetches_(Queue::fetches(absences, periods_)),
        write_backs_(Queue::write_backs(absences, periods_)),
        starts_(periods_ + 1),
        copies_(absences.size()),
        ends_by_(periods_) {
    std::partial_sum(seconds_.begin(), seconds_.end(), starts_.begin() + 1);
    for (Absence& absence : absences) {
      absence.drop_at = absence.from;
      absence.fetch_at = absence.to;
    }
    fetch_room_ = fetch_room(fetches_, room_beside_write_backs(write_back_share));
    find_latest_starts();
  }

  double run() {
    for (std::int32_t period = 0; period < periods_; ++period) run_period(period, false);
    const double start = now_;
    const double h2d_start = std::max(h2d_.busy_until, now_);
    const double d2h_start = std::max(d2h_.busy_until, now_);
    last_fetch_ = fetched_.count() + fetches_.size();
    for (std::int32_t period = 0; period < periods_; ++period)
      run_period(period, period + 1 == periods_);
    return std::max({now_ - start, h2d_.busy_until - h2d_start, d2h_.busy_until - d2h_start});
  }

 private:
  struct Copy {
    double ends_at = 0;
    /// Released and dirty, and not yet dropped.
    bool leaving = false;
  };

  Copy& copy_of(const Absence& absence) { return copies_[&absence - absences_.data()]; }

  /// The room less what write-backs would hold if compute never waited.
  std::vector<std::int64_t> room_beside_write_backs(double share) {
    std::vector<std::int64_t> room = room_;
    Link link = d2h_;
    Queue::Cursor ordered(write_backs_);
    std::deque<std::pair<double, std::int64_t>> under_way;
    std::int64_t bytes = 0;
    for (std::int32_t lap = 0; lap < 2; ++lap) {
      for (std::int32_t period = 0; period < periods_; ++period) {
        const double now = lap * starts_.back() + starts_[period];
        for (; !under_way.empty() && under_way.front().first <= now; under_way.pop_front()) {
          bytes -= under_way.front().second;
        }
        for (; ordered.step() == lap * periods_ + period; ordered.advance()) {
          under_way.emplace_back(link.copy(now, ordered->bytes), ordered->bytes);
          bytes += ordered->bytes;
        }
        // If the write-backs overflow the room, compute waits until the oldest have ended.
        for (; bytes > room_[period]; under_way.pop_front()) {
          bytes -= under_way.front().second;
          link.busy_until =
              std::max(now, link.busy_until - link.seconds_for(under_way.front().second));
        }
        room[period] =
            room_[period] -
            std::min(bytes, static_cast<std::int64_t>(share * static_cast<double>(room_[period])));
      }
    }
    return room;
  }

  /// For each fetch, how long before its use it must start if neither it nor a later one is to be
  /// late.
  void find_latest_starts() {
    const auto& items = fetches_.items();
    leads_.resize(items.size());
    double next_start = std::numeric_limits<double>::infinity();
    for (int lap = 0; lap < 2; ++lap) {
      for (std::int64_t i = fetches_.size() - 1; i >= 0; --i) {
        const double use = starts_[items[i].period];
        next_start = std::min(next_start, use) - h2d_.seconds_for(items[i].absence->bytes);
        leads_[i] = use - next_start;
      }
      next_start += starts_.back();
    }
  }

  /// By how much the next fetch would be late if it started with the next period.
  [[nodiscard]] double lateness(std::int32_t period) const {
    const std::int32_t use = fetches_.items()[fetched_.index()].period;
    const double wrap = use <= period ? starts_.back() : 0;
    return leads_[fetched_.index()] - (starts_[use] + wrap - starts_[period + 1]);
  }

  void order_write_back() {
    copy_of(*written_).ends_at = d2h_.copy(adjusted_at_, written_->bytes);
    written_.advance();
  }

  void drop() {
    if (dropped_.count() == written_.count()) order_write_back();
    Copy& copy = copy_of(*dropped_);
    now_ = std::max(now_, copy.ends_at);
    copy.leaving = false;
    leaving_bytes_ -= dropped_->bytes;
    dropped_->drop_at = static_cast<std::int32_t>(dropped_->from + step_ - dropped_.step());
    dropped_.advance();
  }

  /// The copy itself is queued later, since an adjustment waits for all its drops first.
  void fetch() {
    while (copy_of(*fetched_).leaving) drop();
    fetched_->fetch_at = static_cast<std::int32_t>(fetched_->to - (fetched_.step() - step_));
    ahead_bytes_ += fetched_->bytes;
    unqueued_seconds_ += h2d_.seconds_for(fetched_->bytes);
    fetched_.advance();
  }

  /// When the write-backs will have freed `bytes`. Infinite if some of them are not even ordered.
  double freed_at(std::int64_t bytes) {
    double at = now_;
    for (Queue::Cursor next = dropped_; bytes > 0; next.advance()) {
      if (next.count() == written_.count()) return std::numeric_limits<double>::infinity();
      at = std::max(at, copy_of(*next).ends_at);
      bytes -= next->bytes;
    }
    return at;
  }

  /// Fetches ahead what is due and fits.
  void prefetch(std::int32_t period, double arrived_at, double demand_seconds) {
    while (fetched_.count() < last_fetch_ && fetches_.size() > 0) {
      if (release_step(fetched_) > step_ || ahead_bytes_ + fetched_->bytes > fetch_room_[period])
        return;
      if (lateness(period) <= 0 || copy_of(*fetched_).leaving) return;
      const auto link_start = [&](double now) { return std::max(now, h2d_.busy_until); };
      const auto compute_start = [&](double now) {
        return std::max(
            {now, arrived_at, demand_seconds > 0 ? link_start(now) + demand_seconds : 0});
      };
      const double next_period = compute_start(now_) + seconds_[period];
      const double late =
          lateness(period) + std::max(link_start(now_) + unqueued_seconds_ - next_period, 0.0);
      const std::int64_t missing = ahead_bytes_ + fetched_->bytes + leaving_bytes_ - room_[period];
      if (missing > 0) {
        // Making room stalls compute until a write-back ends. That pays only if the fetch then
        // starts within this period, and the stall is shorter than the one that a late fetch
        // causes.
        const double room_at = freed_at(missing);
        if (room_at > now_ && (link_start(room_at) + unqueued_seconds_ >= next_period ||
                               compute_start(room_at) - compute_start(now_) >= late)) {
          return;
        }
      }
      fetch();
      while (ahead_bytes_ + leaving_bytes_ > room_[period]) drop();
    }
  }

  void run_period(std::int32_t period, bool closing) {
    adjusted_at_ = now_;
    for (; released_.step() == step_; released_.advance()) {
      copy_of(*released_).leaving = true;
      leaving_bytes_ += released_->bytes;
      if (released_->dies) ends_by_[released_->to % periods_] = released_.count() + 1;
    }
    while (dropped_.count() < ends_by_[period]) drop();

    const std::int64_t queued_before = fetched_.count();
    while (fetched_.step() == step_) fetch();
    const double demand_seconds = unqueued_seconds_;
    double arrived_at = 0;
    const Absence* last_used = nullptr;
    for (; used_.step() == step_; used_.advance()) {
      ahead_bytes_ -= used_->bytes;
      last_used = &*used_;
      if (used_.count() < queued_before) arrived_at = copy_of(*used_).ends_at;
    }
    while (closing && fetched_.count() < last_fetch_) fetch();
    while (ahead_bytes_ + leaving_bytes_ > room_[period]) drop();
    while (dropped_.count() < written_.count() && copy_of(*dropped_).ends_at <= now_) drop();
    prefetch(period, arrived_at, demand_seconds);

    adjusted_at_ = now_;
    while (written_.count() < released_.count()) order_write_back();
    for (; queued_.count() < fetched_.count(); queued_.advance()) {
      copy_of(*queued_).ends_at = h2d_.copy(now_, queued_->bytes);
    }
    unqueued_seconds_ = 0;
    if (last_used != nullptr) now_ = std::max(now_, copy_of(*last_used).ends_at);
    now_ += seconds_[period];
    ++step_;
  }

  std::vector<Absence>& absences_;
  const std::vector<std::int64_t>& room_;
  const std::vector<double>& seconds_;
  std::int32_t periods_;
  Link h2d_;
  Link d2h_;
  Queue fetches_;
  Queue write_backs_;
  /// When each period starts if compute never waits.
  std::vector<double> starts_;
  std::vector<double> leads_;
  std::vector<std::int64_t> fetch_room_;
  std::vector<Copy> copies_;
  /// For each period, how many drops must have happened. A tensor that is freed in a period must be
  /// dropped by then, and so must all that are before it in the queue.
  std::vector<std::int64_t> ends_by_;

  // How far each kind of event has got: a fetch is decided, queued on the link and then used; a
  // dirty tensor is released, its write-back is started, and then it is dropped.
  Queue::Cursor fetched_{fetches_};
  Queue::Cursor queued_{fetches_};
  Queue::Cursor used_{fetches_};
  Queue::Cursor released_{write_backs_};
  Queue::Cursor written_{write_backs_};
  Queue::Cursor dropped_{write_backs_};
  std::int64_t last_fetch_ = kNever;
  /// Fetched and not yet used.
  std::int64_t ahead_bytes_ = 0;
  /// Released and not yet dropped.
  std::int64_t leaving_bytes_ = 0;
  double unqueued_seconds_ = 0;
  std::int64_t step_ = 0;
  double adjusted_at_ = 0;
  double now_ = 0;
};

/// Starts fetches as early as `share` of the spare room allows.
void advance_fetches(std::vector<Absence>& absences, const std::vector<std::int64_t>& room_bytes,
                     double share) {
  const auto periods = static_cast<std::int32_t>(room_bytes.size());
  const Queue fetches = Queue::fetches(absences, periods);
  if (fetches.size() == 0) return;
  SpanSum ahead(periods);
  for (const auto& [absence, period] : fetches.items())
    ahead.add(absence->fetch_at, absence->to, absence->bytes);
  std::vector<std::int64_t> room = std::move(ahead).totals();
  const std::vector<std::int64_t> spare = spare_bytes(absences, room_bytes);
  for (std::int32_t period = 0; period < periods; ++period) {
    room[period] += std::min(spare[period],
                             static_cast<std::int64_t>(share * static_cast<double>(spare[period])));
  }
  room = fetch_room(fetches, std::move(room));

  Queue::Cursor fetched(fetches);
  Queue::Cursor used(fetches);
  std::int64_t bytes = 0;
  for (std::int32_t step = 0; step < 2 * periods; ++step) {
    for (; fetched.step() == step; fetched.advance()) bytes += fetched->bytes;
    for (; used.step() == step; used.advance()) bytes -= used->bytes;
    for (; bytes + fetched->bytes <= room[step % periods]; fetched.advance()) {
      const auto at = static_cast<std::int32_t>(fetched->to - (fetched.step() - step));
      if (at < fetched->drop_at) break;
      fetched->fetch_at = std::min(fetched->fetch_at, at);
      bytes += fetched->bytes;
    }
  }
}

/// Drops dirty tensors no sooner than their room is needed.
void delay_drops(std::vector<Absence>& absences, const std::vector<std::int64_t>& room_bytes) {
  const auto periods = static_cast<std::int32_t>(room_bytes.size());
  const Queue write_backs = Queue::write_backs(absences, periods);
  SpanSum ahead(periods);
  for (const Absence& absence : absences) ahead.add(absence.fetch_at, absence.to, absence.bytes);
  const std::vector<std::int64_t> ahead_bytes = std::move(ahead).totals();

  Queue::Cursor released(write_backs);
  Queue::Cursor dropped(write_backs);
  std::vector<std::int64_t> ends_by(periods);
  std::int64_t bytes = 0;
  for (std::int32_t step = 0; step < 2 * periods; ++step) {
    const std::int32_t period = step % periods;
    for (; released.step() == step; released.advance()) {
      bytes += released->bytes;
      ends_by[released->fetch_at % periods] = released.count() + 1;
    }
    const std::int64_t due = ends_by[period];
    for (; bytes + ahead_bytes[period] > room_bytes[period] || dropped.count() < due;
         dropped.advance()) {
      bytes -= dropped->bytes;
      dropped->drop_at = static_cast<std::int32_t>(dropped->from + step - dropped.step());
    }
  }
}

}  // namespace

std::vector<Absence*> write_back_order(std::vector<Absence>& absences, std::int32_t periods) {
  std::vector<std::int32_t> first(periods + 1);
  for (const Absence& absence : absences) first[absence.from + 1] += absence.dirty ? 1 : 0;
  std::partial_sum(first.begin(), first.end(), first.begin());
  std::vector<Absence*> order(first.back());
  for (Absence& absence : absences) {
    if (absence.dirty) order[first[absence.from]++] = &absence;
  }
  return order;
}

double time_absences(std::vector<Absence>& absences, const std::vector<std::int64_t>& room_bytes,
                     const Pace& pace, double write_back_share) {
  return Simulation(absences, room_bytes, pace, write_back_share).run();
}

std::vector<std::int64_t> spare_bytes(const std::vector<Absence>& absences,
                                      const std::vector<std::int64_t>& room_bytes) {
  SpanSum held(static_cast<std::int32_t>(room_bytes.size()));
  for (const Absence& absence : absences) {
    held.add(absence.from, absence.drop_at, absence.bytes);
    held.add(absence.fetch_at, absence.to, absence.bytes);
  }
  std::vector<std::int64_t> spare = std::move(held).totals();
  for (std::size_t period = 0; period < spare.size(); ++period)
    spare[period] = room_bytes[period] - spare[period];
  return spare;
}

void add_margins(std::vector<Absence>& absences, const std::vector<std::int64_t>& room_bytes) {
  advance_fetches(absences, room_bytes, 0.5);
  delay_drops(absences, room_bytes);
  advance_fetches(absences, room_bytes, 1);
}

}  // namespace twinmem::detail
