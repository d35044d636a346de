#include <algorithm>

#include <absl/cleanup/cleanup.h>
#include <c10/core/GradMode.h>

#include <twinmem/runtime/detail/activations/activations.h>
#include <twinmem/runtime/detail/activations/op_watch.h>
#include <twinmem/runtime/detail/model/assignments.h>
#include <twinmem/runtime/detail/model/logits.h>
#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/model/restore.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/runtime/detail/torch/collectives.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

constexpr std::int64_t kMostBatchBytes = std::int64_t{512} << 20;

thread_local RuntimeCore* adopter = nullptr;

}  // namespace

std::int64_t batch_bytes_under(const PlacementLimits& limits) {
  return std::min({kMostBatchBytes, limits.model_data_bytes / 8, limits.capacity_bytes / 32});
}

std::shared_ptr<RuntimeCore> RuntimeCore::create(std::shared_ptr<Engine> engine,
                                                 ActivationMode activations) {
  const Lock lock;
  return {new RuntimeCore(std::move(engine), activations), DeleteWhenIdle()};
}

RuntimeCore::RuntimeCore(std::shared_ptr<Engine> engine, ActivationMode activations)
    : engine_(std::move(engine)),
      data_(*engine_),
      units_(std::make_shared<Units>(engine_->device())),
      activations_(activations == ActivationMode::Auto ? Activations::create(*engine_) : nullptr) {
  engine_->add_client(units_);
  add_open_runtime(*this);
}

RuntimeCore::~RuntimeCore() {
  abandon();
}

void RuntimeCore::check_open(const char* operation) const {
  const Lock lock;
  if (!closed_) engine_->check_callable(operation);
  // Asked again, since another thread may have closed it while this one waited for its turn.
  if (closed_) fail<StateError>(operation, " is not possible: the runtime is closed");
}

void RuntimeCore::take_model(const ModelTensors& model, bool has_own_views) {
  {
    const Lock lock;
    install_interception();
    data_.check(model);
    if (!has_own_views) warn_of_earlier_views(model, engine_->backend().torch_device());
  }
  try {
    const Lock lock;
    take_checked(model);
    logits_advice_ = std::make_shared<LogitsAdvice>(model.weights);
    engine_->add_client(logits_advice_);
  } catch (const std::exception&) {
    close();
    throw;
  }
}

void RuntimeCore::take_more(const ModelTensors& more) {
  const Lock lock;
  check_open("managing more tensors");
  ModelTensors fresh = more;
  for (auto* list : {&fresh.weights, &fresh.buffers}) {
    std::erase_if(*list, [this, is_buffer = list == &fresh.buffers](const NamedTensor& each) {
      if (!each.tensor.defined() || each.tensor.is_meta()) return false;
      return data_.holds(each.tensor) || gatherer_of(each.tensor) ||
             (is_buffer && !data_.taken_as(each.tensor).empty());
    });
  }
  data_.check(fresh);
  warn_of_earlier_views(fresh, engine_->backend().torch_device());
  try {
    take_checked(fresh);
  } catch (const std::exception&) {
    give_up_filling();
    throw;
  }
}

void RuntimeCore::take_checked(const ModelTensors& model) {
  data_.take_weights(model.weights);
  data_.take_buffers(model.buffers);
  for (const NamedTensor& weight : model.weights) {
    take_weights({weight.tensor});
    weight_bytes_ += static_cast<std::int64_t>(weight.tensor.nbytes());
  }
}

void RuntimeCore::give_up_filling() {
  const Lock lock;
  data_.end_loading(false);
}

void RuntimeCore::watch_changes(const std::vector<at::Tensor>& tensors) {
  const Lock lock;
  for (const at::Tensor& tensor : tensors) changes_.watch(tensor);
}

void RuntimeCore::check_member_name(const std::string& name) {
  if (!name.empty() && name.find('.') == std::string::npos) return;
  fail<InvalidArgumentError>("name must be a word without dots, such as \"teacher\", not \"", name,
                             "\"");
}

