#include <algorithm>
#include <span>

#include <twinmem/placement/detail/schedule/joining.h>

namespace twinmem::detail {
namespace {

/// A tensor that is not where the plan has it.
struct Misplaced {
  const Candidate* tensor = nullptr;
  /// The gap that it is in.
  std::size_t gap = 0;
  /// The periods until the plan fetches it. It is not above zero if that is overdue.
  std::int32_t fetch_in = 0;
};

/// How many of the first strays stay, and how many of the last missing tensors wait for them.
std::pair<std::size_t, std::size_t> trade(std::span<const Misplaced> strays,
                                          std::span<const Misplaced> missing) {
  std::size_t staying = 0;
  std::size_t waiting = 0;
  std::int64_t spare_bytes = 0;
  for (const Misplaced& stray : strays) {
    std::size_t more = waiting;
    spare_bytes -= stray.tensor->bytes;
    while (spare_bytes < 0 && more < missing.size()) {
      spare_bytes += missing[missing.size() - ++more].tensor->bytes;
    }
    if (spare_bytes < 0 || missing[missing.size() - more].tensor->next_use < stray.tensor->next_use)
      break;
    ++staying;
    waiting = more;
  }
  return {staying, waiting};
}

/// The plan takes a fetched tensor to be clean, and may drop it after a read with no write-back.
bool must_be_clean(const Timetable& timetable, const Trace& trace, std::size_t gap) {
  const std::int32_t next = timetable.gaps->gaps[gap].next;
  return trace.uses[gap].access == Access::Read && !timetable.schedule.plans[next].kept();
}

}  // namespace

Joining join_plan(const Timetable& timetable, const Trace& trace, std::int32_t period,
                  std::vector<Candidate> tensors) {
  std::erase_if(tensors, [](const Candidate& tensor) {
    return tensor.next_use == kNever || tensor.pinned || tensor.bytes == 0;
  });
  std::ranges::sort(tensors, {}, &Candidate::next_use);
  Joining joining;
  std::vector<Misplaced> strays;
  std::vector<Misplaced> missing;
  for (const Candidate& tensor : tensors) {
    const std::size_t index = tensor.next_use % trace.uses.size();
    const Gap& gap = timetable.gaps->gaps[index];
    const GapPlan& plan = timetable.schedule.plans[index];
    const std::int32_t now = period < gap.from ? period + timetable.gaps->period_count : period;
    if (now >= gap.to) continue;
    const Misplaced misplaced{&tensor, index, plan.fetch_at - now};
    if (plan.kept() || now >= plan.fetch_at) {
      if (!tensor.on_device && !gap.dies) missing.push_back(misplaced);
    } else if (tensor.on_device && now >= plan.drop_at && !gap.dies) {
      strays.push_back(misplaced);
    } else if (now >= plan.write_at || now >= plan.drop_at) {
      joining.moves.push_back(
          {tensor.id, now >= plan.drop_at ? MoveKind::Drop : MoveKind::WriteBack});
    }
  }

  const auto [staying, waiting] = trade(strays, missing);
  for (const Misplaced& each : std::span(missing).first(missing.size() - waiting)) {
    if (each.fetch_in <= 0) joining.moves.push_back({each.tensor->id, MoveKind::Fetch});
  }
  for (const Misplaced& each : std::span(strays).subspan(staying)) {
    joining.moves.push_back({each.tensor->id, MoveKind::Drop});
  }
  strays.resize(staying);
  std::ranges::stable_sort(strays, {}, &Misplaced::fetch_in);
  for (const Misplaced& stray : strays) {
    joining.strays.push_back(stray.tensor->id);
    if (must_be_clean(timetable, trace, stray.gap)) {
      joining.moves.push_back({stray.tensor->id, MoveKind::WriteBack});
    }
  }
  // A tensor that waits has its room back once the plan counts as many bytes of strays as its own.
  std::size_t counted = 0;
  std::int64_t room_bytes = 0;
  for (const Misplaced& each : std::span(missing).last(waiting)) {
    room_bytes -= each.tensor->bytes;
    while (room_bytes < 0 && counted < staying) room_bytes += strays[counted++].tensor->bytes;
    joining.late_fetches.push_back({strays[counted - 1].fetch_in, each.tensor->id});
  }
  return joining;
}

}  // namespace twinmem::detail
