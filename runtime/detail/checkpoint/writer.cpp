#include <algorithm>
#include <random>

#include <absl/strings/str_format.h>

#include <twinmem/runtime/detail/checkpoint/format.h>
#include <twinmem/runtime/detail/checkpoint/streaming.h>
#include <twinmem/runtime/detail/checkpoint/writer.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMark = ".twinmem-";
constexpr std::size_t kIdLength = 16;

/// The save that wrote a file named NAME.twinmem-ID.safetensors or NAME.twinmem-ID.tmp, or empty.
std::string save_of(const fs::path& file) {
  if (file.extension() != ".safetensors" && file.extension() != ".tmp") return "";
  const std::string tag = file.stem().extension().string();
  const bool ours = tag.starts_with(kMark) && tag.size() == kMark.size() + kIdLength;
  return ours ? tag.substr(kMark.size()) : "";
}

Index write_section(const fs::path& path, std::vector<const Piece*> pieces) {
  // Wide elements first, so that each tensor is aligned for readers that map the file.
  std::stable_sort(pieces.begin(), pieces.end(), [](const Piece* a, const Piece* b) {
    return a->values.element_size() > b->values.element_size();
  });
  std::vector<std::pair<std::string, TensorType>> entries;
  for (const Piece* piece : pieces) {
    TensorType type{piece->values.scalar_type(), piece->shape};
    const bool whole = piece->values.numel() == type.numel();
    if (!whole) type.shape = {piece->values.numel()};
    entries.emplace_back(whole ? piece->names[0] : text(piece->names[0], "@", piece->begin), type);
  }
  const std::string header = make_header(entries);
  File file = File::create(path);
  file.append(header.data(), std::ssize(header));
  Index index;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = *pieces[i];
    Checksum checksum;
    stream_out(piece.values, [&](const at::Tensor& slice, std::int64_t /*first*/) {
      checksum.add(slice.const_data_ptr(), static_cast<std::int64_t>(slice.nbytes()));
      file.append(slice.const_data_ptr(), static_cast<std::int64_t>(slice.nbytes()));
    });
    for (const std::string& name : piece.names) {
      StoredTensor& stored = index.sections[piece.section][name];
      stored.type = {piece.values.scalar_type(), piece.shape};
      stored.parts.push_back({path.filename().string(), entries[i].first, piece.begin,
                              piece.begin + piece.values.numel(), checksum.hex()});
    }
  }
  file.sync();
  return index;
}

}  // namespace

CheckpointWriter::CheckpointWriter(fs::path folder) : folder_(std::move(folder)) {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) fail<Error>("cannot create the folder ", folder_.string(), ": ", error.message());
  locked_folder_.emplace(File::open(folder_));
  locked_folder_->lock();
  std::random_device random;
  id_ = absl::StrFormat("%08x%08x", random(), random());
}

CheckpointWriter::~CheckpointWriter() {
  if (!committed_) remove_files(true);
}

Index CheckpointWriter::write(const fs::path& folder, const std::string& id, int rank,
                              const std::vector<Piece>& pieces) {
  std::map<std::string, std::vector<const Piece*>> sections;
  for (const Piece& piece : pieces) {
    check_piece(piece);
    if (piece.values.is_meta()) {
      fail<InvalidArgumentError>("cannot save ", piece.names[0], ": it is on the meta device");
    }
    check_storable(piece.names[0], piece.values.scalar_type());
    sections[piece.section].push_back(&piece);
  }
  Index index;
  for (const auto& [section, members] : sections) {
    index.merge(
        write_section(folder / text(section, "-rank", rank, kMark, id, ".safetensors"), members));
  }
  return index;
}

void CheckpointWriter::commit(Index index) {
  index.check_whole("the save");
  for (const auto& [section, tensors] : index.sections) {
    for (const auto& [name, tensor] : tensors) {
      for (const StoredPart& part : tensor.parts) {
        std::error_code error;
        if (fs::exists(folder_ / part.file, error)) continue;
        fail<Error>(part.file, " is not in ", folder_.string(),
                    ". All ranks must save to one folder that they share");
      }
    }
  }
  const std::string content = index.dump();
  File draft = File::create(folder_ / text("index", kMark, id_, ".tmp"));
  draft.append(content.data(), std::ssize(content));
  draft.sync();
  locked_folder_->sync();
  draft.rename(folder_ / kIndexName);
  committed_ = true;
  // Until the new name is on the disk, a power cut could bring the old index back.
  locked_folder_->sync();
  remove_files(false);
}

void CheckpointWriter::remove_files(bool own) const {
  // A file that cannot be removed only wastes space, and the next save tries again.
  std::error_code error;
  for (fs::directory_iterator file(folder_, error); !error && file != fs::directory_iterator();
       file.increment(error)) {
    const std::string save = save_of(file->path());
    std::error_code ignored;
    if (!save.empty() && (save == id_) == own) fs::remove(file->path(), ignored);
  }
}

}  // namespace twinmem::detail