void RuntimeCore::remember(const std::vector<at::Tensor>& tensors) {
  const Lock lock;
  if (closed_) return;
  for (const at::Tensor& tensor : tensors) data_.remember(tensor, data_.name_of(tensor));
}

void RuntimeCore::check_room_beside_files() {
  const Lock lock;
  if (!engine_->has_disk()) return;
  data_.count_stored();
  const Growth stored = data_.stored(training_growth_.has_value());
  Growth growth = training_growth_.value_or(stored);
  growth.stored_bytes = stored.stored_bytes;
  engine_->check_total(growth);
}

void RuntimeCore::mark_filled() {
  const Lock lock;
  training_growth_.reset();
  data_.end_loading(true);
}

void RuntimeCore::check_training(const Growth& growth, std::int64_t op_bytes,
                                 const at::Tensor& weight) {
  const Lock lock;
  check_open("manage_optimizer");
  const std::int64_t needed = op_bytes + engine_->usage().fixed_bytes;
  engine_->check_limit(needed, text("one op of the optimizer needs ", format_bytes(needed),
                                    " to update ", data_.name_of(weight)));
  Growth beside_files = growth;
  beside_files.stored_bytes = data_.stored(true).stored_bytes;
  engine_->check_total(beside_files);
  if (data_.loading()) training_growth_ = growth;
  engine_->expect_growth(growth.bytes);
}

void RuntimeCore::watch_gradient(const at::Tensor& weight, const std::string& weight_name) {
  set_gradient_callback(weight, [self = weak_from_this(), name = weight_name + ".grad"](
                                    const at::Tensor& owner, bool is_new) {
    const Lock lock;
    const auto core = self.lock();
    if (core && !core->closed_) core->note_gradient(owner, name, is_new);
  });
}

void RuntimeCore::note_gradient(const at::Tensor& weight, const std::string& name, bool is_new) {
  ++gradients_arrived_;
  // twinmem's own optimizers write a weight with no op.
  changes_.note_write(weight);
  if (!is_new) {
    data_.take(weight.grad(), name, TensorKind::Gradient);
  } else if (!data_.holds(weight.grad())) {
    data_.take_new(weight.grad(), name, TensorKind::Gradient);
  }
  clients_.each([&](RuntimeClient& client) { client.gradient_arrived(weight); });
}

void RuntimeCore::take_local_gradient(const at::Tensor& weight, const at::Tensor& gradient,
                                      bool is_new) {
  const Lock lock;
  if (closed_) return;
  weight.mutable_grad() = gradient;
  const absl::Cleanup forget = [&] { weight.mutable_grad().reset(); };
  note_gradient(weight, data_.name_of(weight) + ".grad", is_new);
}

void RuntimeCore::take_weights(const std::vector<at::Tensor>& weights,
                               const std::function<std::string(std::size_t)>& name_at) {
  const Lock lock;
  if (closed_) return;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const at::Tensor& weight = weights[i];
    if (gatherer_of(weight)) continue;
    // As in plain PyTorch, a weight that the user put on another device stays there.
    if (weight.device() != engine_->backend().torch_device()) continue;
    const auto name = [&] {
      std::string known = data_.name_of(weight);
      if (known.empty() && name_at) known = name_at(i);
      return known.empty() ? "a parameter outside the model" : known;
    };
    if (!data_.holds(weight)) {
      const Managed found = locate(weight);
      // Another runtime manages this weight, and goes on doing so.
      if (found && found.engine != engine_.get() && data_.name_of(weight).empty()) continue;
      data_.take(weight, name(), TensorKind::Weight);
    }
    if (!weight.requires_grad() || !weight.is_leaf()) continue;
    if (!has_gradient_callback(weight)) watch_gradient(weight, name());
    if (trains_here() && weight.grad().defined() && !data_.holds(weight.grad())) {
      data_.take(weight.grad(), name() + ".grad", TensorKind::Gradient);
    }
  }
}

