#include <algorithm>
#include <cstring>

#include <absl/strings/str_join.h>

#include <twinmem/runtime/detail/checkpoint/reader.h>
#include <twinmem/runtime/detail/checkpoint/streaming.h>
#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostNamed = 5;

/// The files of a folder that say what it holds: one index, or else all safetensors files.
std::vector<std::string> entry_points(const fs::path& folder) {
  std::vector<std::string> indexes;
  std::vector<std::string> files;
  try {
    for (const auto& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename().string();
      if (name == kIndexName) return {name};
      // macOS leaves hidden twins of files, and a first save that was killed leaves its parts.
      if (name.starts_with('.') || name.find(".twinmem-") != std::string::npos) continue;
      if (name.ends_with(".safetensors.index.json")) indexes.push_back(name);
      if (name.ends_with(".safetensors")) files.push_back(name);
    }
  } catch (const fs::filesystem_error& error) {
    fail<InvalidArgumentError>("cannot read ", folder.string(), ": ", error.code().message());
  }
  if (indexes.size() > 1) {
    fail<InvalidArgumentError>(folder.string(), " holds several models (",
                               absl::StrJoin(indexes, ", "), "). Give the path of one index");
  }
  if (indexes.empty() && files.empty()) {
    fail<InvalidArgumentError>(folder.string(), " holds no checkpoint and no safetensors file");
  }
  std::sort(files.begin(), files.end());
  return indexes.empty() ? files : indexes;
}

}  // namespace

std::string some_of(std::vector<std::string> names) {
  const std::size_t count = names.size();
  names.resize(std::min(count, kMostNamed));
  return absl::StrJoin(names, ", ") +
         (count > kMostNamed ? text(" and ", count - kMostNamed, " more") : "");
}

CheckpointReader::CheckpointReader(const fs::path& path) : origin_(path.string()) {
  std::error_code error;
  const bool is_folder = fs::is_directory(path, error);
  folder_ = is_folder ? path : path.parent_path();
  for (const std::string& name :
       is_folder ? entry_points(path) : std::vector{path.filename().string()}) {
    if (name == kIndexName) {
      const File file = File::open(folder_ / name);
      index_ = Index::parse(file.read(0, file.size()), file.path().string());
      index_.check_whole(origin_);
      is_checkpoint_ = true;
    } else if (name.ends_with(".json")) {
      for (const auto& listed : files_in_weight_map(File::open(folder_ / name))) {
        add_plain_file(listed);
      }
    } else {
      add_plain_file(name);
    }
  }
}

CheckpointReader::~CheckpointReader() = default;

void CheckpointReader::add_plain_file(const std::string& name) {
  for (const auto& [key, entry] : open(name).entries) {
    const auto [known, is_new] = index_.sections[kModelSection].try_emplace(
        key, StoredTensor{entry.type, {{name, key, 0, entry.type.numel()}}});
    if (is_new) continue;
    fail<InvalidArgumentError>(origin_, " has ", key, " in both ", known->second.parts[0].file,
                               " and ", name, ". Give the path of one file");
  }
}

const CheckpointReader::OpenFile& CheckpointReader::open(const std::string& name) {
  if (const auto known = files_.find(name); known != files_.end()) return known->second;
  File file = File::open(folder_ / name);
  auto entries = read_header(file);
  return files_.emplace(name, OpenFile{std::move(file), std::move(entries)}).first->second;
}

const TensorType* CheckpointReader::type_of(const std::string& section,
                                            const std::string& name) const {
  const auto found = find({section, {name}});
  return found.empty() ? nullptr : &found.front()->type;
}

std::vector<const StoredTensor*> CheckpointReader::find(const Piece& piece) const {
  std::vector<const StoredTensor*> found;
  const auto section = index_.sections.find(piece.section);
  if (section == index_.sections.end()) return found;
  for (const std::string& name : piece.names) {
    const auto tensor = section->second.find(name);
    if (tensor != section->second.end()) found.push_back(&tensor->second);
  }
  return found;
}

