#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/placement/detail/schedule/gaps.h>

// Note [The timing simulation]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// The schedule has chosen *which* tensors leave the device, and between which two uses. Each such
// stay on the host is an `Absence`. This file decides *when* its copies run:
//
//     from        write_at        drop_at           fetch_at          to
//      | released  | write-back... | on the host     | fetch...        | used again
//      |<------ holds memory ----->|                 |<- holds memory ->|
//
// An early fetch and a late drop hide a copy behind compute, but both hold memory, and each period
// has only so much *room* for tensors on their way.
//
// Each direction of the link serves its copies in order. So fetches are best started in the order
// of their uses, and write-backs in the order of their releases. That makes two queues, and leaves
// one question for each period: how far does each queue advance? The simulation answers it on a
// virtual clock, with the traced compute times and the link's rates. In each period it
//
// 1. fetches what the period itself uses, and drops tensors until that fits, even if compute must
//    wait for their write-backs;
// 2. drops the tensors whose write-backs have ended;
// 3. fetches ahead what would be late if it started one period later, as far as the room goes;
// 4. starts the write-backs of the tensors that were just released.
//
// An absence can reach into the next iteration, as that of optimizer state does. So the simulation
// runs two iterations: the first finds the state in which a steady one starts, and the second gives
// the times. A *step* counts periods on through both.
namespace twinmem::detail {

/// A gap in which the tensor leaves the device. Its periods count as the gap's do.
struct Absence {
  std::int64_t bytes = 0;
  std::int32_t gap = 0;
  std::int32_t from = 0;
  std::int32_t to = 0;
  /// When its write-back is ordered. That is `from`, unless it was postponed.
  std::int32_t write_at = 0;
  /// The tensor holds no device memory in [drop_at, fetch_at).
  std::int32_t drop_at = 0;
  std::int32_t fetch_at = 0;
  bool dirty = false;
  bool dies = false;
};

/// What copies are timed against.
struct Pace {
  /// The compute time of each period.
  std::vector<double> seconds;
  Link h2d;
  Link d2h;
};

/// The dirty absences by their release, which is the order in which the link writes them back.
std::vector<Absence*> write_back_order(std::vector<Absence>& absences, std::int32_t periods);

/// Sets when each absence starts and ends, and returns how long a steady iteration then takes.
///
/// `absences` are in the order of the uses that end them. `room_bytes` is what each period has left
/// for tensors on their way in or out, and is never exceeded. Fetches start just in time, and drops
/// come as soon as they cost no wait, so as little of that room is used as the step time allows.
/// Fetches leave up to `write_back_share` of it to the write-backs to come.
double time_absences(std::vector<Absence>& absences, const std::vector<std::int64_t>& room_bytes,
                     const Pace& pace, double write_back_share);

/// What is left of `room_bytes` beside the tensors on their way.
std::vector<std::int64_t> spare_bytes(const std::vector<Absence>& absences,
                                      const std::vector<std::int64_t>& room_bytes);

/// Spends the spare room on earlier fetches and later drops. That never makes a step longer, and
/// absorbs what the traced times got wrong.
void add_margins(std::vector<Absence>& absences, const std::vector<std::int64_t>& room_bytes);

}  // namespace twinmem::detail
