#pragma once

#include <c10/core/Storage.h>

#include <twinmem/stateful_tensor/export.h>

// For code that reaches a whole storage with no op, as `torch.save` and `copy.deepcopy` do. A GPU
// cannot address what is only on the disk. The first two take the Lock, and are exported for the
// Python binding alone.
namespace twinmem::detail {

class DiskFile;

/// Whether the storage points into a file. Throws DiskError if that has changed.
TWINMEM_API bool check_spilled(const c10::Storage& storage);

/// Copies all bytes a slice at a time, if the source is on the disk or the target might have a copy
/// there. Otherwise it returns false, and an ordinary copy will do.
TWINMEM_API bool copy_spilled(const c10::Storage& target, const c10::Storage& source);

/// The file of the user's that a storage's values are read from, if that has been written since.
/// Null otherwise. Needs the Lock.
const DiskFile* changed_file_of(const c10::Storage& storage);

}  // namespace twinmem::detail