void CheckpointReader::check_type(const Piece& piece, const TensorType& stored,
                                  bool convert) const {
  const TensorType own{piece.values.scalar_type(), piece.shape};
  // One-byte floats are quantised values, which mean nothing without their scales.
  const auto convertible = [](const TensorType& type) {
    return c10::isFloatingType(type.dtype) && type.element_bytes() > 1;
  };
  if (own.shape == stored.shape &&
      (own.dtype == stored.dtype || (convert && convertible(own) && convertible(stored)))) {
    return;
  }
  fail<InvalidArgumentError>(piece.names[0], " is ", own.describe(), ", but ", origin_, " has ",
                             stored.describe(), ". Build the model as it was when it was saved");
}

std::string CheckpointReader::checksum_of(const StoredTensor& tensor, const StoredPart& part) {
  std::string& known = checksums_[{part.file, part.key}];
  if (!known.empty()) return known;
  const OpenFile& source = open(part.file);
  const std::int64_t offset = source.entries.at(part.key).offset_bytes;
  const std::int64_t bytes = (part.end - part.begin) * tensor.type.element_bytes();
  std::vector<char> buffer(std::min(bytes, kSliceBytes));
  Checksum checksum;
  for (std::int64_t done = 0; done < bytes; done += kSliceBytes) {
    const std::int64_t length = std::min(kSliceBytes, bytes - done);
    source.file.read(offset + done, buffer.data(), length);
    checksum.add(buffer.data(), length);
  }
  return known = checksum.hex();
}

void CheckpointReader::check_part(const StoredTensor& tensor, const StoredPart& part) {
  const OpenFile& source = open(part.file);
  const auto entry = source.entries.find(part.key);
  if (entry == source.entries.end() || entry->second.type.dtype != tensor.type.dtype ||
      entry->second.type.numel() != part.end - part.begin ||
      (is_checkpoint_ && checksum_of(tensor, part) != part.checksum)) {
    fail<InvalidArgumentError>(source.file.path().string(), " is damaged: ", part.key,
                               " is not what was saved");
  }
}

void CheckpointReader::check_tie(const Piece& piece, const StoredTensor& first,
                                 const StoredTensor& second) {
  const auto same = [&](const StoredPart& a, const StoredPart& b) {
    return is_checkpoint_ ? a.checksum == b.checksum
                          : checksum_of(first, a) == checksum_of(second, b);
  };
  if (first.type == second.type && std::equal(first.parts.begin(), first.parts.end(),
                                              second.parts.begin(), second.parts.end(), same)) {
    return;
  }
  fail<InvalidArgumentError>(absl::StrJoin(piece.names, " and "), " are tied, but differ in ",
                             origin_, ". Build the model without the tie");
}

void CheckpointReader::check(const std::vector<Piece>& pieces, bool convert) {
  std::vector<std::string> missing;
  for (const Piece& piece : pieces) {
    check_piece(piece);
    const auto found = find(piece);
    if (found.empty()) missing.push_back(piece.names[0]);
    for (const StoredTensor* stored : found) check_type(piece, stored->type, convert);
  }
  if (!missing.empty()) {
    fail<InvalidArgumentError>(origin_, " lacks ", some_of(missing),
                               ". Build the model as it was when it was saved");
  }
  for (const Piece& piece : pieces) {
    const auto found = find(piece);
    for (const StoredPart& part : found[0]->parts) {
      if (part.end > piece.begin && part.begin < piece.begin + piece.values.numel()) {
        check_part(*found[0], part);
      }
    }
    for (std::size_t i = 1; i < found.size(); ++i) check_tie(piece, *found[0], *found[i]);
  }
}

