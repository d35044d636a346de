#include <algorithm>
#include <map>

#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include <twinmem/runtime/detail/sharding/rounds.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {
namespace {

constexpr const char* kEndOfForward = "ending a forward pass";
constexpr const char* kEndOfBackward = "ending a backward pass";
constexpr const char* kEndOfUnsyncedBackward = "ending a backward pass under no_sync";

}  // namespace

/// What a rank says in one round.
struct Rounds::Post {
  /// Empty while the rank is on its way.
  std::string stop;
  std::string note;
  std::vector<int> gathers;
  std::vector<Offer> offers;
  bool pass_failed = false;
  /// The index of the weight that it used last, for messages.
  std::int64_t last_used = -1;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Post, stop, note, gathers, offers, pass_failed, last_used)
};

void Rounds::request(std::vector<int> chunks) {
  round({.gathers = std::move(chunks)});
}

std::vector<std::string> Rounds::meet(const std::string& doing, const std::string& note) {
  std::vector<std::string> notes;
  for (Post& post : stop({.stop = doing, .note = note})) notes.push_back(std::move(post.note));
  return notes;
}

void Rounds::end_forward() {
  stop({.stop = kEndOfForward});
}

void Rounds::end_backward(bool synced) {
  stop({.stop = synced ? kEndOfBackward : kEndOfUnsyncedBackward});
}

std::vector<Rounds::Post> Rounds::round(Post own) {
  gathers_.write_back();
  own.offers = reductions_.take_offers();
  own.pass_failed = std::exchange(pass_failed_, false);
  own.last_used = last_used_ != nullptr ? last_used_ - model_.weights.data() : -1;
  std::vector<Post> posts;
  if (group_.size() == 1) {
    posts.push_back(std::move(own));
  } else {
    std::string message;
    nlohmann::json::to_msgpack(own, message);
    const std::string doing =
        own.stop.empty() && last_used_ ? "using " + last_used_->name : own.stop;
    for (const std::string& other : group_.exchange(message, doing)) {
      posts.push_back(nlohmann::json::from_msgpack(other).get<Post>());
    }
  }
  check_passes(posts);

  std::vector<int> gathers;
  std::vector<bool> has_ended;
  for (std::size_t rank = 0; rank < posts.size(); ++rank) {
    for (const int chunk : posts[rank].gathers) {
      if (std::find(gathers.begin(), gathers.end(), chunk) == gathers.end())
        gathers.push_back(chunk);
    }
    reductions_.note_offers(static_cast<int>(rank), posts[rank].offers);
    has_ended.push_back(posts[rank].stop == kEndOfBackward);
  }
  try {
    for (const int chunk : gathers) gathers_.launch(chunk);
    reductions_.launch(has_ended);
  } catch (const std::exception& error) {
    group_.give_up(text("rank ", group_.rank(), " missed a collective (", error.what(), ")"));
    throw;
  }
  return posts;
}

// The shares of the other ranks hold a part of the failed pass's gradients, so going on with only
// this rank's cleared would give a wrong sum.
void Rounds::check_passes(const std::vector<Post>& posts) {
  std::vector<int> failed;
  for (std::size_t rank = 0; rank < posts.size(); ++rank) {
    if (posts[rank].pass_failed) failed.push_back(static_cast<int>(rank));
  }
  if (failed.empty() || failed.size() == posts.size()) return;
  drop_pass_();
  fail<StateError>("a backward pass failed on ", name_ranks(failed),
                   " alone. Clear the gradients on every rank, and repeat the step on all");
}

std::vector<Rounds::Post> Rounds::stop(const Post& own) {
  while (true) {
    std::vector<Post> posts = round(own);
    const auto at = [&](std::string_view stop) {
      return static_cast<std::size_t>(std::count_if(
          posts.begin(), posts.end(), [&](const Post& post) { return post.stop == stop; }));
    };
    if (at("") > 0) continue;
    if (own.stop == kEndOfForward || at(own.stop) == posts.size()) return posts;
    if (at(kEndOfForward) == 0) fail_apart(posts);
  }
}

void Rounds::fail_apart(const std::vector<Post>& posts) {
  std::map<std::string, std::vector<int>> ranks_by_place;
  for (std::size_t rank = 0; rank < posts.size(); ++rank) {
    const Post& post = posts[rank];
    const std::string after =
        post.last_used < 0 ? "" : text(" (last in ", model_.weights[post.last_used].name, ")");
    ranks_by_place[post.stop + after].push_back(static_cast<int>(rank));
  }
  std::vector<std::string> places;
  places.reserve(ranks_by_place.size());
  for (const auto& [place, ranks] : ranks_by_place) {
    places.push_back(text(name_ranks(ranks), ranks.size() == 1 ? " is " : " are ", place));
  }
  std::sort(places.begin(), places.end());
  drop_pass_();
  fail<StateError>("the ranks have parted ways: ", absl::StrJoin(places, "; "),
                   ". All must make the same backward calls, steps, norms and writes");
}

}  // namespace twinmem::detail
