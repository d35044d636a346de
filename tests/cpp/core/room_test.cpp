#include <array>
#include <deque>
#include <random>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/cuda/room.h>
#include <twinmem/stateful_tensor/detail/cuda/slack.h>

#include "fake_cache.h"

namespace twinmem::testing {
namespace {

constexpr std::int64_t kCap = 400 * kMiB;

/// A `CudaRoom` on a fake cache, with a manager that evicts its oldest tensors first.
class Card final : public detail::Reclaimer {
 public:
  struct Held {
    c10::DataPtr data;
    std::int64_t bytes = 0;
  };

  explicit Card(std::int64_t threshold_bytes = kCap)
      : cache(*new FakeCache(kCap)), room(std::unique_ptr<FakeCache>(&cache), gauge) {
    room.set_limits(kCap, kCap, threshold_bytes);
    const detail::Lock lock;
    gauge->add(this);
  }

  Held take(std::int64_t bytes) { return {room.allocate(bytes), bytes}; }

  /// Fills the cache with ten tensors of two pages, and frees those at `holes`.
  void fragment(std::initializer_list<int> holes) {
    for (int i = 0; i < 10; ++i) pinned.push_back({cache.allocate(40 * kMiB), 40 * kMiB});
    for (const int hole : holes) pinned[hole] = {};
    room.take_strain();
  }

  [[nodiscard]] std::int64_t reclaimable_bytes() const override { return 0; }
  [[nodiscard]] bool prefetching() const override { return in_prefetch; }
  [[nodiscard]] std::string explain(std::int64_t /*asked_bytes*/) const override { return "why"; }
  std::int64_t reclaim(std::int64_t bytes) override {
    asked.push_back(bytes);
    std::int64_t freed = 0;
    for (; freed < bytes && !evictable.empty(); evictable.pop_front()) {
      freed += evictable.front().bytes;
    }
    return freed;
  }

