#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <twinmem/runtime/detail/sharding/reductions.h>

// Note [Ranks on one path]
// ~~~~~~~~~~~~~~~~~~~~~~~~
// Where all ranks take the same path, most rounds only confirm what each rank knows. With
// `same_path` they are left out. A *stretch* is what the ranks post between two stops, other than
// the end of a forward pass. Once a stretch has been the same on all ranks twice in a row, it is
// *known*. A rank whose post is the next of the known stretch issues its collectives at once.
//
// A rank that posts anything else has *strayed*, and the others cannot know that. So it first
// issues the rest of the stretch's collectives, with its shares for the gathers and zeros for the
// reductions, and only then makes a round. That is where the others arrive at their next stop. Each
// says there how far it followed. If one rank's gradients were summed with another's zeros, all
// throw. Otherwise nothing is harmed, as when all ranks turn to evaluation, and they go on in
// rounds.
namespace twinmem::detail {

/// What a rank asks of the others between two stops.
struct Errand {
  std::vector<int> gathers;
  std::vector<Offer> offers;
  bool ends_forward = false;

  bool operator==(const Errand&) const = default;
};

/// Learns the stretches of a loop. All ranks feed it the same, so all know the same stretches. See
/// Note [Ranks on one path].
class Routine {
 public:
  /// Whether `errand` is the next of a known stretch, which then moves on.
  bool follow(const Errand& errand);
  /// How many errands this rank has followed since the last round.
  [[nodiscard]] std::size_t followed() const { return following_ ? seen_.size() : 0; }
  /// Stops following, and returns the errands that are left.
  std::vector<Errand> leave();
  /// Whether the known stretch has a reduction among these errands.
  [[nodiscard]] bool reduces_between(std::size_t first, std::size_t last) const;

  /// Notes an errand that all ranks posted in a round.
  void note(Errand errand);
  /// Notes that the ranks have differed in this stretch.
  void spoil() { spoilt_ = true; }
  /// All ranks are at `stop`, and the next stretch begins.
  void arrive(const std::string& stop, bool is_step);

 private:
  struct Stretch {
    std::vector<Errand> errands;
    bool known = false;
  };
  /// How many stops after a step a stretch begins, and at which.
  using Place = std::pair<int, std::string>;

  std::map<Place, Stretch> stretches_;
  Place place_;
  std::vector<Errand> seen_;
  bool following_ = false;
  bool spoilt_ = false;
};

}  // namespace twinmem::detail
