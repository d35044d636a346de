#include <utility>

#include <c10/core/CPUAllocator.h>

#include <twinmem/stateful_tensor/detail/torch/internals.h>

namespace twinmem::detail {
namespace {

// PyTorch can make a storage throw on every access, but has no call that undoes it. An explicit
// instantiation may name a private member, and stops compiling if that member goes.
bool& throws_on_access(c10::StorageImpl& storage);
template <bool c10::StorageImpl::* Flag>
struct FlagAccess {
  friend bool& throws_on_access(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct FlagAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

/// PyTorch clones a tensor's backend metadata for each alias that it makes.
class AliasTrap final : public c10::BackendMeta {
 public:
  explicit AliasTrap(std::function<void()> callback) : callback_(std::move(callback)) {}

  [[nodiscard]] c10::intrusive_ptr<BackendMeta> clone(
      const c10::intrusive_ptr<BackendMeta>& /*self*/) const override {
    callback_();
    return nullptr;
  }

 private:
  std::function<void()> callback_;
};

/// Once Python has asked for a tensor or a storage, its object stays and holds one reference.
template <typename Impl>
std::size_t python_references(Impl& impl) {
  return impl.pyobj_slot()->load_pyobj() != nullptr ? 1 : 0;
}

}  // namespace

std::uint32_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

void count_write(const at::Tensor& tensor) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

std::size_t holder_count(const at::Tensor& tensor) {
  return holder_count(tensor.storage());
}

std::size_t holder_count(const c10::Storage& storage) {
  return storage.use_count() - python_references(*storage.unsafeGetStorageImpl());
}

std::size_t cpp_reference_count(const at::Tensor& tensor) {
  return tensor.use_count() - python_references(*tensor.unsafeGetTensorImpl());
}

void assign_data(const at::Tensor& tensor, const at::Tensor& other) {
  if (tensor.is_meta() || other.is_meta()) {
    tensor.unsafeGetTensorImpl()->shallow_copy_from(other.getIntrusivePtr());
  } else {
    tensor.set_data(other);
  }
}

void seal_storage(const c10::Storage& storage, std::string message) {
  storage.set_data_ptr_noswap({nullptr, storage.device()});
  forbid_access(storage, std::move(message));
}

void forbid_access(const c10::Storage& storage, std::string message) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      std::move(message));
}

void unseal_storage(const c10::Storage& storage) {
  throws_on_access(*storage.unsafeGetStorageImpl()) = false;
}

void set_alias_callback(const at::Tensor& tensor, std::function<void()> callback) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (callback) {
    impl.set_backend_meta(c10::make_intrusive<AliasTrap>(std::move(callback)));
  } else if (dynamic_cast<AliasTrap*>(impl.get_backend_meta()) != nullptr) {
    impl.set_backend_meta(nullptr);
  }
}

void replace_cpu_allocator(c10::Allocator* allocator) {
  c10::SetCPUAllocator(allocator, UINT8_MAX);
}

}  // namespace twinmem::detail
