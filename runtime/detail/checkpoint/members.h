#pragma once

#include <string>
#include <vector>

#include <twinmem/runtime/detail/checkpoint/loading.h>
#include <twinmem/runtime/detail/checkpoint/saving.h>

// A *member* is a further module, or a list of loose tensors, that has joined a runtime under a
// name. A checkpoint has those that train, in a section of their own, so that the model's section
// still loads into the model alone.
namespace twinmem::detail {

inline constexpr const char* kMemberSection = "members";

struct SavedMembers {
  /// The model's own pieces. A member leaves out the tensors that it shares with the model.
  std::vector<Piece> model;
  /// The pieces of each member. Their names start with the member's name and a dot.
  std::vector<std::vector<Piece>> members;
  /// The weights of the optimizers.
  std::vector<at::Tensor> stepped;
};

/// Adds each member that an optimizer steps, or that has been written since it joined.
TWINMEM_API void add_members(RuntimeCore& runtime, Draft& draft, const SavedMembers& all);
/// Adds each member that the checkpoint has. With `resumes`, it throws if the checkpoint lacks a
/// member that trains, or has one that the runtime lacks.
TWINMEM_API void add_members(RuntimeCore& runtime, Restoration& restoration,
                             const SavedMembers& all, bool resumes);

}  // namespace twinmem::detail
