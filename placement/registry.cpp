// Turns texts into policies: the built-ins with their options, registered names, and paths.
#include <algorithm>
#include <map>
#include <mutex>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <twinmem/placement/policies.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem {
namespace {

using detail::fail;
using Policy = std::shared_ptr<PlacementPolicy>;

std::string trimmed(std::string text) {
  absl::StripAsciiWhitespace(&text);
  return text;
}

/// The "key=value,key=value" that may follow a name. Each key is taken out as it is read.
class Options {
 public:
  Options(std::string policy, const std::string& text) : policy_(std::move(policy)) {
    for (const auto part : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
      const std::pair<std::string, std::string> pair =
          absl::StrSplit(part, absl::MaxSplits('=', 1));
      if (part.find('=') == part.npos ||
          !values_.emplace(trimmed(pair.first), trimmed(pair.second)).second) {
        fail<InvalidArgumentError>("options of the policy \"", policy_,
                                   "\" are written key=value,key=value with each key once, not \"",
                                   text, "\"");
      }
    }
  }

  std::optional<std::string> take(const char* key) {
    known_.emplace_back(key);
    auto found = values_.extract(key);
    return found ? std::optional(std::move(found.mapped())) : std::nullopt;
  }

  void take(const char* key, double& number) {
    const auto value = take(key);
    if (value && !absl::SimpleAtod(*value, &number)) {
      fail<InvalidArgumentError>(key, " must be a number, not \"", *value, "\"");
    }
  }

  void check_all_taken() const {
    if (values_.empty()) return;
    fail<InvalidArgumentError>("the policy \"", policy_, "\" has no option \"",
                               values_.begin()->first, "\". It takes ",
                               known_.empty() ? "none" : absl::StrJoin(known_, " and "));
  }

 private:
  std::string policy_;
  std::map<std::string, std::string> values_;
  std::vector<std::string> known_;
};

template <typename P>
Policy make_plain(Options& /*options*/) {
  return std::make_shared<P>();
}

Policy make_const(Options& options) {
  const auto budget = options.take("budget");
  return std::make_shared<policies::Const>(budget ? std::optional<Size>(*budget) : std::nullopt);
}

Policy make_gemini(Options& options) {
  policies::GeminiOptions chosen;
  options.take("warmup_non_model_ratio", chosen.warmup_non_model_ratio);
  options.take("steady_cap_ratio", chosen.steady_cap_ratio);
  return std::make_shared<policies::Gemini>(chosen);
}

Policy make_static(Options& options) {
  policies::StaticOptions chosen;
  options.take("offload_param_frac", chosen.offload_param_frac);
  options.take("offload_optim_frac", chosen.offload_optim_frac);
  return std::make_shared<policies::Static>(chosen);
}

struct Entry {
  std::function<Policy(Options&)> make;
  bool built_in = true;
};

/// Entries are shared, so that no factory is run, copied or destroyed under the mutex: a Python one
/// needs the GIL for that.
struct Registry {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<const Entry>> entries{
      {"auto", std::make_shared<Entry>(Entry{&make_plain<policies::Auto>})},
      {"const", std::make_shared<Entry>(Entry{&make_const})},
      {"cpu", std::make_shared<Entry>(Entry{&make_plain<policies::Cpu>})},
      {"cuda", std::make_shared<Entry>(Entry{&make_plain<policies::Cuda>})},
      {"gemini", std::make_shared<Entry>(Entry{&make_gemini})},
      {"lru", std::make_shared<Entry>(Entry{&make_plain<policies::Lru>})},
      {"static", std::make_shared<Entry>(Entry{&make_static})}};
};

Registry& registry() {
  // Never destroyed: a factory may belong to an interpreter that is gone by then.
  static auto* const instance = new Registry;
  return *instance;
}

std::shared_ptr<const Entry> find_entry(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().entries.find(name);
  return found == registry().entries.end() ? nullptr : found->second;
}

}  // namespace

Policy make_policy(std::string_view text) {
  const std::string whole(text);
  const std::pair<std::string, std::string> parts = absl::StrSplit(whole, absl::MaxSplits(':', 1));
  const std::string name = trimmed(parts.first);
  if (const auto entry = find_entry(name)) {
    Options options(name, parts.second);
    Policy policy = entry->make(options);
    options.check_all_taken();
    if (!policy) fail<PolicyError>("the factory of the policy \"", name, "\" gave none");
    return policy;
  }
  if (const std::size_t suffix = whole.find(".so:"); suffix != std::string::npos) {
    return load_policy(whole.substr(0, suffix + 3), whole.substr(suffix + 4));
  }
  if (whole.ends_with(".so") || whole.find('/') != std::string::npos) return load_policy(whole);
  fail<InvalidArgumentError>("there is no policy named \"", name, "\". The names are ",
                             absl::StrJoin(policy_names(), ", "),
                             "; or give the path of a plug-in");
}

void register_policy(const std::string& name, PolicyFactory factory, bool replace) {
  if (name.empty() || !std::ranges::all_of(name, [](char c) {
        return absl::ascii_isalnum(c) || c == '_' || c == '-';
      })) {
    fail<InvalidArgumentError>("a policy's name has letters, digits, \"_\" and \"-\", unlike \"",
                               name, "\"");
  }
  if (!factory) fail<InvalidArgumentError>("the policy \"", name, "\" was given no factory");
  std::shared_ptr<const Entry> entry = std::make_shared<Entry>(
      Entry{[factory = std::move(factory)](Options& /*options*/) { return factory(); }, false});
  const std::scoped_lock lock(registry().mutex);
  auto& slot = registry().entries[name];
  if (slot && slot->built_in) {
    fail<InvalidArgumentError>("\"", name, "\" is a built-in policy. Choose another name");
  }
  if (slot && !replace) {
    fail<InvalidArgumentError>("a policy named \"", name,
                               "\" is already registered. Set replace to take its place");
  }
  slot.swap(entry);
}

std::vector<std::string> policy_names() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<std::string> names;
  names.reserve(registry().entries.size());
  for (const auto& [name, entry] : registry().entries) names.push_back(name);
  return names;
}

}  // namespace twinmem
