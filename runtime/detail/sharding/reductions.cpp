#include <algorithm>

#include <ATen/ScalarOps.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/mul.h>
#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/detail/sharding/reductions.h>

namespace twinmem::detail {
namespace {

/// A bucket that waits for an idle weight is offered once this many later ones are open.
constexpr std::size_t kMostOpenBuckets = 4;
constexpr std::size_t kMostFlyingBuckets = 2;

bool any_of(const std::vector<bool>& flags) {
  return std::find(flags.begin(), flags.end(), true) != flags.end();
}

}  // namespace

Reductions::Bucket Reductions::new_bucket(int chunk) const {
  const Chunk& planned = model_.chunks[chunk];
  const std::vector<bool> none(planned.weights.size());
  c10::ScalarType type = planned.type;
  for (const ShardedWeight* weight : planned.weights) {
    type = c10::promoteTypes(type, weight->gradient_type());
  }
  const auto bytes = static_cast<std::int64_t>(planned.bytes / c10::elementSize(planned.type) *
                                               c10::elementSize(type));
  const std::string name = "gradients of " + planned.name;
  return {chunk, type, std::make_unique<Buffer>(home_, name, TensorKind::Gradient, bytes), none,
          none};
}

void Reductions::forget_cleared() {
  for (Bucket& bucket : open_) {
    for (const ShardedWeight* weight : model_.chunks[bucket.chunk].weights) {
      if (!weight->parameter.grad().defined()) bucket.filled[weight->place] = false;
    }
  }
  std::erase_if(open_, [](const Bucket& bucket) { return !any_of(bucket.filled); });
}

void Reductions::begin_pass() {
  forget_cleared();
  for (Bucket& bucket : open_) bucket.arrived.assign(bucket.arrived.size(), false);
}

void Reductions::add(ShardedWeight& weight, const at::Tensor& gradient, bool reduce) {
  const Chunk& planned = model_.chunks[weight.chunk];
  // Clearing `.grad` must also drop what `no_sync` has held back, so `.grad` has to exist.
  if (!reduce && !weight.parameter.grad().defined()) {
    weight.parameter.mutable_grad() = new_gradient_(weight).zero_();
  }
  auto bucket = std::find_if(open_.begin(), open_.end(),
                             [&](const Bucket& other) { return other.chunk == weight.chunk; });
  if (bucket == open_.end()) bucket = open_.insert(bucket, new_bucket(weight.chunk));
  {
    const absl::Cleanup unpin = [&] { bucket->buffer->release(); };
    at::Tensor target = weight.whole_in(bucket->buffer->elements(bucket->type, Access::Write));
    const at::Tensor values = gradient.layout() == c10::kStrided ? gradient : gradient.to_dense();
    // Dividing before the sum keeps fp16 from overflowing in it.
    const double scale = 1.0 / home_.group.size();
    if (bucket->filled[weight.place]) {
      target.add_(values, scale);
    } else {
      // With a plain number, PyTorch would multiply into a temporary and copy that.
      at::mul_out(target, values, at::native::wrapped_scalar_tensor(scale));
    }
  }
  bucket->filled[weight.place] = true;
  bucket->arrived[weight.place] = true;
  if (!reduce) return;

  const bool full = std::all_of(planned.weights.begin(), planned.weights.end(), [&](auto* other) {
    return bucket->arrived[other->place] || !other->parameter.requires_grad();
  });
  const auto begun = [](const Bucket& other) { return any_of(other.arrived); };
  if (full) {
    offer(bucket - open_.begin());
  } else if (std::cmp_greater(std::count_if(open_.begin(), open_.end(), begun), kMostOpenBuckets)) {
    offer(std::find_if(open_.begin(), open_.end(), begun) - open_.begin());
  }
}

void Reductions::offer(std::size_t open_index) {
  Bucket& bucket = offered_.emplace_back(std::move(open_[open_index]));
  open_.erase(open_.begin() + open_index);
  offers_.emplace_back(bucket.chunk, bucket.filled);
}

void Reductions::offer_all() {
  while (!open_.empty()) offer(0);
}

void Reductions::note_offers(int rank, const std::vector<Offer>& offers) {
  for (const auto& [chunk, filled] : offers) {
    waiting_.try_emplace(chunk, home_.group.size()).first->second[rank].push_back(filled);
  }
}

void Reductions::launch(const std::vector<bool>& rank_has_ended) {
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    auto& [chunk, by_rank] = *entry;
    bool offered = false;
    bool awaited = false;
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      offered = offered || !by_rank[rank].empty();
      awaited = awaited || (by_rank[rank].empty() && !rank_has_ended[rank]);
    }
    if (!offered || awaited) {
      entry = offered ? std::next(entry) : waiting_.erase(entry);
      continue;
    }
    const bool own = !by_rank[home_.group.rank()].empty();
    std::vector<bool> any(model_.chunks[chunk].weights.size());
    for (auto& offers : by_rank) {
      if (offers.empty()) continue;
      for (std::size_t i = 0; i < any.size(); ++i) any[i] = any[i] || offers.front()[i];
      offers.pop_front();
    }
    launch_chunk(chunk, own, any);
    finish(kMostFlyingBuckets);
  }
}

