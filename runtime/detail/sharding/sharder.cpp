#include <ATen/ops/empty.h>
#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/detail/sharding/sharded_ops.h>
#include <twinmem/runtime/detail/sharding/sharder.h>
#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

/// `is_alias_of` would ask a sealed storage for its pointer.
bool shows(const ShardedWeight& weight, const at::Tensor& values) {
  return storage_key(weight.parameter) == storage_key(values);
}

void show(const ShardedWeight& weight, const at::Tensor& values) {
  // set_data runs an op, which would pass for a use and bring a deferred update forward.
  const WithoutKeys unseen(kKey);
  weight.parameter.set_data(values);
}

}  // namespace

/// Marks the sharder's own work. Making room during it can drop a token of `gather`, and that must
/// not free a chunk which the work is using.
class Sharder::Busy {
 public:
  explicit Busy(Sharder& sharder) : sharder_(sharder) {
    sharder_.home_.engine.await_turn();
    ++sharder_.busy_depth_;
  }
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
                                         const Options& options) {
  std::shared_ptr<Sharder> made(
      new Sharder(std::move(core), std::move(group), std::move(model), options), DeleteWhenIdle());
  made->core_->set_distribution(made);
  made->core_->engine().add_client(made);
  for (ShardedWeight& weight : made->model_->weights) made->watch(weight);
  return made;
}

Sharder::Sharder(std::shared_ptr<RuntimeCore> core, std::unique_ptr<RankGroup> group,
                 std::unique_ptr<ShardedWeights> model, const Options& options)
    : core_(std::move(core)),
      group_(std::move(group)),
      model_(std::move(model)),
      home_(core_->engine(), *group_),
      gathers_(home_, *model_, options.keep_gathered, options.window_bytes),
      reductions_(home_, *model_, [this](ShardedWeight& weight) { return new_gradient(weight); }),
      rounds_(home_, *model_, gathers_, reductions_, options.same_path, [this] { drop_pass(); }),
      watches_(model_->weights.size()) {
  group_->set_engine(home_.engine);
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
    directory_.add_whole(weight);
  }
}

void Sharder::release_spare_pins() {
  const Busy busy(*this);
  gathers_.release_pins();
  reductions_.release_pins();
}

std::optional<Share> Sharder::share_of(const at::Tensor& parameter) const {
  const ShardedWeight* weight = model_->find(parameter);
  if (weight == nullptr) return std::nullopt;
  return Share{weight->sizes, weight->begin, weight->end, weight->granule};
}

bool Sharder::concerns(const OpCall& call) const {
  if (OwnOps::active()) return false;
  bool found = false;
  for (const c10::IValue& argument : call.arguments()) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      found = found || gathers(tensor) || directory_.gradient_of(tensor) != nullptr;
    });
  }
  return found;
}

void Sharder::run_op(const OpCall& call, c10::function_ref<void()> run_locally) {
  run_sharded_op(call, run_locally);
}

void Sharder::sum_over_ranks(const at::Tensor& values) {
  const Lock lock;
  // Inside a step the ranks have just met.
  if (!rounds_.on_same_path() || !showing_shares() || !only_trained_change_) {
    meet(text("summing ", values.numel(), " numbers"));
  }
  const Busy busy(*this);
  const at::Tensor sum = values.clone(c10::MemoryFormat::Contiguous);
  group_->all_reduce(sum)();
  values.copy_(sum);
}

std::shared_ptr<void> Sharder::meet_on_shares(const std::string& doing) {
  const Lock lock;
  meet(doing);
  return show_shares(false);
}

std::vector<std::string> Sharder::all_gather(const std::string& text) {
  const Lock lock;
  const Busy busy(*this);
  return group_->all_gather_text(text);
}

