#include <pthread.h>

#include <mutex>
#include <vector>

#include <absl/container/btree_map.h>
#include <c10/core/CPUAllocator.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/emulated/allocator.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::detail {
namespace {

struct Scope {
  std::shared_ptr<EmulatedPool> pool;
};

/// Innermost last. It is reached through a pointer, since tensors are made during thread exit too.
thread_local std::vector<std::weak_ptr<Scope>>* open_scopes = nullptr;

std::shared_ptr<EmulatedPool> current_pool() {
  for (; open_scopes != nullptr && !open_scopes->empty(); open_scopes->pop_back()) {
    if (const auto scope = open_scopes->back().lock()) return scope->pool;
  }
  return nullptr;
}

/// oneDNN allocates through the raw interface, which leaves no room for a context beside the
/// pointer. So the owner of each allocation is looked up in a table.
class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& get() {
    static auto* const instance = new CountingAllocator;
    return *instance;
  }

  static bool installed() { return c10::GetCPUAllocator()->raw_deleter() == &release; }

  c10::DataPtr allocate(std::size_t bytes) override {
    const auto pool = bytes > 0 ? current_pool() : nullptr;
    if (!pool) return allocate_plain(bytes);
    try {
      return pool->allocate(static_cast<std::int64_t>(bytes));
    } catch (const Error& error) {
      rethrow_through_torch(error);
    }
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  c10::DataPtr allocate_plain(std::size_t bytes) {
    void* data = inner_->raw_allocate(bytes);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  void assign(const void* data, std::int64_t bytes, std::shared_ptr<EmulatedPool> pool) {
    const std::scoped_lock lock(mutex_);
    owners_[static_cast<const char*>(data)] = {bytes, std::move(pool)};
  }

  const EmulatedPool* owner_of(const void* data) {
    const std::scoped_lock lock(mutex_);
    auto found = owners_.upper_bound(static_cast<const char*>(data));
    if (found == owners_.begin()) return nullptr;
    --found;
    return data < found->first + found->second.bytes ? found->second.pool.get() : nullptr;
  }

  static void release(void* data) {
    CountingAllocator& self = get();
    {
      const std::scoped_lock lock(self.mutex_);
      if (const auto found = self.owners_.find(static_cast<char*>(data));
          found != self.owners_.end()) {
        found->second.pool->allocated_bytes -= found->second.bytes;
        self.owners_.erase(found);
      }
    }
    self.inner_->raw_deallocate(data);
  }

 private:
  struct Owner {
    std::int64_t bytes = 0;
    std::shared_ptr<EmulatedPool> pool;
  };

  CountingAllocator() : inner_(c10::GetCPUAllocator()) {
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
    replace_cpu_allocator(this);
  }

  c10::Allocator* inner_;
  // A standard mutex, since a forked child can unlock one whatever other threads were waiting.
  std::mutex mutex_;
  absl::btree_map<const char*, Owner> owners_;
};

}  // namespace

EmulatedPool::EmulatedPool(std::shared_ptr<Gauge> gauge, std::int64_t cap_bytes)
    : cap_bytes(cap_bytes), gauge_(std::move(gauge)) {
  CountingAllocator::get();
}

std::shared_ptr<void> EmulatedPool::enter() {
  struct ThreadScopes {
    std::vector<std::weak_ptr<Scope>> list;
    ThreadScopes() { open_scopes = &list; }
    ~ThreadScopes() { open_scopes = nullptr; }
  };
  thread_local ThreadScopes own;
  auto scope = std::make_shared<Scope>(Scope{shared_from_this()});
  std::erase_if(own.list, [](const auto& other) { return other.expired(); });
  own.list.push_back(scope);
  return scope;
}

c10::DataPtr EmulatedPool::allocate(std::int64_t bytes) {
  std::int64_t before = allocated_bytes;
  while (true) {
    const std::int64_t excess = before + bytes - cap_bytes;
    if (excess <= 0) {
      if (allocated_bytes.compare_exchange_weak(before, before + bytes)) break;
    } else if (gauge_->reclaim(excess)) {
      before = allocated_bytes;
    } else {
      fail<OutOfMemoryError>(
          "the emulated device is out of memory. ", format_bytes(bytes), " were asked for, ",
          format_bytes(before), " of its ", format_bytes(cap_bytes),
          " are in use, and no model data can be evicted. ", gauge_->explain(bytes));
    }
  }
  try {
    c10::DataPtr data = allocate_plain_cpu(bytes);
    CountingAllocator::get().assign(data.get(), bytes, shared_from_this());
    gauge_->report(before + bytes);
    return data;
  } catch (const std::exception&) {
    allocated_bytes -= bytes;
    throw;
  }
}

bool EmulatedPool::owns(const void* data) const {
  return CountingAllocator::get().owner_of(data) == this;
}

bool EmulatedPool::frees(const c10::DataPtr& data) {
  return data.get_deleter() == &CountingAllocator::release;
}

bool is_emulated_memory(const void* data) {
  return CountingAllocator::installed() && CountingAllocator::get().owner_of(data) != nullptr;
}

c10::DataPtr allocate_plain_cpu(std::int64_t bytes) {
  return CountingAllocator::installed() ? CountingAllocator::get().allocate_plain(bytes)
                                        : c10::GetCPUAllocator()->allocate(bytes);
}

}  // namespace twinmem::detail
