#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace c10 {
class OperatorHandle;
}

namespace twinmem::detail {

/// What an op does to its tensor arguments, from its schema and from what schemas leave out.
struct OpInfo {
  /// It touches no values itself: a view, a query, or a composite whose parts are seen one by one.
  bool passes = false;
  /// It is one of the layers of a network, which read weights and return a new tensor.
  bool only_reads = false;
  /// It makes a tensor like its first argument, as optimizers do to create their state.
  bool makes_like = false;
  /// It is `to`, or the copy that `to` makes.
  bool converts = false;
  /// It is one of PyTorch's own, in the namespace `aten`.
  bool built_in = false;
  /// It points its first argument at another storage.
  bool rebinds = false;
  /// An assignment to the `.data` of its first argument runs it first.
  bool precedes_assignment = false;
  /// `Tensor.numpy` runs it last, before it takes the pointer.
  bool precedes_numpy = false;
  /// It treats the elements of its lists one by one, so it can run on a part of them at a time.
  bool splits = false;
  /// It returns a Work and goes on in the background.
  bool collective = false;
  /// It is a functional collective, which reads its arguments in the background and returns no
  /// Work.
  bool reads_later = false;
  /// For each argument, whether the op may write it.
  std::vector<std::uint8_t> writes;
};

/// Believes from now on what the schemas of the namespace `space` say about writes. Needs the Lock.
void trust_namespace(const std::string& space);

/// `scratch` takes the answer for an op that may be unregistered later. Needs the Lock.
const OpInfo& op_info(const c10::OperatorHandle& op, OpInfo& scratch);

}  // namespace twinmem::detail
