// A placement policy in C++: it is registered, checked, and then used by name.
#include <algorithm>
#include <iostream>

#include <twinmem/placement/conformance.h>

namespace {

class LargestFirst final : public twinmem::PlacementPolicy {
 public:
  std::vector<twinmem::TensorId> evict(const twinmem::EvictionRequest& request) override {
    std::vector<twinmem::Candidate> ranked;
    for (const twinmem::Candidate& tensor : request.candidates) ranked.push_back(tensor);
    std::ranges::sort(ranked, std::greater(), &twinmem::Candidate::bytes);
    std::vector<twinmem::TensorId> victims(ranked.size());
    std::ranges::transform(ranked, victims.begin(), &twinmem::Candidate::id);
    return victims;
  }

  [[nodiscard]] std::string name() const override { return "largest_first"; }
};

}  // namespace

int main() {
  twinmem::register_policy("largest_first", [] { return std::make_shared<LargestFirst>(); });
  // The name now also serves in twinmem::manage(model, {.policy = "largest_first"}).
  for (const twinmem::ScenarioResult& result : twinmem::check_policy("largest_first")) {
    std::cout << result.scenario << ": " << twinmem::format_bytes(result.move_volume) << " moved\n";
  }
}
