#include <algorithm>
#include <numeric>

#include <twinmem/runtime/detail/sharding/gathers.h>

namespace twinmem::detail {
namespace {

/// Chunks that stay whole after their use, since the next op or unit often needs them again.
constexpr std::size_t kKeptChunks = 2;
constexpr std::size_t kLeastAhead = 2;
constexpr std::size_t kMostAhead = 8;
/// Bounds the record of a loop that never ends a phase.
constexpr std::size_t kMostNeedsPerChunk = 16;

std::vector<int> first_guess(std::size_t count, Phase phase) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (phase == Phase::Backward) std::reverse(order.begin(), order.end());
  return order;
}

std::array<ChunkOrder, 2> first_orders(std::size_t count) {
  return {ChunkOrder(first_guess(count, Phase::Forward)),
          ChunkOrder(first_guess(count, Phase::Backward))};
}

}  // namespace

std::vector<int> ChunkOrder::advance(int chunk, std::size_t most) {
  if (seen_.size() >= kMostNeedsPerChunk * count_) end_phase();
  seen_.push_back(chunk);
  auto found = std::find(known_.begin() + next_, known_.end(), chunk);
  if (found == known_.end()) found = std::find(known_.begin(), known_.end(), chunk);
  if (found != known_.end()) next_ = found - known_.begin() + 1;
  return {known_.begin() + next_, known_.begin() + std::min(next_ + most, known_.size())};
}

void ChunkOrder::end_phase() {
  if (!seen_.empty()) known_ = std::exchange(seen_, {});
  next_ = 0;
}

Gathers::Gathers(BufferHome& home, const ShardedWeights& model, bool keep_gathered,
                 std::int64_t window_bytes)
    : home_(home),
      model_(model),
      keep_gathered_(keep_gathered),
      window_bytes_(window_bytes),
      gathered_(model.chunks.size()),
      orders_(first_orders(gathered_.size())),
      ahead_(kLeastAhead) {}

Gathers::~Gathers() {
  drop_all(false);
}

bool Gathers::current(int chunk) const {
  return whole(chunk) && gathered_[chunk]->needed_in == phase_number_;
}

std::unique_ptr<Buffer> Gathers::fill(int chunk) {
  const Chunk& planned = model_.chunks[chunk];
  auto buffer = std::make_unique<Buffer>(home_, planned.name, TensorKind::Other, planned.bytes);
  if (!keep_gathered_) buffer->expect_short_life();
  const at::Tensor elements = buffer->elements(planned.type, Access::Write);
  std::vector<at::Tensor> parts;
  std::vector<at::Tensor> shares;
  for (const ShardedWeight* weight : planned.weights) {
    if (weight->end == weight->begin) continue;
    parts.push_back(weight->share_in(elements));
    shares.push_back(weight->share);
  }
  buffer->for_parts(copy_all, parts, shares);
  return buffer;
}

std::vector<int> Gathers::prepare(int chunk, Phase phase) {
  // A unit needs all of its chunks at once, so gathering ahead must cover the whole next unit.
  const auto held = std::count_if(present_.begin(), present_.end(), [&](int other) {
    return other != chunk && gathered_[other]->holds;
  });
  ahead_ = std::clamp<std::size_t>(held + 1, ahead_, kMostAhead);
  const std::vector<int> next = orders_.at(static_cast<std::size_t>(phase)).advance(chunk, ahead_);
  for (const int other : std::vector(present_)) {
    const bool expected =
        other == chunk || std::find(next.begin(), next.end(), other) != next.end();
    if (!keep_gathered_ && !gathered_[other]->bound && !expected) drop(other);
  }

  std::vector<int> wanted;
  const auto want = [&](int missing) {
    gathered_[missing] = std::make_shared<Gathered>(Gathered{fill(missing)});
    present_.push_back(missing);
    wanted.push_back(missing);
  };
  if (!gathered_[chunk]) want(chunk);
  std::int64_t bytes = model_.chunks[chunk].bytes;
  for (const int other : next) {
    bytes += model_.chunks[other].bytes;
    if (bytes > window_bytes_) break;
    try {
      if (!gathered_[other]) want(other);
    } catch (const OutOfMemoryError&) {
      // The other ranks are about to gather it, and this one could not take part either.
      if (home_.group.size() > 1) throw;
      break;
    }
  }
  return wanted;
}

