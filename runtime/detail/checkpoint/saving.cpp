#include <optional>

#include <absl/container/flat_hash_set.h>

#include <twinmem/runtime/detail/checkpoint/format.h>
#include <twinmem/runtime/detail/checkpoint/saving.h>
#include <twinmem/runtime/detail/checkpoint/stages.h>
#include <twinmem/runtime/detail/checkpoint/writer.h>
#include <twinmem/runtime/detail/torch/random_state.h>

namespace twinmem::detail {
namespace {

using nlohmann::json;

void merge(json& into, const json& more) {
  if (into.is_object() && more.is_object()) {
    for (const auto& [key, value] : more.items()) merge(into[key], value);
  } else if (into.is_array() && more.is_array()) {
    into.insert(into.end(), more.begin(), more.end());
  } else if (into.is_null()) {
    into = more;
  }
}

/// The ranks describe the same optimizers, each with the state of other weights. All other lists,
/// such as that of the random states, are appended.
void merge_rank(json& whole, json more) {
  for (const char* list : {"optimizers", "companions"}) {
    if (!more.contains(list)) continue;
    if (whole[list].size() != more[list].size()) {
      fail<StateError>("the ranks must save the same optimizers, but one has ", whole[list].size(),
                       " and another ", more[list].size());
    }
    for (std::size_t i = 0; i < more[list].size(); ++i) merge(whole[list][i], more[list][i]);
    more.erase(list);
  }
  merge(whole, more);
}

}  // namespace

void Draft::add_model(const std::vector<Piece>& pieces) {
  model_.add(pieces);
  for (const Piece& piece : pieces) add(piece);
}

bool Draft::writes(const at::Tensor& weight) const {
  const std::optional<Share> share = model_.share_of(weight);
  return share ? share->end > share->begin : rank() == 0;
}

bool Draft::describes(const at::Tensor& weight) const {
  return writes(weight) && model_.share_of(weight).value_or(Share{}).begin == 0;
}

void Draft::add(const Piece& piece) {
  const Piece placed = model_.placed(piece);
  if (!piece.follows.defined() || writes(piece.follows)) pieces_.push_back(placed);
}

void Draft::describe(const std::string& pointer, const std::string& json) {
  merge(description_[json::json_pointer(pointer)], parse_description(json));
}

void Draft::add_random_state() {
  json pairs = json::array();
  for (const auto& [key, device] : random_devices(device_)) {
    const std::string name = text("random.", rank(), ".", key);
    const at::Tensor state = random_state(device);
    add({kExtraSection, {name}, state, state.sizes().vec()});
    pairs.push_back(json::array({key, {{"tensor", name}, {"on_gpu", false}}}));
  }
  description_["random"].push_back({{"dict", pairs}});
}

std::vector<std::vector<std::string>> Draft::add_optimizer(const OptimizerEntry& optimizer) {
  WeightNames names = model_.name_weights(optimizer);
  for (const Piece& outsider : names.outsiders) add(outsider);
  json own = {{"state", json::object()}};
  if (rank() == 0) {
    own["kind"] = optimizer.kind;
    own["extra"] =
        optimizer.updates ? json::parse(progress_to_json(*optimizer.updates)) : json::object();
    own["groups"] = json::array();
    for (std::size_t i = 0; i < optimizer.groups.size(); ++i) {
      own["groups"].push_back({{"weights", names.by_group[i]},
                               {"options", parse_description(optimizer.groups[i].settings)}});
    }
  }
  description_[json::json_pointer(optimizer.pointer())] = std::move(own);
  absl::flat_hash_set<TensorKey> seen;
  for (std::size_t i = 0; optimizer.updates && i < optimizer.groups.size(); ++i) {
    for (std::size_t j = 0; j < names.by_group[i].size(); ++j) {
      const at::Tensor& weight = optimizer.groups[i].weights[j];
      if (seen.insert(key_of(weight)).second) add_state(optimizer, weight, names.by_group[i][j]);
    }
  }
  return std::move(names.by_group);
}

void Draft::add_state(const OptimizerEntry& optimizer, const at::Tensor& weight,
                      const std::string& name) {
  const WeightState state = optimizer.updates->state(weight);
  if (state.parts.empty() || !writes(weight)) return;
  json pairs = json::array({json::array({"step", state.step})});
  for (const StatePart& part : optimizer.updates->parts(weight)) {
    const at::Tensor values = state.find(part.key);
    if (!values.defined()) continue;
    if (values.sizes() != shape_of(part, weight.sizes())) {
      // The weight has been resized since. An optimizer that is out of use must not stop a save.
      const std::string own = text(name, ".", part.key);
      add({optimizer.section(), {own}, values, values.sizes().vec()});
      pairs.push_back(json::array({part.key, {{"tensor", own}, {"on_gpu", values.is_cuda()}}}));
      continue;
    }
    pieces_.push_back(model_.state_piece(optimizer, weight, name, part, values));
    pairs.push_back(json::array({part.key, {{"per_element", pieces_.back().names[0]}}}));
  }
  if (describes(weight))
    description_[json::json_pointer(optimizer.pointer())]["state"][name] = pairs;
}

void save_checkpoint(RuntimeCore& runtime, Distribution* ranks, const std::filesystem::path& folder,
                     absl::FunctionRef<void(Draft&)> fill) {
  const std::shared_ptr<void> no_step = runtime.guard("save");
  Stages stages(ranks, "saving a checkpoint");
  Draft draft(ranks, runtime.engine().device().torch_device());
  std::optional<CheckpointWriter> writer;
  const std::string id =
      stages.collect([&] { return draft.rank() == 0 ? writer.emplace(folder).id() : ""; }).front();
  const std::vector<std::string> indexes = stages.collect([&] {
    fill(draft);
    runtime.quiesce("save");
    Index index = CheckpointWriter::write(folder, id, draft.rank(), draft.pieces());
    index.extra = draft.description().dump();
    return index.dump();
  });
  stages.run([&] {
    if (!writer) return;
    Index whole = Index::parse(indexes.front(), "rank 0's index");
    json description = json::parse(whole.extra);
    for (std::size_t rank = 1; rank < indexes.size(); ++rank) {
      const Index other = Index::parse(indexes[rank], text("rank ", rank, "'s index"));
      whole.merge(other);
      merge_rank(description, json::parse(other.extra));
    }
    whole.extra = description.dump();
    writer->commit(std::move(whole));
  });
}

}  // namespace twinmem::detail
