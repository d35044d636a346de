// The bound is a Lagrangian one. Give each period a price, and pay a tensor that price for each
// byte that is off the device in it. Any valid placement earns at least the sum of price times
// overflow. No tensor can earn more, beyond the cost of its copies, than by leaving whenever that
// pays. So
//
//     bytes moved >= sum of price * overflow - sum of the tensors' best profits
//
// whatever the prices are. `Bound::value` computes just that, and is all that the bound's truth
// rests on. The rest searches for good prices: two sets of marked periods, since a byte costs at
// most two copies, each chosen as the best beside the other.
#include <algorithm>
#include <numeric>
#include <utility>

#include <absl/numeric/int128.h>

#include <twinmem/placement/detail/schedule/lower_bound.h>

namespace twinmem::detail {
namespace {

/// The bytes of a span earn nothing for the first mark in it, and their size for each further one.
struct Span {
  std::int32_t from;
  std::int32_t to;
  std::int64_t bytes;
};

/// Finds the marks with the most overflow less the spans' earnings, in near-linear time.
///
/// The best value with a last mark at p, less the spans that cover both p and the present period,
/// is p's standing. When a span ends, all periods from its start on gain alike. So a period that a
/// later one has caught up with never leads again, and only the others are kept, each with its
/// deficit.
class MarkSearch {
 public:
  MarkSearch(const std::vector<Span>& spans, std::vector<std::int64_t> overflow)
      : count_(static_cast<std::int32_t>(overflow.size())),
        first_ending_(count_ + 1),
        ending_(spans.size()),
        overflow_(std::move(overflow)) {
    SpanSum covered(count_);
    for (const Span& span : spans) {
      covered.add(span.from, span.to, span.bytes);
      ++first_ending_[span.to % count_];
    }
    covered_ = std::move(covered).totals();
    std::partial_sum(first_ending_.begin(), first_ending_.end(), first_ending_.begin());
    for (const Span& span : spans) {
      ending_[--first_ending_[span.to % count_]] = {span.to - span.from, span.bytes};
    }
  }

  /// A ring has no start. A run from the fullest period shows which one to start from instead.
  std::vector<std::int32_t> best() {
    const auto fullest = std::max_element(overflow_.begin(), overflow_.end());
    if (*fullest <= 0) return {};
    const std::vector<std::int32_t> trial =
        run(static_cast<std::int32_t>(fullest - overflow_.begin()), 2 * count_);
    return run(trial[trial.size() / 2], count_);
  }

 private:
  struct Ending {
    std::int32_t length;
    std::int64_t bytes;
  };
  struct Step {
    /// Leads to the first step from this one on that is still in the running.
    std::int32_t running = 0;
    std::int32_t ahead = -1;
    std::int32_t mark_before = 0;
    /// How far it stands behind the one ahead.
    std::int64_t deficit = 0;
  };

  std::int32_t first_running(std::int32_t step) {
    while (steps_[step].running != step)
      step = steps_[step].running = steps_[steps_[step].running].running;
    return step;
  }

  void overtake(std::int32_t step) {
    Step& own = steps_[step];
    while (own.ahead >= 0 && own.deficit <= 0) {
      Step& passed = steps_[own.ahead];
      passed.running = step;
      own.ahead = passed.ahead;
      if (own.ahead >= 0) own.deficit += passed.deficit;
    }
    if (own.ahead < 0) spread_ -= std::exchange(own.deficit, 0);
  }

  /// The best marks among `length` periods, given marks at `start` and just past the end.
  std::vector<std::int32_t> run(std::int32_t start, std::int32_t length) {
    steps_.assign(length + 1, {});
    spread_ = 0;
    for (std::int32_t step = 1, period = start; step <= length; ++step) {
      if (++period == count_) period = 0;
      for (std::int32_t i = first_ending_[period]; i < first_ending_[period + 1]; ++i) {
        const std::int32_t gainer = first_running(std::max(step - ending_[i].length, 0));
        if (steps_[gainer].ahead < 0) continue;
        steps_[gainer].deficit -= ending_[i].bytes;
        spread_ -= ending_[i].bytes;
        overtake(gainer);
      }
      const std::int64_t behind_leader = covered_[period] - overflow_[period];
      steps_[step] = {step, step - 1, first_running(0), behind_leader - spread_};
      spread_ = behind_leader;
      overtake(step);
    }
    std::vector<std::int32_t> marks;
    for (std::int32_t step = length; step > 0; step = steps_[step].mark_before)
      marks.push_back((start + step) % count_);
    return marks;
  }

  std::int32_t count_;
  /// The spans by the period at which they end, and where each period's share starts.
  std::vector<std::int32_t> first_ending_;
  std::vector<Ending> ending_;
  std::vector<std::int64_t> overflow_;
  std::vector<std::int64_t> covered_;
  std::vector<Step> steps_;
  /// How far the latest step stands behind the leader.
  std::int64_t spread_ = 0;
};

class Bound {
 public:
  Bound(const Gaps& gaps, const std::vector<std::int64_t>& free_bytes)
      : gaps_(gaps.gaps), count_(gaps.period_count) {
    SpanSum held(count_);
    for (const Gap& gap : gaps_) held.add(gap.from, gap.to, gap.bytes);
    overflow_ = std::move(held).totals();
    for (std::int32_t period = 0; period < count_; ++period)
      overflow_[period] -= free_bytes[period];
    // One copy to the host serves all the gaps from a write to the next, which form a chain.
    chain_of_.assign(gaps_.size(), -1);
    for (std::int32_t first = 0; first < std::ssize(gaps_); ++first) {
      if (!gaps_[first].written) continue;
      for (std::int32_t i = first; i == first ? chain_of_[i] < 0 : !gaps_[i].written;
           i = gaps_[i].next) {
        chain_of_[i] = static_cast<std::int32_t>(chain_starts_.size());
      }
      chain_starts_.push_back(first);
    }
  }