void RuntimeCore::take_state(const at::Tensor& weight, const std::string& key,
                             const at::Tensor& state, bool is_new) {
  const Lock lock;
  if (closed_ || data_.holds(state) || weight.device() != engine_->backend().torch_device()) return;
  const std::string name = text(data_.name_of(weight), ".", key);
  if (is_new && state.has_storage() && holder_count(state) == 1) {
    data_.take_new(state, name, TensorKind::OptimizerState);
  } else if (!is_new || state.device() == weight.device()) {
    data_.take(state, name, TensorKind::OptimizerState);
  }
}

void RuntimeCore::place_state(const at::Tensor& weight, const std::string& key,
                              const at::Tensor& state) {
  const Lock lock;
  check_open("loading optimizer state");
  data_.take_apart(state, text(data_.name_of(weight), ".", key), TensorKind::OptimizerState);
}

bool RuntimeCore::holds(const at::Tensor& tensor) const {
  const Lock lock;
  return data_.holds(tensor);
}

std::string RuntimeCore::taken_as(const at::Tensor& tensor) const {
  const Lock lock;
  return data_.taken_as(tensor);
}

std::shared_ptr<Units::Call> RuntimeCore::enter_unit(std::vector<at::Tensor> tensors,
                                                     std::string name) {
  const Lock lock;
  check_open("running a managed module");
  // Refuse it even if an enclosing `use` pins the weights, since backward would run outside that.
  if (engine_->backend().capturing()) {
    engine_->refuse_capture(tensors.empty() ? "a managed model" : data_.name_of(tensors.front()));
  }
  if (!training_now()) {
    engine_->begin_call(c10::GradMode::is_enabled() ? PassKind::Training : PassKind::Inference,
                        name);
  }
  std::shared_ptr<void> scope = activations_ ? activations_->enter(std::move(name)) : nullptr;
  auto call = std::make_shared<Units::Call>(units_->enter(std::move(tensors)));
  call->activation_scope = std::move(scope);
  return call;
}

std::shared_ptr<void> RuntimeCore::place_activations() {
  const Lock lock;
  check_open("place_activations");
  return enter_unit({}, "");
}

void RuntimeCore::before_weights_change() {
  const Lock lock;
  if (activations_) activations_->before_weights_change();
}

void RuntimeCore::stress_activations() {
  const Lock lock;
  if (activations_) activations_->stress();
}

void RuntimeCore::leave_unit(Units::Call& call, const std::vector<at::Tensor>& outputs,
                             bool pin_backward) {
  const Lock lock;
  units_->leave(std::exchange(call, {}), outputs, pin_backward);
}

std::shared_ptr<void> RuntimeCore::use(const std::vector<at::Tensor>& tensors, bool write) {
  const Lock lock;
  check_open("use");
  if (write) std::ranges::for_each(tensors, before_writing);
  auto pins = std::make_shared<Pins>();
  add_uses(*pins, tensors, write ? Access::Write : Access::Read);
  pins->acquire();
  return pins;
}

std::shared_ptr<void> RuntimeCore::begin_step(bool adopt) {
  struct Step {
    std::shared_ptr<RuntimeCore> core;
    std::shared_ptr<void> guard;
    std::shared_ptr<void> device_scope;
    RuntimeCore* outer = adopter;
    ~Step() { adopter = outer; }
  };
  const Lock lock;
  auto step = std::make_shared<Step>();
  step->guard = guard_step();
  step->core = shared_from_this();
  step->device_scope = engine_->device().scope();
  adopter = adopt ? this : nullptr;
  return step;
}

std::shared_ptr<void> RuntimeCore::guard_step() {
  const Lock lock;
  check_open("step");
  std::shared_ptr<void> held = gate_.enter(Gate::Work::Step, "step");
  check_open("step");
  trainer_ = std::this_thread::get_id();
  before_weights_change();
  if (held.use_count() == 1) engine_->begin_call(PassKind::Step);
  return held;
}

std::shared_ptr<void> RuntimeCore::guard(const char* operation) {
  const Lock lock;
  check_open(operation);
  std::shared_ptr<void> held = gate_.enter(Gate::Work::Other, operation);
  check_open(operation);
  return held;
}

bool RuntimeCore::trains_here() const {
  const Lock lock;
  return trainer_ == std::this_thread::get_id();
}