void Gathers::all_gather(int chunk, Buffer& buffer) {
  const Chunk& planned = model_.chunks[chunk];
  buffer.in_flight(home_.group.all_gather(buffer.elements(planned.type, Access::Write)));
  home_.count(&Traffic::gathered_bytes, planned.bytes);
}

void Gathers::launch(int chunk) {
  const bool own = gathered_[chunk] && !std::exchange(gathered_[chunk]->launched, true);
  own ? all_gather(chunk, *gathered_[chunk]->buffer) : lend(chunk);
}

void Gathers::lend(int chunk) {
  const std::unique_ptr<Buffer> buffer = fill(chunk);
  all_gather(chunk, *buffer);
  buffer->release();
}

void Gathers::bind(int chunk) {
  Gathered& gathered = *gathered_[chunk];
  gathered.needed_in = phase_number_;
  if (gathered.bound) return;
  try {
    gathered.buffer->release();
  } catch (...) {
    drop(chunk);
    throw;
  }
  for (const ShardedWeight* weight : model_.chunks[chunk].weights) {
    weight->unseal();
    gathered.buffer->bind(weight->whole.storage(), weight->offset * weight->whole.element_size());
  }
  gathered.bound = true;
}

std::shared_ptr<Gathers::Gathered> Gathers::hold(const ShardedWeight& weight, bool write) {
  Gathered& gathered = *gathered_[weight.chunk];
  gathered.touched_at = ++touches_;
  ++gathered.holds;
  if (write) {
    ++gathered.writers;
    if (std::find(gathered.written.begin(), gathered.written.end(), &weight) ==
        gathered.written.end()) {
      gathered.written.push_back(&weight);
    }
  }
  return gathered_[weight.chunk];
}

void Gathers::unhold(Gathered& gathered, bool write) {
  --gathered.holds;
  if (write) --gathered.writers;
}

void Gathers::write_back() {
  for (const int chunk : present_) {
    Gathered& gathered = *gathered_[chunk];
    for (const ShardedWeight* weight : gathered.written) {
      if (weight->end > weight->begin) weight->share.copy_(weight->share_of(weight->whole));
    }
    if (gathered.writers == 0) gathered.written.clear();
  }
}

void Gathers::drop(int chunk) {
  const std::shared_ptr<Gathered> gathered = std::exchange(gathered_[chunk], nullptr);
  std::erase(present_, chunk);
  gathered->buffer.reset();
  if (!gathered->bound) return;
  for (const ShardedWeight* weight : model_.chunks[chunk].weights) weight->seal();
}

void Gathers::trim() {
  if (keep_gathered_) return;
  std::vector<int> spare;
  for (const int chunk : present_) {
    const Gathered& gathered = *gathered_[chunk];
    if (gathered.bound && gathered.holds == 0 && gathered.written.empty()) spare.push_back(chunk);
  }
  if (spare.size() <= kKeptChunks) return;
  std::sort(spare.begin(), spare.end(),
            [&](int a, int b) { return gathered_[a]->touched_at > gathered_[b]->touched_at; });
  for (std::size_t i = kKeptChunks; i < spare.size(); ++i) drop(spare[i]);
}

void Gathers::end_phase(Phase phase) {
  orders_.at(static_cast<std::size_t>(phase)).end_phase();
  ++phase_number_;
  for (const int chunk : std::vector(present_)) {
    if (!gathered_[chunk]->bound && !keep_gathered_) drop(chunk);
  }
}

void Gathers::drop_all(bool keep_frozen) {
  const auto trained = [](const ShardedWeight* weight) {
    return weight->parameter.requires_grad() || weight->parameter.grad().defined();
  };
  for (const int chunk : std::vector(present_)) {
    const auto& weights = model_.chunks[chunk].weights;
    if (!keep_frozen || !keep_gathered_ || std::any_of(weights.begin(), weights.end(), trained)) {
      drop(chunk);
    }
  }
}

void Gathers::drop_unlaunched() {
  for (const int chunk : std::vector(present_)) {
    if (!gathered_[chunk]->launched) drop(chunk);
  }
}

void Gathers::restart_if_due() {
  const auto held = [&](int chunk) { return gathered_[chunk]->holds > 0; };
  if (!restart_due_ || std::ranges::any_of(present_, held)) return;
  restart_due_ = false;
  write_back();
  drop_all(false);
  orders_ = first_orders(gathered_.size());
  ahead_ = kLeastAhead;
}

void Gathers::release_pins() {
  for (const int chunk : present_) gathered_[chunk]->buffer->release();
}

}  // namespace twinmem::detail
