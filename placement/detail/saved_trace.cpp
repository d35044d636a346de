#include <map>

#include <twinmem/placement/detail/saved_trace.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {
namespace {

constexpr TensorId kUnmatched = -1;

/// For each saved tensor, the id that has its name and kind. Namesakes are matched in order.
std::vector<TensorId> match(const Residency& residency, const Trace& saved,
                            const std::string& source) {
  std::multimap<std::pair<std::string_view, TensorKind>, TensorId> known;
  for (TensorId id = 0; id < residency.id_count(); ++id) {
    known.emplace(
        std::pair<std::string_view, TensorKind>(residency.name(id), residency.entry(id).kind), id);
  }
  std::vector<TensorId> ids;
  for (const TracedTensor& tensor : saved.tensors) {
    const auto [first, last] = known.equal_range({tensor.name, tensor.kind});
    ids.push_back(first == last ? kUnmatched : known.extract(first).mapped());
    if (ids.back() == kUnmatched || tensor.bytes == 0) continue;
    const auto& entry = residency.entry(ids.back());
    if (entry.present && entry.bytes != tensor.bytes) {
      fail<InvalidArgumentError>("the trace ", source, " is of another model: ", tensor.name,
                                 " has ", tensor.bytes, " bytes in it, and ", entry.bytes, " here");
    }
  }
  if (!known.empty() && std::ssize(known) == residency.id_count()) {
    fail<InvalidArgumentError>("the trace ", source,
                               " is of another model: it has none of the tensors here, such as ",
                               residency.name(0));
  }
  return ids;
}

}  // namespace

void follow_saved_trace(Residency& residency, const Trace& saved, const std::string& source) {
  std::vector<TensorId> ids = match(residency, saved, source);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == kUnmatched) ids[i] = residency.set_aside(saved.tensors[i]);
  }
  auto trace = std::make_shared<Trace>(saved);
  trace->fixed_bytes = residency.fixed_bytes();
  trace->recent.clear();
  trace->tensors.clear();
  for (TensorId id = 0; id < residency.id_count(); ++id) {
    const auto& entry = residency.entry(id);
    trace->tensors.push_back({residency.name(id), entry.kind, entry.bytes});
  }
  for (std::size_t i = 0; i < ids.size(); ++i) {
    TracedTensor& tensor = trace->tensors[ids[i]] = saved.tensors[i];
    for (TensorId& member : tensor.members) member = ids[member];
  }
  for (TensorUse& use : trace->uses) use.id = ids[use.id];
  for (TensorFree& freed : trace->frees) freed.id = ids[freed.id];
  residency.list().follow_saved_trace(std::move(trace));
}

}  // namespace twinmem::detail