  [[nodiscard]] std::int64_t value(const std::vector<std::int32_t>& some,
                                   const std::vector<std::int32_t>& others) {
    set_prices(some, others);
    // The sum is in range, but its parts need not be.
    absl::int128 bytes = 0;
    for (const auto* marks : {&some, &others}) {
      for (const std::int32_t period : *marks) bytes += overflow_[period];
    }
    for (std::size_t i = 0; i < gaps_.size(); ++i) {
      if (chain_of_[i] < 0) bytes -= absl::int128(gaps_[i].bytes) * std::max(margin(gaps_[i]), 0);
    }
    for (std::size_t chain = 0; chain < chain_starts_.size(); ++chain) {
      bytes -= absl::int128(gaps_[chain_starts_[chain]].bytes) *
               std::max<std::int64_t>(chain_earnings_[chain] - 1, 0);
    }
    return static_cast<std::int64_t>(std::max<absl::int128>(bytes, 0));
  }

  [[nodiscard]] std::vector<std::int32_t> best_beside(const std::vector<std::int32_t>& marks) {
    set_prices(marks, {});
    std::vector<Span> spans;
    SpanSum earning(count_);
    for (std::size_t i = 0; i < gaps_.size(); ++i) {
      const Gap& gap = gaps_[i];
      if (gap.from == gap.to) continue;
      if (margin(gap) < 0) {
        spans.push_back({gap.from, gap.to, gap.bytes});
      } else if (chain_of_[i] < 0 || chain_earnings_[chain_of_[i]] > 0) {
        earning.add(gap.from, gap.to, gap.bytes);
      }
    }
    for (std::size_t chain = 0; chain < chain_starts_.size(); ++chain) {
      if (chain_earnings_[chain] > 0) continue;
      if (const Span span = unpaid_span(chain_starts_[chain]); span.from < span.to)
        spans.push_back(span);
    }
    std::vector<std::int64_t> overflow = std::move(earning).totals();
    for (std::int32_t period = 0; period < count_; ++period)
      overflow[period] = overflow_[period] - overflow[period];
    return MarkSearch(spans, std::move(overflow)).best();
  }

 private:
  void set_prices(const std::vector<std::int32_t>& some, const std::vector<std::int32_t>& others) {
    price_before_.assign(2 * count_ + 1, 0);
    for (const auto* marks : {&some, &others}) {
      for (const std::int32_t period : *marks) {
        ++price_before_[period + 1];
        ++price_before_[period + 1 + count_];
      }
    }
    std::partial_sum(price_before_.begin(), price_before_.end(), price_before_.begin());
    chain_earnings_.assign(chain_starts_.size(), 0);
    for (std::size_t i = 0; i < gaps_.size(); ++i) {
      if (chain_of_[i] >= 0) chain_earnings_[chain_of_[i]] += std::max(margin(gaps_[i]), 0);
    }
  }

  /// What a byte earns by being away for the gap, less its fetch.
  [[nodiscard]] std::int32_t margin(const Gap& gap) const {
    return price_before_[gap.to] - price_before_[gap.from] - (gap.dies ? 0 : 1);
  }

  /// Covers those gaps of a chain whose fetch is paid for. Their next mark pays for its write-back.
  [[nodiscard]] Span unpaid_span(std::int32_t first) const {
    Span span{0, 0, gaps_[first].bytes};
    std::int32_t i = first;
    do {
      const Gap& gap = gaps_[i];
      if (gap.from < gap.to && margin(gap) == 0) {
        if (span.from == span.to) span.from = gap.from;
        span.to = gap.from < span.from ? gap.to + count_ : gap.to;
      }
      i = gap.next;
    } while (!gaps_[i].written);
    return span;
  }

  const std::vector<Gap>& gaps_;
  std::int32_t count_;
  /// For each period, the bytes that must be off the device. It is negative where all fits.
  std::vector<std::int64_t> overflow_;
  std::vector<std::int32_t> chain_of_;
  std::vector<std::int32_t> chain_starts_;
  /// The sum of the prices before each period of two iterations.
  std::vector<std::int32_t> price_before_;
  std::vector<std::int64_t> chain_earnings_;
};

}  // namespace

std::int64_t least_move_volume(const Gaps& gaps, const std::vector<std::int64_t>& free_bytes) {
  // The later rounds add little, so a very long trace does without them.
  const int rounds = gaps.gaps.size() > 200'000 ? 2 : 4;
  Bound bound(gaps, free_bytes);
  std::int64_t bytes = 0;
  std::vector<std::int32_t> marks;
  for (int round = 0; round < rounds; ++round) {
    std::vector<std::int32_t> others = bound.best_beside(marks);
    if (others.empty()) break;
    bytes = std::max(bytes, bound.value(marks, others));
    marks = std::move(others);
  }
  return bytes;
}

}  // namespace twinmem::detail
