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
  /// See `Routine::followed`.
  std::size_t followed = 0;

  /// Whether it needs nothing from the other ranks' posts, if they take the same path.
  [[nodiscard]] bool is_errand() const {
    return !pass_failed && (stop.empty() || stop == kEndOfForward);
  }
  [[nodiscard]] Errand errand() const { return {gathers, offers, stop == kEndOfForward}; }

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Post, stop, note, gathers, offers, pass_failed, last_used,
                                 followed)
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

std::vector<Rounds::Post> Rounds::exchange(Post own) {
  if (group_.size() == 1) return {std::move(own)};
  if (routine_) {
    if (own.is_errand() && routine_->follow(own.errand())) {
      return std::vector<Post>(static_cast<std::size_t>(group_.size()), own);
    }
    own.followed = routine_->followed();
    stand_in(routine_->leave());
  }
  std::string message;
  nlohmann::json::to_msgpack(own, message);
  const std::string doing = own.stop.empty() && last_used_ ? "using " + last_used_->name : own.stop;
  std::vector<Post> posts;
  for (const std::string& other : group_.exchange(message, doing)) {
    posts.push_back(nlohmann::json::from_msgpack(other).get<Post>());
  }
  home_.count(&Traffic::rounds, 1);
  if (routine_) check_same_path(posts);
  return posts;
}

// Issues what the ranks that follow the known stretch issue, in their order.
void Rounds::stand_in(const std::vector<Errand>& errands) {
  try {
    for (const Errand& errand : errands) {
      for (const int chunk : errand.gathers) gathers_.lend(chunk);
      std::vector<Offer> offers = errand.offers;
      std::ranges::sort(offers);
      for (const Offer& offer : offers) reductions_.lend_zeros(offer.first);
    }
  } catch (const std::exception& error) {
    group_.give_up(text("rank ", group_.rank(), " missed a collective (", error.what(), ")"));
    throw;
  }
}

void Rounds::check_same_path(const std::vector<Post>& posts) {
  const Post& first = posts.front();
  const auto all = [&](const auto& holds) { return std::ranges::all_of(posts, holds); };
  const auto [least, most] = std::ranges::minmax_element(posts, {}, &Post::followed);
  const bool same_start = least->followed == most->followed;
  if (same_start && all([&](const Post& post) {
        return !post.pass_failed && post.stop == first.stop && post.errand() == first.errand();
      })) {
    if (first.is_errand()) routine_->note(first.errand());
    return;
  }
  routine_->spoil();
  out_of_step_ = true;
  // A rank may read weights on its own, but all must give the same gradients.
  if (all([&](const Post& post) { return post.offers == first.offers; }) &&
      (same_start || !routine_->reduces_between(least->followed, most->followed))) {
    return;
  }
  std::vector<int> strays;
  for (std::size_t rank = 0; rank < posts.size(); ++rank) {
    if (posts[rank].followed < most->followed ||
        (same_start && posts[rank].offers != first.offers)) {
      strays.push_back(static_cast<int>(rank));
    }
  }
  const std::int64_t last_used = posts[strays.front()].last_used;
  drop_pass_();
  fail<StateError>(name_ranks(strays), " left the path of rank ",
                   same_start ? 0 : most - posts.begin(),
                   last_used < 0 ? "" : text(" (last in ", model_.weights[last_used].name, ")"),
                   ", but same_path says that all run the same modules in the same order. Clear ",
                   "the gradients on every rank, and shard without same_path if this is meant");
}

std::vector<Rounds::Post> Rounds::round(Post own) {
  gathers_.write_back();
  own.offers = reductions_.take_offers();
  own.pass_failed = std::exchange(pass_failed_, false);
  own.last_used = last_used_ != nullptr ? last_used_ - model_.weights.data() : -1;
  std::vector<Post> posts = exchange(std::move(own));
  check_passes(posts);
  const auto waits = [](const Post& post) {
    return !post.stop.empty() && post.stop != kEndOfForward && post.stop != kEndOfBackward &&
           post.stop != kEndOfUnsyncedBackward;
  };
  out_of_step_ =
      out_of_step_ || (std::ranges::any_of(posts, waits) && !std::ranges::all_of(posts, waits));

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
    if (own.stop == kEndOfForward) return posts;
    if (at(own.stop) == posts.size()) {
      if (std::exchange(out_of_step_, false)) gathers_.plan_restart();
      if (routine_) routine_->arrive(own.stop, own.stop == kStepping);
      return posts;
    }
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
