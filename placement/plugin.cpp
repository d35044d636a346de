// Loads a plug-in, and presents it as a PlacementPolicy.
#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <fstream>
#include <utility>

#include <twinmem/placement/plugin.h>
#include <twinmem/placement/policies.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem {
namespace {

using detail::fail;

static_assert(TWINMEM_NEVER == kNever);
static_assert(TWINMEM_OTHER == static_cast<int>(TensorKind::Other));
static_assert(TWINMEM_ACTIVATION == static_cast<int>(TensorKind::Activation));
static_assert(TWINMEM_FURTHEST_IN_ITERATION == static_cast<int>(Order::FurthestInIteration));
static_assert(TWINMEM_CREATE == static_cast<int>(Access::Create));

/// The functions here are called from C, so they answer bad arguments without an exception.
class Context : public twinmem_context {
 public:
  Context(const PlacementContext& source, std::int64_t number)
      : twinmem_context{}, source_(source) {
    warmup = source.warmup;
    on_trace = source.on_trace;
    compute_index = source.compute_index;
    capacity_bytes = source.limits.capacity_bytes;
    model_data_bytes = source.limits.model_data_bytes;
    slack_bytes = source.limits.slack_bytes;
    non_model_bytes = source.non_model_bytes;
    room_bytes = source.room_bytes;
    model_bytes = source.model_bytes;
    held_bytes = source.held_bytes;
    demand_bytes = source.demand_bytes;
    demand = source.demand.data();
    demand_count = std::ssize(source.demand);
    id_count = source.tensors->id_count();
    candidate_count = source.tensors->candidate_count();
    trace_number = number;
    if (source.trace) {
      use_count = std::ssize(source.trace->uses);
      h2d_bytes_per_second = source.trace->h2d_bytes_per_second;
      d2h_bytes_per_second = source.trace->d2h_bytes_per_second;
    }
    tensor = &get_tensor;
    candidate_after = &get_candidate_after;
    use = &get_use;
  }

 private:
  static const PlacementContext& source_of(const twinmem_context* context) {
    return static_cast<const Context*>(context)->source_;
  }

  static bool get_tensor(const twinmem_context* context, std::int32_t id, twinmem_candidate* out) {
    if (id < 0 || id >= context->id_count || out == nullptr) return false;
    const Candidate found = source_of(context).tensors->tensor(id);
    *out = {.id = id,
            .kind = static_cast<std::int32_t>(found.kind),
            // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): Candidate promises a null.
            .name = found.name.data(),
            .bytes = found.bytes,
            .last_use = found.last_use,
            .next_use = found.next_use,
            .dirty = found.dirty,
            .on_device = found.on_device,
            .pinned = found.pinned};
    return true;
  }

  static std::int32_t get_candidate_after(const twinmem_context* context, std::int32_t order,
                                          std::int32_t previous) {
    if (order < 0 || order > TWINMEM_FURTHEST_IN_ITERATION || previous < TWINMEM_NO_ID ||
        previous >= context->id_count) {
      return TWINMEM_NO_ID;
    }
    const auto after = previous == TWINMEM_NO_ID ? std::nullopt : std::optional(previous);
    const TensorTable& tensors = *source_of(context).tensors;
    return tensors.candidate_after(static_cast<Order>(order), after).value_or(TWINMEM_NO_ID);
  }

  static bool get_use(const twinmem_context* context, std::int64_t index, twinmem_use* out) {
    if (index < 0 || index >= context->use_count || out == nullptr) return false;
    const Trace& trace = *source_of(context).trace;
    const TensorUse& found = trace.uses[index];
    *out = {.id = found.id,
            .access = static_cast<std::int32_t>(found.access),
            .bytes = trace.tensors[found.id].bytes,
            .released_at = found.released_at,
            .non_model_bytes = trace.non_model_bytes[index],
            .period_seconds = trace.period_seconds.empty() ? 0 : trace.period_seconds[index],
            .adjusts = found.adjusts};
    return true;
  }

  const PlacementContext& source_;
};

struct Ids : twinmem_ids {
  /// One more id than exist is enough to show that an answer is wrong.
  explicit Ids(const twinmem_context& context)
      : twinmem_ids{[](twinmem_ids* list, std::int32_t id) {
          Ids& self = *static_cast<Ids*>(list);
          if (std::ssize(self.values) <= self.id_count) self.values.push_back(id);
        }},
        id_count(context.id_count) {}

