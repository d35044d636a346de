#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/cuda/cache.h>
#include <twinmem/stateful_tensor/errors.h>

#include "fixtures.h"

namespace twinmem::testing {

/// Behaves as PyTorch's allocator does with one expandable segment, but hands out only addresses.
/// It takes the smallest hole that fits, or else grows. At its cap it flushes: it gives up the free
/// pages, and can then grow by as much.
class FakeCache final : public detail::DeviceCache {
 public:
  static constexpr std::int64_t kPage = 20 * kMiB;

  class Mapping final : public detail::PageMapping {
   public:
    Mapping(FakeCache& cache, std::span<const detail::Page> mapped)
        : pages(mapped.begin(), mapped.end()), cache_(cache) {
      cache_.mappings.insert(this);
    }
    ~Mapping() override { cache_.mappings.erase(this); }
    [[nodiscard]] void* data() const override { return const_cast<Mapping*>(this); }
    [[nodiscard]] bool contains(const void* address) const override { return address == this; }
    void copy_access() const override {}
    void used_on(c10::Stream /*stream*/) override { ++streams; }
    bool idle() override { return !cache_.gpu_busy; }
    void wait_until_idle() override { cache_.gpu_busy = false; }
    void reopen() override { ++uses; }

    std::vector<detail::Page> pages;
    int streams = 0;
    int uses = 1;

   private:
    FakeCache& cache_;
  };

  explicit FakeCache(std::int64_t cap) : cap_bytes(cap) {}

  c10::DataPtr allocate(std::int64_t bytes) override {
    auto best = spans_.end();
    for (auto at = spans_.begin(); at != spans_.end(); ++at) {
      if (at->second.state != SpanState::Free || at->second.bytes < bytes) continue;
      if (best == spans_.end() || at->second.bytes < best->second.bytes) best = at;
    }
    if (best == spans_.end()) best = grow(bytes);
    const std::int64_t start = best->first;
    if (const std::int64_t rest = best->second.bytes - bytes; rest > 0) {
      spans_[start + bytes] = {rest, SpanState::Free};
    }
    best->second = {bytes, SpanState::Allocated};
    return c10::InefficientStdFunctionContext::makeDataPtr(
        pointer(start), [this, start](void* /*data*/) { release(start); }, device());
  }

  void record_stream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override { ++recorded; }
  [[nodiscard]] c10::Device device() const override { return c10::kCPU; }
  [[nodiscard]] Levels levels() const override {
    Levels now{.flushes = flushes};
    for (const auto& [start, span] : spans_) {
      now.reserved_bytes += span.bytes;
      if (span.state == SpanState::Allocated) now.allocated_bytes += span.bytes;
    }
    return now;
  }
  [[nodiscard]] double memory_fraction() const override { return fraction; }
  [[nodiscard]] bool capturing() const override { return in_capture; }
  [[nodiscard]] bool has_pages() const override { return expandable; }
  [[nodiscard]] std::int64_t page_bytes() const override { return kPage; }

  [[nodiscard]] std::int64_t largest_hole_bytes() const override {
    ++hole_searches;
    std::int64_t largest = 0;
    for (const auto& [start, span] : spans_) {
      if (span.state == SpanState::Free) largest = std::max(largest, span.bytes);
    }
    return largest;
  }

  [[nodiscard]] std::vector<Segment> segments() const override {
    std::vector<Segment> found;
    std::int64_t end = -1;
    for (const auto& [start, span] : spans_) {
      if (start != end)
        found.push_back(
            {.address = static_cast<std::uintptr_t>(start), .usable = true, .expandable = true});
      found.back().spans.push_back(span);
      end = start + span.bytes;
    }
    return found;
  }

  [[nodiscard]] std::vector<detail::Page> whole_pages(const void* data,
                                                      std::int64_t bytes) const override {
    const auto start = reinterpret_cast<std::intptr_t>(data);
    std::vector<detail::Page> pages;
    for (auto at = detail::round_up(start, kPage); at + kPage <= start + bytes; at += kPage) {
      pages.push_back({static_cast<std::uintptr_t>(at), kPage});
    }
    return pages;
  }

  std::unique_ptr<detail::PageMapping> map(std::span<const detail::Page> pages) override {
    if (refuses_mappings) throw DeviceError("the driver refused");
    return std::make_unique<Mapping>(*this, pages);
  }

  std::int64_t cap_bytes;
  double fraction = 1;
  std::int64_t flushes = 0;
  int recorded = 0;
  mutable int hole_searches = 0;
  bool expandable = true;
  bool in_capture = false;
  bool refuses_mappings = false;
  bool gpu_busy = false;
  std::set<Mapping*> mappings;

 private:
  using Spans = std::map<std::int64_t, Span>;

  static void* pointer(std::int64_t address) {
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  Spans::iterator grow(std::int64_t bytes) {
    const auto wanted = [&] {
      const auto last = spans_.empty() ? spans_.end() : std::prev(spans_.end());
      const bool joins = last != spans_.end() && last->second.state == SpanState::Free &&
                         last->first + last->second.bytes == end_;
      return detail::round_up(bytes - (joins ? last->second.bytes : 0), kPage);
    };
    if (levels().reserved_bytes + wanted() > cap_bytes) flush();
    TORCH_CHECK_WITH(OutOfMemoryError, levels().reserved_bytes + wanted() <= cap_bytes, "full");
    const std::int64_t added = wanted();
    spans_[end_] = {added, SpanState::Allocated};
    return release(std::exchange(end_, end_ + added));
  }

  void flush() {
    ++flushes;
    gpu_busy = false;
    for (const auto& [start, span] : Spans(spans_)) {
      const std::int64_t first = detail::round_up(start, kPage);
      const std::int64_t last = (start + span.bytes) / kPage * kPage;
      if (span.state != SpanState::Free || first >= last) continue;
      spans_.erase(start);
      if (first > start) spans_[start] = {first - start, SpanState::Free};
      if (last < start + span.bytes) spans_[last] = {start + span.bytes - last, SpanState::Free};
    }
  }

  Spans::iterator release(std::int64_t start) {
    auto at = spans_.find(start);
    at->second.state = SpanState::Free;
    const auto join = [&](Spans::iterator left, Spans::iterator right) {
      if (left->second.state != right->second.state ||
          left->first + left->second.bytes != right->first) {
        return false;
      }
      left->second.bytes += right->second.bytes;
      spans_.erase(right);
      return true;
    };
    if (std::next(at) != spans_.end()) join(at, std::next(at));
    if (at == spans_.begin()) return at;
    const auto before = std::prev(at);
    return join(before, at) ? before : at;
  }

  Spans spans_;
  std::int64_t end_ = kPage;
};

}  // namespace twinmem::testing
