#pragma once

#include <cstdint>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include <twinmem/runtime/detail/checkpoint/entries.h>
#include <twinmem/runtime/detail/checkpoint/reader.h>

// Finds the state of Adam and of twinmem's other optimizers in a checkpoint, whichever of them
// saved it.
namespace twinmem::detail {

/// Whether an optimizer of one kind can go on from the state of another, such as "twinmem
/// AdamW8bit" from "torch AdamW".
bool converts(const std::string& saved_kind, const std::string& kind);

/// Takes out of another kind's group those settings that choose an implementation. It throws for
/// one whose state cannot be converted.
void convert_settings(nlohmann::json& settings);

/// One weight's state in a checkpoint.
struct StoredState {
  /// It has no parts if the weight had no state.
  StateSource source;
  /// The place of this rank's share in the whole weight.
  std::int64_t begin = 0;
};

/// Checks what is stored under `name` in the first of `forms` that it has, and throws
/// InvalidArgumentError if that is incomplete or damaged. `keys` are those that the index lists.
StoredState find_state(CheckpointReader& reader, const std::string& section,
                       const std::string& name, const Share& share,
                       const std::vector<StateParts>& forms, const std::vector<std::string>& keys);

}  // namespace twinmem::detail