  std::shared_ptr<detail::Gauge> gauge = std::make_shared<detail::Gauge>();
  detail::Gauge::Watch watch{*gauge};
  FakeCache& cache;
  detail::CudaRoom room;
  std::deque<Held> pinned;
  std::deque<Held> evictable;
  std::vector<std::int64_t> asked;
  bool in_prefetch = false;
};

TEST_CASE("a request that no hole can take is stitched from several, without a flush") {
  Card card;
  card.fragment({0, 2, 4});
  Card::Held large = card.take(100 * kMiB);
  REQUIRE(card.cache.mappings.size() == 1);
  CHECK((*card.cache.mappings.begin())->pages.size() == 5);
  CHECK(card.room.stitcher().contains(large.data.get()));
  CHECK(card.room.stitcher().excess_bytes() == 20 * kMiB);
  CHECK(card.watch.peak_bytes() == 380 * kMiB);
  CHECK(card.asked.empty());
  CHECK(card.room.waits() == 0);

  const c10::Stream other(c10::Stream::DEFAULT, c10::kCPU);
  CHECK(detail::Stitcher::record_stream(large.data, other));
  CHECK(card.cache.recorded == 3);
  CHECK((*card.cache.mappings.begin())->streams == 1);
  CHECK(!detail::Stitcher::record_stream(card.pinned[1].data, other));

  large = {};
  CHECK(card.room.stitcher().excess_bytes() == 0);
  CHECK(card.cache.levels().allocated_bytes == 280 * kMiB);
}

TEST_CASE("the holes are searched again only when the largest may have been used up") {
  Card card;
  card.fragment({0, 1, 4, 6});
  for (int i = 0; i < 4; ++i) card.pinned.push_back(card.take(16 * kMiB));
  CHECK(card.cache.hole_searches == 1);
  // This fits what is left of the largest hole, and the next request fits no hole.
  card.pinned.push_back(card.take(70 * kMiB));
  card.pinned[8] = {};
  card.pinned[2] = {};
  card.pinned.push_back(card.take(60 * kMiB));
  CHECK(card.room.stitcher().contains(card.pinned.back().data.get()));
  CHECK(card.cache.flushes == 0);
}

TEST_CASE("a freed stitch stays mapped until the GPU has finished with it") {
  Card card;
  card.fragment({0, 2, 4});
  card.cache.gpu_busy = true;
  card.take(100 * kMiB);
  card.take(120 * kMiB);
  CHECK(card.cache.mappings.size() == 2);
  CHECK(card.room.waits() == 0);
  card.room.pool_opened();
  CHECK(!card.room.let_go_of_pages());
  card.room.pool_closed();
  CHECK(card.room.let_go_of_pages());
  CHECK(card.cache.mappings.empty());
  CHECK(card.room.waits() == 1);
}

TEST_CASE("a freed stitch serves again while the pages that are needed of it are free") {
  Card card;
  card.fragment({2, 4, 6, 8});
  void* first = card.take(120 * kMiB).data.get();
  // PyTorch would give this hole first, since it has the same size.
  card.pinned[0] = {};
  CHECK(card.take(120 * kMiB).data.get() == first);
  {
    const Card::Held shorter = card.take(70 * kMiB);
    CHECK(shorter.data.get() == first);
    CHECK(card.cache.levels().allocated_bytes == 280 * kMiB);
    CHECK(card.room.stitcher().excess_bytes() == 10 * kMiB);
    CHECK(card.take(70 * kMiB).data.get() != first);
  }
  CHECK(static_cast<FakeCache::Mapping*>(first)->uses == 3);
  const std::array in_the_way{card.take(40 * kMiB), card.take(40 * kMiB)};
  CHECK(card.take(120 * kMiB).data.get() != first);
}

TEST_CASE("the mappings of old stitches do not pile up") {
  Card card;
  card.fragment({});
  std::mt19937 random(GENERATE(range(0, 3)));
  std::size_t most = 0;
  for (int turn = 0; turn < 200; ++turn) {
    const std::array holes{random() % 3, 4 + random() % 2, 7 + random() % 3};
    for (const auto hole : holes) card.pinned[hole] = {};
    card.take(120 * kMiB);
    for (const auto hole : holes) card.pinned[hole] = {card.cache.allocate(40 * kMiB), 40 * kMiB};
    most = std::max(most, card.cache.mappings.size());
  }
  CHECK(most == 17);
}

TEST_CASE("when the holes have too few pages, eviction comes before a flush") {
  Card card;
  card.fragment({0});
  for (const int i : {2, 4, 6, 8}) card.evictable.push_back(std::move(card.pinned[i]));
  card.room.set_limits(kCap, kCap, 2 * kCap);
  const Card::Held large = card.take(120 * kMiB);
  CHECK(card.asked == std::vector{80 * kMiB});
  CHECK(card.evictable.size() == 2);
  CHECK(card.cache.flushes == 0);
  CHECK(card.room.take_strain() == 1);
  CHECK(card.room.take_strain() == 0);
}

TEST_CASE("an allocation past the threshold first asks for the excess") {
  Card card(300 * kMiB);
  for (int i = 0; i < 7; ++i) card.evictable.push_back(card.take(40 * kMiB));
  CHECK(card.asked.empty());
  card.take(30 * kMiB);
  CHECK(card.asked == std::vector{10 * kMiB});
  CHECK(card.watch.peak_bytes() == 280 * kMiB);
}

TEST_CASE("a prefetch fails rather than evict, flush or waste much") {
  Card card;
  card.fragment({0, 2, 4, 6, 8});
  card.evictable.push_back(std::move(card.pinned[9]));
  card.in_prefetch = true;
  CHECK_FAILS(card.take(220 * kMiB), c10::OutOfMemoryError, "too few pages");
  const Card::Held wasteful = card.take(50 * kMiB);
  CHECK_FAILS(card.take(50 * kMiB), c10::OutOfMemoryError, "no hole");
  CHECK(card.asked.empty());
  CHECK(card.cache.flushes == 0);
}

TEST_CASE("where stitching is not possible PyTorch flushes, and that is counted") {
  const int reason = GENERATE(0, 1, 2);
  CAPTURE(reason);
  Card card;
  card.fragment({0, 2, 4});
  card.cache.expandable = reason != 0;
  card.cache.refuses_mappings = reason == 1;
  if (reason == 2) card.room.pool_opened();
  const Card::Held large = card.take(100 * kMiB);
  CHECK(card.cache.mappings.empty());
  CHECK(card.cache.levels().allocated_bytes == 380 * kMiB);
  CHECK(card.room.waits() == 1);
  CHECK(card.room.take_strain() == 1);
  // `torch.cuda.reset_accumulated_memory_stats` does this.
  card.cache.flushes = 0;
  CHECK(card.room.take_strain() == 0);
  CHECK(card.room.waits() == 1);
}

TEST_CASE("nothing is evicted during a graph's capture") {
  Card card;
  card.fragment({});
  card.evictable.push_back(std::move(card.pinned[0]));
  card.room.pool_opened();
  card.cache.in_capture = true;
  CHECK_FAILS(card.take(40 * kMiB), c10::OutOfMemoryError, "why");
  card.cache.in_capture = false;
  CHECK_NOTHROW(card.take(40 * kMiB));
}

TEST_CASE("the part of a page that lies past the cap is not handed out") {
  Card card;
  card.cache.fraction = 0.975;
  card.room.set_limits(kCap, 390 * kMiB, 2 * kCap);
  const c10::DataPtr most = card.cache.allocate(385 * kMiB);
  card.room.take_strain();
  CHECK_FAILS(card.take(6 * kMiB), c10::OutOfMemoryError, "only 5.00 MiB of the 390.00 MiB");
  CHECK_NOTHROW(card.take(5 * kMiB));
}

TEST_CASE("under random requests no memory is handed out twice, and the books are exact") {
  std::mt19937 random(GENERATE(range(0, 10)));
  Card card;
  int stitched = 0;
  for (int turn = 0; turn < 300; ++turn) {
    if (card.pinned.size() > 2) card.pinned.pop_front();
    if (!card.evictable.empty() && random() % 4 == 0) {
      card.evictable.erase(card.evictable.begin() +
                           static_cast<std::ptrdiff_t>(random() % card.evictable.size()));
    }
    card.cache.gpu_busy = random() % 2 == 0;
    const auto bytes = static_cast<std::int64_t>(1 + random() % 140) * kMiB / 2;
    Card::Held made = card.take(bytes);
    stitched += card.room.stitcher().contains(made.data.get()) ? 1 : 0;
    (random() % 4 == 0 ? card.pinned : card.evictable).push_back(std::move(made));

    std::multimap<std::int64_t, std::int64_t> ranges;
    std::int64_t live_bytes = 0;
    for (const auto* list : {&card.pinned, &card.evictable}) {
      for (const auto& [data, size] : *list) {
        live_bytes += size;
        if (!card.room.stitcher().contains(data.get())) {
          ranges.emplace(reinterpret_cast<std::intptr_t>(data.get()), size);
          continue;
        }
        const auto& mapping = *static_cast<FakeCache::Mapping*>(data.get());
        const std::int64_t needed = detail::divide_up(size, FakeCache::kPage);
        REQUIRE((mapping.uses == 1 ? std::ssize(mapping.pages) == needed
                                   : std::ssize(mapping.pages) >= needed));
        for (const detail::Page& page : std::span(mapping.pages).first(needed))
          ranges.emplace(page.address, page.bytes);
      }
    }
    const auto overlap = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
    REQUIRE((std::ranges::adjacent_find(ranges, overlap) == ranges.end()));
    const std::int64_t allocated = card.cache.levels().allocated_bytes;
    REQUIRE(allocated - card.room.stitcher().excess_bytes() == live_bytes);
  }
  CHECK(stitched > 0);
}

TEST_CASE("the slack grows with the strain of steady iterations, within bounds") {
  constexpr std::int64_t kCard = 10'000 * kMiB;
  detail::Slack slack;
  const auto percent_after = [&](std::int64_t strain, bool steady, std::int64_t cap) {
    slack.update(cap, strain, steady, [] { return kCard; });
    return std::lround(100.0 * static_cast<double>(slack.bytes()) / kCard);
  };
  CHECK(percent_after(50, true, kCard) == 4);
  CHECK(slack.bytes() == detail::first_slack_bytes(kCard));
  CHECK(percent_after(50, false, kCard) == 4);
  CHECK(percent_after(2, true, kCard) == 4);
  CHECK(percent_after(3, true, kCard) == 5);
  CHECK(percent_after(9, true, kCard) == 8);
  CHECK(percent_after(9, true, kCard) == 10);
  CHECK(percent_after(9, true, kCard) == 10);
  for (const int percent : {13, 16, 19, 20, 20}) CHECK(percent_after(10, true, kCard) == percent);
  CHECK(percent_after(10, true, 2 * kCard) == 4);
  CHECK(slack.usable_bytes() == kCard);
}

TEST_CASE("the slack shrinks after a calm, and waits longer once it had to grow back") {
  static constexpr std::int64_t kCard = 10'000 * kMiB;
  detail::Slack slack;
  const auto percent_after = [&](int iterations, std::int64_t strain) {
    for (int i = 0; i < iterations; ++i) slack.update(kCard, strain, true, [] { return kCard; });
    return std::lround(100.0 * static_cast<double>(slack.bytes()) / kCard);
  };
  CHECK(percent_after(3, 9) == 10);
  CHECK(percent_after(100, 1) == 10);
  CHECK(percent_after(31, 0) == 10);
  CHECK(percent_after(33, 0) == 8);
  CHECK(percent_after(1, 3) == 9);
  CHECK(percent_after(63, 0) == 9);
  CHECK(percent_after(1, 0) == 8);
  CHECK(percent_after(1000, 0) == 4);
}

TEST_CASE("the slack covers a page under a small cap, and asks the driver only after strain") {
  CHECK(detail::first_slack_bytes(300 * kMiB) == 24 * kMiB);
  CHECK(detail::first_slack_bytes(100 * kMiB) == 10 * kMiB);
  detail::Slack slack;
  std::int64_t reachable = 500 * kMiB;
  const auto usable_after = [&](std::int64_t strain) {
    slack.update(kCap, strain, true, [&] { return reachable; });
    return slack.usable_bytes();
  };
  CHECK(usable_after(0) == kCap);
  reachable = 350 * kMiB;
  CHECK(usable_after(0) == kCap);
  CHECK(usable_after(1) == reachable);
}

}  // namespace
}  // namespace twinmem::testing
