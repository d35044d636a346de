#include <algorithm>
#include <map>

#include <ATen/ops/empty.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include <twinmem/runtime/detail/sharding/directory.h>
#include <twinmem/runtime/detail/sharding/sharder.h>
#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

constexpr const char* kEndOfForward = "ending a forward pass";
constexpr const char* kEndOfBackward = "ending a backward pass";
constexpr const char* kEndOfUnsyncedBackward = "ending a backward pass under no_sync";

/// `is_alias_of` would ask a sealed storage for its pointer.
bool shows(const ShardedWeight& weight, const at::Tensor& values) {
  return weight.parameter.storage().unsafeGetStorageImpl() ==
         values.storage().unsafeGetStorageImpl();
}

void show(const ShardedWeight& weight, const at::Tensor& values) {
  // set_data runs an op, which would pass for a use and bring a deferred update forward.
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  weight.parameter.set_data(values);
}

}  // namespace

/// What a rank says in one round.
struct Sharder::Post {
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

/// Brackets our own work. Making room can end a hold, which must not drop a chunk under us.
class Sharder::Busy {
 public:
  explicit Busy(Sharder& sharder) : sharder_(sharder) { ++sharder_.busy_depth_; }
  ~Busy() { --sharder_.busy_depth_; }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;

 private:
  Sharder& sharder_;
  OwnOps own_;
};

std::shared_ptr<Sharder> Sharder::create(std::shared_ptr<RuntimeCore> core,
                                         std::unique_ptr<RankGroup> group,
                                         std::unique_ptr<ShardedWeights> model,
                                         bool keep_gathered) {
  std::shared_ptr<Sharder> made(
      new Sharder(std::move(core), std::move(group), std::move(model), keep_gathered),
      [](Sharder* sharder) {
        if (!in_forked_child()) Lock::run_when_idle([sharder] { delete sharder; });
      });
  for (ShardedWeight& weight : made->model_->weights) made->watch(weight);
  return made;
}

Sharder::Sharder(std::shared_ptr<RuntimeCore> core, std::unique_ptr<RankGroup> group,
                 std::unique_ptr<ShardedWeights> model, bool keep_gathered)
    : core_(std::move(core)),
      group_(std::move(group)),
      model_(std::move(model)),
      home_(core_->engine(), *group_),
      gathers_(home_, *model_, keep_gathered),
      reductions_(home_, *model_,
                  [this](ShardedWeight& weight, const at::Tensor& values) {
                    set_gradient(weight, values);
                  }),
      next_pin_holder_(std::exchange(home_.engine.pin_holder, this)),
      watches_(model_->weights.size()) {
  const Busy busy(*this);
  const Backend& backend = home_.engine.backend();
  for (ShardedWeight& weight : model_->weights) {
    weight.share = weight.parameter.variable_data();
    const c10::Storage storage(c10::Storage::use_byte_size_t(),
                               weight.numel * weight.share.element_size(),
                               c10::DataPtr(nullptr, backend.torch_device()), nullptr, false);
    const auto meta = weight.share.options().device(c10::kMeta);
    weight.whole = tensor_on(storage, at::empty(weight.sizes, meta));
    set_key(weight.whole, true);
    weight.seal();
    show(weight, weight.whole);
    Directory::get().add_whole(*this, weight);
  }
}

Sharder::~Sharder() {
  Directory::get().remove(*this);
  if (home_.engine.pin_holder == this) home_.engine.pin_holder = next_pin_holder_;
}

bool Sharder::release_spare_pins() {
  const Busy busy(*this);
  const bool gathers = gathers_.release_pins();
  const bool reductions = reductions_.release_pins();
  return (next_pin_holder_ != nullptr && next_pin_holder_->release_spare_pins()) || gathers ||
         reductions;
}

std::shared_ptr<void> Sharder::gather(ShardedWeight& weight, Access access) {
  home_.engine.check_callable("using a sharded weight");
  const bool users = busy_depth_ == 0;
  if (users) {
    last_used_ = &weight;
    watch(weight);
    follow_pass();
  }
  if (users ? !gathers_.current(weight.chunk) : !gathers_.whole(weight.chunk)) {
    const Busy busy(*this);
    group_->check_intact();
    try {
      gathers_.write_back();
      std::vector<int> wanted =
          gathers_.prepare(weight.chunk, in_pass_ ? Phase::Backward : Phase::Forward);
      if (!wanted.empty()) round({.gathers = std::move(wanted)});
    } catch (...) {
      gathers_.drop_unlaunched();
      throw;
    }
    gathers_.bind(weight.chunk);
  }
  const bool write = access != Access::Read;
  const auto gathered = gathers_.hold(weight, write);
  return {gathered.get(), [gathered, write, weak = weak_from_this()](void* /*gathered*/) {
            if (in_forked_child()) return;
            const Lock lock;
            Gathers::unhold(*gathered, write);
            const auto self = weak.lock();
            if (self && self->busy_depth_ == 0 && gathered->holds == 0) self->gathers_.trim();
          }};
}

void Sharder::watch(ShardedWeight& weight) {
  auto& watch = watches_[&weight - model_->weights.data()];
  if (watch || showing_shares() || !weight.parameter.requires_grad()) return;
  watch = divert_gradients(weight.parameter,
                           [weak = weak_from_this(), &weight](const at::Tensor& gradient) {
                             const Lock lock;
                             if (const auto self = weak.lock())
                               self->take_gradient(weight, gradient);
                           });
}

// A backward pass that a reentrant checkpoint starts belongs to the outer one, which has used the
// weights before, to recompute.
void Sharder::follow_pass() {
  const bool running = running_backward_id() >= 0;
  if (in_pass_ && (!running || pass_.expired())) {
    drop_pass();
    pass_failed_ = true;
  }
  if (in_pass_ || !running) return;
  const Busy busy(*this);
  gathers_.end_phase(Phase::Forward);
  cut_assigned_gradients();
  reductions_.begin_pass();
  const auto token = std::make_shared<bool>();
  call_when_backward_ends([weak = weak_from_this(), token] {
    const Lock lock;
    const auto self = weak.lock();
    if (self && self->pass_.lock() == token) self->end_pass();
  });
  pass_ = token;
  in_pass_ = true;
}

void Sharder::drop_pass() {
  in_pass_ = false;
  pass_.reset();
  reductions_.discard();
  gathers_.end_phase(Phase::Backward);
}

void Sharder::take_gradient(ShardedWeight& weight, const at::Tensor& gradient) {
  if (showing_shares()) {
    fail<StateError>("a gradient arrived for ", weight.name, " inside local_shares()");
  }
  follow_pass();
  const Busy busy(*this);
  last_used_ = &weight;
  reductions_.add(weight, gradient, no_sync_depth == 0);
  if (reductions_.has_offers()) round({});
}

void Sharder::set_gradient(ShardedWeight& weight, const at::Tensor& values) {
  Engine& engine = home_.engine;
  const std::string name = weight.name + ".grad";
  const at::Tensor like = at::empty({weight.end - weight.begin},
                                    at::TensorOptions(weight.gradient_type()).device(c10::kMeta));
  const auto bytes = static_cast<std::int64_t>(like.nbytes());
  const at::Tensor gradient =
      tensor_on(bytes > 0 ? engine.make_pinned(name, TensorKind::Gradient, bytes)
                          : device_storage(engine.backend(), 0),
                like);
  if (bytes > 0) {
    const absl::Cleanup unpin = [&] { engine.unpin(block_of(gradient)->id()); };
    gradient.copy_(values);
  }
  core_->data().take_new(gradient, name, TensorKind::Gradient);
  // An empty share is not managed, but its rank must see the same norms as the others.
  set_key(gradient, true);
  Directory::get().add_gradient(*this, weight, gradient);
  weight.parameter.mutable_grad() = gradient;
}

void Sharder::cut_assigned_gradients() {
  for (ShardedWeight& weight : model_->weights) {
    const at::Tensor gradient = weight.parameter.grad();
    if (!gradient.defined() || Directory::get().gradient_of(gradient).weight == &weight) continue;
    const at::Tensor dense = gradient.layout() == c10::kStrided ? gradient : gradient.to_dense();
    set_gradient(weight, dense.numel() == weight.numel ? weight.share_of(dense) : dense);
  }
}

void Sharder::end_pass() {
  const Busy busy(*this);
  if (no_sync_depth == 0) reductions_.offer_all();
  stop({.stop = no_sync_depth == 0 ? kEndOfBackward : kEndOfUnsyncedBackward});
  reductions_.finish();
  gathers_.end_phase(Phase::Backward);
  in_pass_ = false;
}

void Sharder::end_forward() {
  follow_pass();
  if (in_pass_) return;
  const Busy busy(*this);
  stop({.stop = kEndOfForward});
  gathers_.end_phase(Phase::Forward);
}

std::vector<std::string> Sharder::meet(const std::string& doing, const std::string& note) {
  home_.engine.check_callable(doing.c_str());
  follow_pass();
  const Busy busy(*this);
  std::vector<std::string> notes;
  for (Post& post : stop({.stop = doing, .note = note})) notes.push_back(std::move(post.note));
  return notes;
}

void Sharder::meet_with_gradients(const std::string& doing) {
  follow_pass();
  const ShardedWeight* held = in_pass_ ? nullptr : reductions_.held_back();
  const std::vector<std::string> notes = meet(doing, held != nullptr ? held->name : "");
  for (std::size_t rank = 0; rank < notes.size(); ++rank) {
    if (notes[rank].empty()) continue;
    fail<StateError>("the ranks are ", doing, ", but rank ", rank, " still holds a gradient of ",
                     notes[rank], " back. Run the last backward pass outside no_sync()");
  }
}

std::vector<Sharder::Post> Sharder::round(Post own) {
  gathers_.write_back();
  own.offers = reductions_.take_offers();
  own.pass_failed = std::exchange(pass_failed_, false);
  own.last_used = last_used_ != nullptr ? last_used_ - model_->weights.data() : -1;
  std::vector<Post> posts;
  if (group_->size() == 1) {
    posts.push_back(std::move(own));
  } else {
    std::string message;
    nlohmann::json::to_msgpack(own, message);
    const std::string doing =
        own.stop.empty() && last_used_ ? "using " + last_used_->name : own.stop;
    for (const std::string& other : group_->exchange(message, doing)) {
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
    group_->give_up(text("rank ", group_->rank(), " missed a collective (", error.what(), ")"));
    throw;
  }
  return posts;
}

// The shares of the other ranks hold a part of the failed pass's gradients, so going on with only
// this rank's cleared would give a wrong sum.
void Sharder::check_passes(const std::vector<Post>& posts) {
  std::vector<int> failed;
  for (std::size_t rank = 0; rank < posts.size(); ++rank) {
    if (posts[rank].pass_failed) failed.push_back(static_cast<int>(rank));
  }
  if (failed.empty() || failed.size() == posts.size()) return;
  drop_pass();
  fail<StateError>("a backward pass failed on ", name_ranks(failed),
                   " alone. Clear the gradients on every rank, and repeat the step on all");
}

std::vector<Sharder::Post> Sharder::stop(const Post& own) {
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

void Sharder::fail_apart(const std::vector<Post>& posts) {
  std::map<std::string, std::vector<int>> ranks_by_place;
  for (std::size_t rank = 0; rank < posts.size(); ++rank) {
    const Post& post = posts[rank];
    const std::string after =
        post.last_used < 0 ? "" : text(" (last in ", model_->weights[post.last_used].name, ")");
    ranks_by_place[post.stop + after].push_back(static_cast<int>(rank));
  }
  std::vector<std::string> places;
  places.reserve(ranks_by_place.size());
  for (const auto& [place, ranks] : ranks_by_place) {
    places.push_back(text(name_ranks(ranks), ranks.size() == 1 ? " is " : " are ", place));
  }
  std::sort(places.begin(), places.end());
  drop_pass();
  fail<StateError>("the ranks have parted ways: ", absl::StrJoin(places, "; "),
                   ". All must make the same backward calls, steps, norms and writes");
}

void Sharder::show_shares(bool only_trained_change) {
  follow_pass();
  if (share_depth_ > 0) {
    only_trained_change_ = only_trained_change_ && only_trained_change;
    ++share_depth_;
    return;
  }
  const Busy busy(*this);
  for (const ShardedWeight& weight : model_->weights) {
    if (shows(weight, weight.whole)) continue;
    fail<StateError>(weight.name, " was given other memory, as by `.data =` or model.to(), while ",
                     "it was sharded. Write into it with copy_ instead");
  }
  gathers_.write_back();
  gathers_.end_phase(Phase::Forward);
  gathers_.drop_all(true);
  cut_assigned_gradients();
  for (const ShardedWeight& weight : model_->weights) {
    show(weight, weight.share);
    if (Block* block = block_of(weight.share)) block->aliases_announced = true;
  }
  only_trained_change_ = only_trained_change;
  share_depth_ = 1;
}

void Sharder::show_whole() {
  if (--share_depth_ > 0) return;
  const Busy busy(*this);
  gathers_.drop_all(only_trained_change_);
  for (ShardedWeight& weight : model_->weights) {
    if (!shows(weight, weight.share)) weight.share = weight.parameter.variable_data();
    show(weight, weight.whole);
    watch(weight);
  }
}

void Sharder::drop_chunks() {
  const Busy busy(*this);
  reductions_.discard();
  gathers_.drop_all(false);
}

at::Tensor Sharder::assemble(const ShardedWeight& weight, const at::Tensor& share) {
  meet(text("assembling ", weight.name, " as ", c10::toString(share.scalar_type())));
  const Busy busy(*this);
  const at::Tensor like = at::empty(weight.sizes, share.options().device(c10::kMeta));
  at::Tensor whole = tensor_on(plain_cpu_storage(static_cast<std::int64_t>(like.nbytes())), like);
  for (int rank = 0; rank < group_->size(); ++rank) {
    const auto [begin, end] = model_->range_of(weight, rank);
    if (begin == end) continue;
    Buffer buffer(home_, "a share on its way", TensorKind::Other,
                  (end - begin) * share.element_size());
    const at::Tensor part = buffer.elements(share.scalar_type(), Access::Write);
    if (rank == group_->rank()) part.copy_(share);
    group_->broadcast(part, rank)();
    whole.view({-1}).slice(0, begin, end).copy_(part);
    home_.engine.accounts().count_move(Place::Host, TensorKind::Other,
                                       static_cast<std::int64_t>(part.nbytes()));
  }
  return whole;
}

void Sharder::broadcast_weights(const std::vector<at::Tensor>& originals) {
  const Busy busy(*this);
  for (const Chunk& chunk : model_->chunks) {
    Buffer buffer(home_, chunk.name, TensorKind::Other, chunk.bytes);
    const at::Tensor elements = buffer.elements(chunk.type, Access::Write);
    for (const ShardedWeight* weight : chunk.weights) {
      const at::Tensor& values = originals[weight - model_->weights.data()];
      if (group_->rank() != 0) continue;
      weight->whole_in(elements).copy_(values);
      if (values.is_cpu()) {
        home_.engine.accounts().count_move(Place::Device, TensorKind::Weight,
                                           static_cast<std::int64_t>(values.nbytes()));
      }
    }
    group_->broadcast(elements, 0)();
    for (const ShardedWeight* weight : chunk.weights) {
      if (group_->rank() != 0) weight->share.copy_(weight->share_in(elements));
    }
  }
}

}  // namespace twinmem::detail