  std::int64_t id_count;
  std::vector<TensorId> values;
};

class Plugin final : public PlacementPolicy {
 public:
  Plugin(const twinmem_policy& table, const std::string& origin, const std::string& options,
         std::shared_ptr<void> library, bool places_activations)
      : library_(std::move(library)), places_activations_(places_activations) {
    if (table.version != TWINMEM_PLUGIN_VERSION) {
      fail<PolicyError>(origin, " is of version ", table.version,
                        ", but this twinmem loads version ", TWINMEM_PLUGIN_VERSION,
                        ". Build it again with this twinmem's plugin.h");
    }
    table_ = table;
    name_ = table.name != nullptr ? table.name : "plug-in";
    if (table.evict == nullptr) fail<PolicyError>(origin, " has no evict function");
    if (table.create != nullptr) {
      check("create", table.create(options.c_str(), &state_));
    } else if (!options.empty()) {
      fail<InvalidArgumentError>(origin, " takes no options, but was given \"", options, "\"");
    }
  }
  ~Plugin() override {
    if (table_.destroy != nullptr) table_.destroy(state_);
  }
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;

  std::vector<TensorId> evict(const EvictionRequest& request) override {
    Context context = present(request);
    context.needed_bytes = request.needed_bytes;
    Ids victims(context);
    check("evict", table_.evict(state_, &context, &victims));
    return std::move(victims.values);
  }

  std::int64_t budget_bytes(const PlacementContext& source) override {
    std::int64_t bytes = source.room_bytes;
    if (table_.budget_bytes == nullptr) return bytes;
    const Context context = present(source);
    check("budget_bytes", table_.budget_bytes(state_, &context, &bytes));
    return bytes;
  }

  Prefetch prefetch(const PlacementContext& source) override {
    if (table_.prefetch == nullptr) return {};
    const Context context = present(source);
    Ids fetch(context);
    Ids write_back(context);
    check("prefetch", table_.prefetch(state_, &context, &fetch, &write_back));
    return {std::move(fetch.values), std::move(write_back.values)};
  }

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] bool places_activations() const override { return places_activations_; }

 private:
  Context present(const PlacementContext& source) {
    if (source.trace != trace_) {
      trace_ = source.trace;
      ++trace_number_;
    }
    return {source, trace_number_};
  }

  void check(const char* method, const char* failure) const {
    if (failure == nullptr) return;
    fail<PolicyError>(method, "() of the policy \"", name_, "\" failed: ", failure);
  }

  std::shared_ptr<void> library_;
  bool places_activations_;
  twinmem_policy table_{};
  std::string name_;
  void* state_ = nullptr;
  std::shared_ptr<const Trace> trace_;
  std::int64_t trace_number_ = 0;
};

/// The loader maps segments without looking at the file's size, and dies of SIGBUS if it is cut.
bool is_cut_short(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  ElfW(Ehdr) header{};
  if (!file.read(reinterpret_cast<char*>(&header), sizeof header) ||
      std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
      header.e_phentsize != sizeof(ElfW(Phdr))) {
    return false;
  }
  const std::uintmax_t size = std::filesystem::file_size(path);
  file.seekg(static_cast<std::streamoff>(header.e_phoff));
  for (int i = 0; i < header.e_phnum; ++i) {
    ElfW(Phdr) segment{};
    if (!file.read(reinterpret_cast<char*>(&segment), sizeof segment)) return true;
    if (segment.p_offset > size || segment.p_filesz > size - segment.p_offset) return true;
  }
  return false;
}

}  // namespace

std::shared_ptr<PlacementPolicy> load_policy(const std::filesystem::path& path,
                                             const std::string& options) {
  const std::string origin = "the plug-in " + path.string();
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) {
    fail<PolicyError>("cannot load ", origin, ": there is no such file");
  }
  if (is_cut_short(path)) fail<PolicyError>("cannot load ", origin, ": the file is cut short");
  // Given a bare name, the loader would search the library path instead of the working folder.
  void* const handle = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) fail<PolicyError>("cannot load ", origin, ": ", dlerror());
  std::shared_ptr<void> library(handle, &dlclose);
  const auto entry = reinterpret_cast<decltype(&twinmem_plugin)>(dlsym(handle, "twinmem_plugin"));
  if (entry == nullptr) fail<PolicyError>(origin, " does not export twinmem_plugin()");
  const twinmem_policy* table = entry();
  if (table == nullptr) fail<PolicyError>("twinmem_plugin() of ", origin, " returned NULL");
  const auto asks = reinterpret_cast<decltype(&twinmem_plugin_places_activations)>(
      dlsym(handle, "twinmem_plugin_places_activations"));
  return std::make_shared<Plugin>(*table, origin, options, std::move(library),
                                  asks != nullptr && asks());
}

std::shared_ptr<PlacementPolicy> load_policy(const twinmem_policy& plugin,
                                             const std::string& options) {
  return std::make_shared<Plugin>(plugin, "the plug-in", options, nullptr, false);
}

}  // namespace twinmem
