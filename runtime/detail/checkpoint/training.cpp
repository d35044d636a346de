#include <twinmem/runtime/detail/checkpoint/loading.h>
#include <twinmem/runtime/detail/checkpoint/members.h>
#include <twinmem/runtime/detail/checkpoint/saving.h>
#include <twinmem/runtime/detail/checkpoint/training.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {

/// Takes the groups of a C++ optimizer into a checkpoint and out of one.
class SavedGroups {
 public:
  static OptimizerEntry entry(const optim::Optimizer& optimizer, int index) {
    OptimizerEntry entry{
        .index = index, .kind = "twinmem " + optimizer.class_name(), .updates = optimizer.core_};
    const std::vector<UpdateGroup> groups = optimizer.update_groups();
    entry.updates->add(groups);
    for (std::size_t i = 0; i < groups.size(); ++i) {
      entry.groups.push_back({groups[i].weights, optimizer.group_settings(i)});
    }
    return entry;
  }

  static void restore(optim::Optimizer& optimizer, int index, Restoration& restoration) {
    const OptimizerEntry own = entry(optimizer, index);
    const SavedOptimizer saved = restoration.add_optimizer(own);
    if (!saved.other_key.empty()) {
      log(LogLevel::Warning, "the checkpoint's optimizer has state under keys such as ",
          saved.other_key, ", which only Python can load");
    }
    restoration.understand([&] {
      for (std::size_t i = 0; i < saved.settings.size(); ++i) {
        restoration.on_finish(
            optimizer.read_group_settings(i, restoration.with_numbers(own, saved.settings[i])));
      }
    });
  }
};

namespace {

std::vector<Piece> state_pieces(const std::vector<ShardedState>& state, Distribution* ranks) {
  std::vector<Piece> pieces;
  for (const auto& [name, tensor, weight] : state) {
    if (!tensor.defined()) fail<InvalidArgumentError>("the state ", name, " has no tensor");
    if (weight.defined() && !ModelEntries(ranks).share_of(weight)) {
      fail<InvalidArgumentError>("the weight of the state ", name, " is not of this runtime");
    }
    pieces.push_back(
        {"state", {name}, tensor, tensor.sizes().vec(), 0, weight.defined() ? weight : tensor});
  }
  return pieces;
}

SavedMembers members_of(RuntimeCore& runtime, const Training& training) {
  SavedMembers all{.model = model_pieces(training.model)};
  for (const optim::Optimizer* optimizer : training.optimizers) {
    const OptimizerEntry entry = SavedGroups::entry(*optimizer, 0);
    for (const OptimizerEntry::Group& group : entry.groups) {
      all.stepped.insert(all.stepped.end(), group.weights.begin(), group.weights.end());
    }
  }
  const Lock lock;
  for (const auto& [name, member] : runtime.members()) all.members.push_back(model_pieces(member));
  return all;
}

}  // namespace

void save_training(RuntimeCore& runtime, Distribution* ranks, const std::filesystem::path& folder,
                   const Training& training) {
  save_checkpoint(runtime, ranks, folder, [&](Draft& draft) {
    draft.add_model(model_pieces(training.model));
    add_members(runtime, draft, members_of(runtime, training));
    for (const Piece& piece : state_pieces(training.state, ranks)) draft.add(piece);
    for (int i = 0; i < std::ssize(training.optimizers); ++i) {
      draft.add_optimizer(SavedGroups::entry(*training.optimizers[i], i));
    }
    if (!training.optimizers.empty()) draft.add_random_state();
  });
}

void load_training(RuntimeCore& runtime, Distribution* ranks, const std::filesystem::path& path,
                   const Training& training) {
  load_checkpoint(runtime, ranks, path, [&](Restoration& restoration) {
    const std::size_t count = training.optimizers.size();
    const bool resumes = count > 0 || !training.state.empty();
    restoration.add_model(model_pieces(training.model), !resumes);
    add_members(runtime, restoration, members_of(runtime, training), resumes);
    restoration.add(state_pieces(training.state, ranks));
    if (count == 0) {
      // The state may be the masters themselves, from `Adam::state`.
      if (!training.state.empty()) restoration.keep_masters();
      return;
    }
    if (const std::size_t saved = restoration.optimizer_count("optimizer"); saved != count) {
      fail<InvalidArgumentError>("the checkpoint has ", saved, " optimizers, but load was given ",
                                 count, ". Give none to load the weights alone");
    }
    for (int i = 0; i < std::ssize(training.optimizers); ++i) {
      SavedGroups::restore(*training.optimizers[i], i, restoration);
    }
    restoration.add_random_state();
  });
}

}  // namespace twinmem::detail