std::shared_ptr<void> Sharder::gather(const at::Tensor& tensor, Access access) {
  home_.engine.check_callable("using a sharded weight");
  ShardedWeight& weight = *directory_.whole_of(tensor);
  const bool users = busy_depth_ == 0;
  if (users) {
    rounds_.note_use(weight);
    watch(weight);
    follow_pass();
    if (gathers_.restart_due()) {
      const Busy busy(*this);
      gathers_.restart_if_due();
    }
  }
  if (users ? !gathers_.current(weight.chunk) : !gathers_.whole(weight.chunk)) {
    const Busy busy(*this);
    group_->check_intact();
    try {
      gathers_.write_back();
      std::vector<int> wanted =
          gathers_.prepare(weight.chunk, in_pass_ ? Phase::Backward : Phase::Forward);
      if (!wanted.empty()) rounds_.request(std::move(wanted));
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

// Notices that a backward pass has begun, or that the last one failed. A reentrant checkpoint
// starts a pass inside another. That inner pass counts as a part of the outer one, which was
// noticed first because it used the weights to recompute.
void Sharder::follow_pass() {
  home_.engine.await_turn();
  const bool running = running_backward_id() >= 0;
  if (in_pass_ && (!running || pass_.expired())) {
    drop_pass();
    rounds_.note_failed_pass();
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
  gathers_.plan_restart();
}

void Sharder::take_gradient(ShardedWeight& weight, const at::Tensor& gradient) {
  if (showing_shares()) {
    fail<StateError>("a gradient arrived for ", weight.name, " inside local_shares()");
  }
  follow_pass();
  const Busy busy(*this);
  rounds_.note_use(weight);
  reductions_.add(weight, gradient, no_sync_depth_ == 0);
  if (reductions_.has_offers()) rounds_.request({});
}

at::Tensor Sharder::new_gradient(ShardedWeight& weight) {
  Engine& engine = home_.engine;
  const std::string name = weight.name + ".grad";
  const at::Tensor like = at::empty({weight.end - weight.begin},
                                    at::TensorOptions(weight.gradient_type()).device(c10::kMeta));
  const auto bytes = static_cast<std::int64_t>(like.nbytes());
  at::Tensor gradient;
  if (bytes > 0) {
    const TensorId id = engine.make_pinned(name, TensorKind::Gradient, bytes);
    const absl::Cleanup unpin = [&] { engine.unpin(id); };
    gradient = tensor_on(engine.make_storage(id), like);
  } else {
    gradient = tensor_on(device_storage(engine.backend(), 0), like);
  }
  core_->data().take_new(gradient, name, TensorKind::Gradient);
  // An empty share is not managed, but its rank must see the same norms as the others.
  set_key(gradient, true);
  directory_.add_gradient(weight, gradient);
  return gradient;
}

void Sharder::cut_assigned_gradients() {
  for (ShardedWeight& weight : model_->weights) {
    const at::Tensor gradient = weight.parameter.grad();
    if (!gradient.defined() || directory_.gradient_of(gradient) == &weight) continue;
    const at::Tensor dense = gradient.layout() == c10::kStrided ? gradient : gradient.to_dense();
    const at::Tensor values = dense.numel() == weight.numel ? weight.share_of(dense) : dense;
    const at::Tensor share = new_gradient(weight);
    if (share.numel() > 0) share.copy_(values);
    weight.parameter.mutable_grad() = share;
  }
}

void Sharder::end_pass() {
  const Busy busy(*this);
  if (no_sync_depth_ == 0) reductions_.offer_all();
  rounds_.end_backward(no_sync_depth_ == 0);
  reductions_.finish();
  gathers_.end_phase(Phase::Backward);
  in_pass_ = false;
}

void Sharder::end_forward() {
  follow_pass();
  if (in_pass_) return;
  const Busy busy(*this);
  rounds_.end_forward();
  gathers_.end_phase(Phase::Forward);
}

std::vector<std::string> Sharder::meet(const std::string& doing, const std::string& note) {
  home_.engine.check_callable(doing.c_str());
  follow_pass();
  const Busy busy(*this);
  return rounds_.meet(doing, note);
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

/// A token that calls `undo` with the sharder when it is dropped, unless the sharder has gone.
template <typename Undo>
std::shared_ptr<void> Sharder::until_dropped(Undo undo) {
  return {this, [weak = weak_from_this(), undo](void* /*sharder*/) {
            const Lock lock;
            if (const auto self = weak.lock()) undo(*self);
          }};
}

std::shared_ptr<void> Sharder::hold_gradients_back() {
  ++no_sync_depth_;
  return until_dropped([](Sharder& self) { --self.no_sync_depth_; });
}

void Sharder::forget_gradient(const ShardedWeight& weight) {
  const Busy busy(*this);
  reductions_.forget(weight);
}

bool Sharder::holds_gradients_back() {
  const Busy busy(*this);
  return !in_pass_ && reductions_.held_back() != nullptr;
}

std::shared_ptr<void> Sharder::show_shares(bool only_trained_change) {
  follow_pass();
  const auto token = [this] {
    ++share_depth_;
    return until_dropped([](Sharder& self) { self.show_whole(); });
  };
  if (share_depth_ > 0) {
    only_trained_change_ = only_trained_change_ && only_trained_change;
    return token();
  }
  const Busy busy(*this);
  for (const ShardedWeight& weight : model_->weights) {
    if (shows(weight, weight.whole)) continue;
    fail<StateError>(
        weight.name, " was given other memory, as by `.data =` or model.to(), while ",
        "it was sharded. Write into it with copy_ instead. A Trainer cannot take a model ",
        "that twinmem shards: leave process_group out, and use managed_trainer");
  }
  gathers_.write_back();
  gathers_.end_phase(Phase::Forward);
  gathers_.drop_all(true);
  cut_assigned_gradients();
  for (const ShardedWeight& weight : model_->weights) show(weight, weight.share);
  only_trained_change_ = only_trained_change;
  return token();
}

void Sharder::show_whole() {
  if (--share_depth_ > 0 || core_->closed()) return;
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
    home_.engine.copy_across(Place::Host, TensorKind::Other, whole.view({-1}).slice(0, begin, end),
                             part);
  }
  return whole;
}

void Sharder::broadcast_weights(const std::vector<at::Tensor>& originals) {
  const Busy busy(*this);
  const auto original = [&](const ShardedWeight* weight) -> const at::Tensor& {
    return originals[weight - model_->weights.data()];
  };
  for (const Chunk& chunk : model_->chunks) {
    std::vector<ShardedWeight*> filled = chunk.weights;
    std::erase_if(filled, [&](const ShardedWeight* weight) { return original(weight).is_meta(); });
    if (filled.empty()) continue;
    Buffer buffer(home_, chunk.name, TensorKind::Other, chunk.bytes);
    const at::Tensor elements = buffer.elements(chunk.type, Access::Write);
    for (const ShardedWeight* weight : filled) {
      if (group_->rank() != 0) continue;
      home_.engine.copy_across(Place::Device, TensorKind::Weight, weight->whole_in(elements),
                               original(weight));
    }
    group_->broadcast(elements, 0)();
    for (const ShardedWeight* weight : filled) {
      if (group_->rank() != 0) weight->share.copy_(weight->share_in(elements));
    }
  }
}

}  // namespace twinmem::detail