void CheckpointReader::check_index() const {
  if (!index_.changed) return;
  fail<InvalidArgumentError>(
      (folder_ / kIndexName).string(), " is damaged: it is not what was saved. ",
      "If you edited it on purpose, remove the \"fletcher4\" at its top and in its \"extra\"");
}

void CheckpointReader::read_range(const StoredTensor& tensor, std::int64_t first,
                                  const at::Tensor& slice) {
  const std::int64_t width = tensor.type.element_bytes();
  for (const StoredPart& part : tensor.parts) {
    const std::int64_t begin = std::max(first, part.begin);
    const std::int64_t end = std::min(first + slice.numel(), part.end);
    if (begin >= end) continue;
    const OpenFile& source = open(part.file);
    source.file.read(source.entries.at(part.key).offset_bytes + (begin - part.begin) * width,
                     static_cast<char*>(slice.mutable_data_ptr()) + (begin - first) * width,
                     (end - begin) * width);
  }
}

bool CheckpointReader::refer_to_file(const Piece& piece) {
  const at::Tensor& values = piece.values;
  const StoredTensor& stored = *find(piece).at(0);
  const auto part = std::ranges::find_if(stored.parts, [&](const StoredPart& each) {
    return each.begin <= piece.begin && piece.begin + values.numel() <= each.end;
  });
  if (part == stored.parts.end() || stored.type.dtype != values.scalar_type() ||
      values.storage_offset() != 0 || !values.is_contiguous() || values.is_conj() ||
      values.is_neg()) {
    return false;
  }
  // What follows a share in its storage is padding, which may hold anything.
  const bool is_share = values.numel() < stored.type.numel();
  const auto bytes =
      static_cast<std::int64_t>(is_share ? values.storage().nbytes() : values.nbytes());
  const OpenFile& source = open(part->file);
  const std::int64_t offset = source.entries.at(part->key).offset_bytes +
                              (piece.begin - part->begin) * values.element_size();
  if (offset % values.element_size() != 0 || offset + bytes > source.file.size()) return false;
  const Lock lock;
  const Managed found = locate(values);
  if (!found || !found.engine->has_disk()) return false;
  std::shared_ptr<DiskFile>& file = disk_files_[part->file];
  if (!file) file = DiskFile::reopen(source.file.descriptor(), source.file.path());
  count_write(values);
  return found.engine->take_disk_copy(values.storage(),
                                      std::make_shared<DiskCopy>(file, offset, bytes));
}

void CheckpointReader::read_or_refer(const std::vector<Piece>& pieces, RuntimeCore& runtime) {
  std::vector<Piece> rest;
  for (const Piece& piece : pieces) {
    if (!refer_to_file(piece)) rest.push_back(piece);
  }
  runtime.check_room_beside_files();
  read(rest);
}

bool CheckpointReader::has_same_bytes(const Piece& piece) {
  const StoredTensor& stored = *find(piece).at(0);
  if (stored.type.dtype != piece.values.scalar_type()) return false;
  bool same = true;
  stream_out(piece.values, [&](const at::Tensor& slice, std::int64_t first) {
    if (!same) return;
    const at::Tensor saved = staging_tensor(slice.numel(), stored.type.dtype);
    read_range(stored, piece.begin + first, saved);
    same = std::memcmp(saved.data_ptr(), slice.data_ptr(), slice.nbytes()) == 0;
  });
  return same;
}

void CheckpointReader::read(const std::vector<Piece>& pieces) {
  for (const Piece& piece : pieces) {
    const StoredTensor& stored = *find(piece).at(0);
    stream_in(piece.values, [&](const at::Tensor& slice, std::int64_t first) {
      const bool converts = slice.scalar_type() != stored.type.dtype;
      const at::Tensor raw = converts ? staging_tensor(slice.numel(), stored.type.dtype) : slice;
      read_range(stored, piece.begin + first, raw);
      if (converts) slice.copy_(raw);
    });
  }
}

}  // namespace twinmem::detail