bool RuntimeCore::training_now() const {
  const Lock lock;
  if (gate_.held_for(Gate::Work::Other)) return false;
  return gate_.held_for(Gate::Work::Step) || units_->inside_forward() || running_backward_id() >= 0;
}

bool RuntimeCore::has_room(std::int64_t bytes) const {
  const Lock lock;
  return engine_->has_room(bytes);
}

std::int64_t RuntimeCore::gradients_arrived() const {
  const Lock lock;
  return gradients_arrived_;
}

bool RuntimeCore::adopting() {
  // A closure runs forward and backward inside the step, and what they make is no optimizer state.
  return adopter != nullptr && !c10::GradMode::is_enabled() && running_backward_id() < 0;
}

void RuntimeCore::adopt_made(const at::Tensor& source, const at::Tensor& made, TensorKind kind) {
  const Lock lock;
  ModelData& data = adopter->data_;
  if (!made.defined() || made.dim() == 0 || !data.holds(source) || locate(made)) return;
  data.take_new(made, data.name_of(source) + (kind == TensorKind::Other ? ".temporary" : ".state"),
                kind);
}

std::int64_t RuntimeCore::batch_bytes() const {
  const Lock lock;
  // Make several batches even without a limit, so that a policy can still keep little resident.
  return std::min(batch_bytes_under(engine_->limits()), weight_bytes_ / 2);
}

void RuntimeCore::end_iteration() {
  const Lock lock;
  check_open("end_iteration");
  trainer_ = std::this_thread::get_id();
  release_finished_collectives();
  data_.review_views();
  engine_->end_iteration();
  if (activations_) activations_->end_iteration(engine_->statistics().history().back().steady);
}

void RuntimeCore::settle() {
  const Lock lock;
  if (closed_) return;
  engine_->await_turn();
  clients_.each([](RuntimeClient& client) { client.settle(); });
}

void RuntimeCore::quiesce(const char* operation) {
  const Lock lock;
  check_open(operation);
  settle();
  engine_->device().synchronize();
  release_finished_collectives();
}

void RuntimeCore::suspend() {
  const Lock lock;
  quiesce("suspend");
  engine_->evict_all();
  engine_->device().synchronize();
}

void RuntimeCore::close() {
  std::vector<at::Tensor> tensors;
  std::shared_ptr<void> held;
  {
    const Lock lock;
    if (closed_) return;
    engine_->check_callable("close");
    held = gate_.enter(Gate::Work::Other, "close");
    if (closed_) return;
    settle();
    clients_.each([this](RuntimeClient& client) { client.leave(*this); });
    data_.end_loading(false);
    release_finished_collectives();
    units_->release_spare_pins();
    if (engine_->usage().pinned_bytes > 0) {
      fail<StateError>(
          "close is not possible while tensors are in use. Leave every use() and wait ",
          "for every collective first");
    }
    engine_->lift_cap();
    if (activations_) activations_->give_all_back();
    tensors = data_.tensors();
  }
  // A gradient that was never taken, such as a sparse one, must follow its weight too.
  std::vector<at::Tensor> loose;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.requires_grad() && tensor.is_leaf() && tensor.grad().defined())
      loose.push_back(tensor.grad());
  }
  for (const at::Tensor& gradient : loose) {
    if (!gradient.key_set().has(kKey)) tensors.push_back(gradient);
  }
  restore_tensors(*engine_, tensors, data_.origin());
  abandon();
}

void RuntimeCore::abandon() {
  const Lock lock;
  engine_->await_turn();
  if (std::exchange(closed_, true)) return;
  clients_.each([this](RuntimeClient& client) { client.leave(*this); });
  clients_.clear();
  if (activations_) std::exchange(activations_, nullptr)->leave();
  remove_open_runtime(*this);
  for (const at::Tensor& tensor : data_.tensors()) set_gradient_callback(tensor, nullptr);
  data_.forget_tensors();
  changes_ = {};
  members_.clear();
  adopt_assigned();
  engine_->shut_down();
}

bool RuntimeCore::closed() const {
  const Lock lock;
  return closed_;
}

}  // namespace twinmem::detail