void Reductions::launch_chunk(int chunk, bool own, const std::vector<bool>& any) {
  Bucket bucket;
  if (own) {
    const auto oldest = std::find_if(offered_.begin(), offered_.end(),
                                     [&](const Bucket& other) { return other.chunk == chunk; });
    bucket = std::move(*oldest);
    offered_.erase(oldest);
  } else {
    bucket = new_bucket(chunk);
  }
  const Chunk& planned = model_.chunks[chunk];
  const at::Tensor elements = bucket.buffer->elements(bucket.type, Access::Write);
  for (const ShardedWeight* weight : planned.weights) {
    if (any[weight->place] && !bucket.filled[weight->place]) weight->whole_in(elements).zero_();
  }
  bucket.filled = any;
  bucket.buffer->in_flight(home_.group.reduce_scatter(elements));
  home_.count(&Traffic::reduced_bytes, static_cast<std::int64_t>(elements.nbytes()));
  flying_.push_back(std::move(bucket));
}

void Reductions::lend_zeros(int chunk) {
  const Bucket bucket = new_bucket(chunk);
  home_.group.reduce_scatter(bucket.buffer->elements(bucket.type, Access::Write).zero_())();
}

void Reductions::finish(std::size_t left) {
  while (flying_.size() > left) {
    const Bucket bucket = std::move(flying_.front());
    flying_.pop_front();
    bucket.buffer->release();
    deliver(bucket);
  }
}

void Reductions::deliver(const Bucket& bucket) {
  const at::Tensor elements = bucket.buffer->elements(bucket.type, Access::Read);
  const auto add_all = [](at::TensorList sums, at::TensorList terms) {
    at::_foreach_add_(sums, terms);
  };
  for (const bool adds : {true, false}) {
    std::vector<ShardedWeight*> weights;
    std::vector<at::Tensor> gradients;
    std::vector<at::Tensor> parts;
    for (ShardedWeight* weight : model_.chunks[bucket.chunk].weights) {
      if (!bucket.filled[weight->place] || weight->parameter.grad().defined() != adds) continue;
      weights.push_back(weight);
      gradients.push_back(adds ? weight->parameter.grad() : new_gradient_(*weight));
      parts.push_back(weight->share_in(elements));
    }
    bucket.buffer->for_parts(adds ? +add_all : copy_all, gradients, parts);
    for (std::size_t i = 0; i < weights.size(); ++i)
      weights[i]->parameter.mutable_grad() = gradients[i];
  }
}

const ShardedWeight* Reductions::held_back() {
  forget_cleared();
  if (open_.empty()) return nullptr;
  const std::vector<bool>& filled = open_.front().filled;
  const auto place = std::find(filled.begin(), filled.end(), true) - filled.begin();
  return model_.chunks[open_.front().chunk].weights[place];
}

void Reductions::forget(const ShardedWeight& weight) {
  for (Bucket& bucket : open_) {
    if (bucket.chunk == weight.chunk) bucket.filled[weight.place] = false;
  }
}

void Reductions::discard() {
  open_.clear();
  offered_.clear();
  flying_.clear();
  offers_.clear();
  waiting_.clear();
}

void Reductions::release_pins() {
  for (const Bucket& bucket : flying_) bucket.buffer->release();
}

}  // namespace twinmem::detail
