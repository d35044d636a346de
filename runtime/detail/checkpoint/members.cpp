#include <algorithm>
#include <set>

#include <absl/container/flat_hash_set.h>

#include <twinmem/runtime/detail/checkpoint/members.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

struct MemberPieces {
  std::vector<Piece> pieces;
  bool trains = false;
};

/// A tensor that several members share belongs to the first.
std::vector<MemberPieces> own_pieces(RuntimeCore& runtime, const SavedMembers& all) {
  absl::flat_hash_set<TensorKey> stepped;
  for (const at::Tensor& weight : all.stepped) stepped.insert(key_of(weight));
  absl::flat_hash_set<TensorKey> seen;
  for (const Piece& piece : all.model) seen.insert(key_of(piece.values));
  std::vector<MemberPieces> members;
  const Lock lock;
  for (const std::vector<Piece>& pieces : all.members) {
    MemberPieces& member = members.emplace_back();
    for (const Piece& piece : pieces) {
      if (!seen.insert(key_of(piece.values)).second) continue;
      member.pieces.emplace_back(piece).section = kMemberSection;
      member.trains = member.trains || stepped.contains(key_of(piece.follows)) ||
                      runtime.changes().changed(piece.values);
    }
  }
  return members;
}

std::string member_of(const std::string& tensor_name) {
  return tensor_name.substr(0, tensor_name.find('.'));
}

}  // namespace

void add_members(RuntimeCore& runtime, Draft& draft, const SavedMembers& all) {
  for (const MemberPieces& member : own_pieces(runtime, all)) {
    if (member.trains) draft.add_model(member.pieces);
  }
}

void add_members(RuntimeCore& runtime, Restoration& restoration, const SavedMembers& all,
                 bool resumes) {
  const CheckpointReader& reader = restoration.reader();
  std::set<std::string> unused;
  if (const auto section = reader.index().sections.find(kMemberSection);
      section != reader.index().sections.end()) {
    for (const auto& [name, tensor] : section->second) unused.insert(name);
  }
  std::vector<Piece> stored;
  for (const auto& [pieces, trains] : own_pieces(runtime, all)) {
    if (pieces.empty()) continue;
    const std::string name = member_of(pieces[0].names.at(0));
    const auto is_own = [&](const std::string& each) { return member_of(each) == name; };
    if (std::ranges::none_of(unused, is_own)) {
      if (!trains || !resumes) continue;
      fail<InvalidArgumentError>(reader.origin(), " lacks ", name, ", which trains. Manage it ",
                                 "after the load, or load the weights alone");
    }
    for (const Piece& piece : pieces) {
      for (const std::string& each : piece.names) unused.erase(each);
      stored.push_back(piece);
    }
    if (const auto left = std::ranges::find_if(unused, is_own); left != unused.end()) {
      fail<InvalidArgumentError>(reader.origin(), " has ", *left, ", which ", name,
                                 " lacks. Build it as it was when it was saved");
    }
  }
  if (resumes && !unused.empty()) {
    fail<InvalidArgumentError>(reader.origin(), " has ", member_of(*unused.begin()),
                               ", which the runtime lacks. Pass it to manage_module or ",
                               "manage_tensors before the load, or load the weights alone");
  }
  restoration.add_model(stored, !resumes);
  restoration.on_finish([&runtime, stored] {
    const Lock lock;
    for (const Piece& piece : stored) runtime.changes().note_write(piece.values);
  });
}

}  // namespace twinmem::detail
