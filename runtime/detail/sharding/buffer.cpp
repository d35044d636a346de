#include <algorithm>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/from_blob.h>

#include <twinmem/runtime/detail/sharding/buffer.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

thread_local int own_ops_depth = 0;

}  // namespace

OwnOps::OwnOps() : unseen_(c10::python_ks | c10::autocast_dispatch_keyset) {
  ++own_ops_depth;
}

OwnOps::~OwnOps() {
  --own_ops_depth;
}

bool OwnOps::active() {
  return own_ops_depth > 0;
}

void BufferHome::follow_iteration() {
  const std::int64_t now = engine.statistics().current().iteration;
  if (now == iteration_) return;
  const Traffic idle{.peak_buffer_bytes = buffer_bytes_};
  last_ = now == iteration_ + 1 ? current_ : idle;
  current_ = idle;
  iteration_ = now;
}

void BufferHome::count(std::int64_t Traffic::* counter, std::int64_t bytes) {
  follow_iteration();
  current_.*counter += bytes;
  totals_.*counter += bytes;
}

void BufferHome::add_buffer_bytes(std::int64_t bytes) {
  follow_iteration();
  buffer_bytes_ += bytes;
  current_.peak_buffer_bytes = std::max(current_.peak_buffer_bytes, buffer_bytes_);
  totals_.peak_buffer_bytes = std::max(totals_.peak_buffer_bytes, buffer_bytes_);
}

Traffic BufferHome::last_iteration() {
  follow_iteration();
  return last_;
}

Buffer::Buffer(BufferHome& home, const std::string& name, TensorKind kind, std::int64_t bytes)
    : home_(home), id_(home.engine.make_pinned(name, kind, bytes)), bytes_(bytes) {
  home_.add_buffer_bytes(bytes_);
}

Buffer::~Buffer() {
  home_.add_buffer_bytes(-bytes_);
  try {
    release();
  } catch (const std::exception& error) {
    log(LogLevel::Debug, "a buffer went with a failed collective: ", error.what());
    home_.engine.unpin(id_);
  }
  home_.engine.discard(id_);
}

at::Tensor Buffer::elements(c10::ScalarType type, Access access) {
  Engine& engine = home_.engine;
  if (!pinned_) {
    const Request request{id_, access};
    engine.acquire({&request, 1});
    pinned_ = true;
  }
  const c10::Device device = engine.backend().torch_device();
  const auto count = bytes_ / static_cast<std::int64_t>(c10::elementSize(type));
  return at::for_blob(engine.address(id_), {count})
      .options(at::TensorOptions(type).device(device))
      .target_device(device)
      .make_tensor();
}

void Buffer::release() {
  if (wait_) {
    const OwnOps own;
    std::exchange(wait_, nullptr)();
  }
  if (std::exchange(pinned_, false)) home_.engine.unpin(id_);
}

void Buffer::bind(const c10::Storage& storage, std::int64_t offset_bytes) {
  home_.engine.bind_storage(id_, storage, offset_bytes);
}

void Buffer::for_parts(ListOp op, at::TensorList targets, at::TensorList sources) const {
  const bool roomy = 2 * bytes_ <= home_.engine.limits().room_beside(0);
  const std::size_t count = roomy ? targets.size() : 1;
  for (std::size_t first = 0; first < targets.size(); first += count) {
    op(targets.slice(first, count), sources.slice(first, count));
  }
}

void copy_all(at::TensorList targets, at::TensorList sources) {
  at::_foreach_copy_(targets, sources);
}

}  // namespace twinmem::detail
