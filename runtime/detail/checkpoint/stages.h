#pragma once

#include <memory>
#include <string>
#include <vector>

#include <twinmem/runtime/detail/model/agreement.h>
#include <twinmem/runtime/detail/model/distribution.h>

namespace twinmem::detail {

/// Takes all ranks through the stages of a save or a load together. Without ranks it just runs
/// them.
class Stages {
 public:
  /// It is collective. Each Parameter shows its share for as long as this object lives.
  Stages(Distribution* ranks, std::string doing)
      : ranks_(ranks),
        doing_(std::move(doing)),
        shares_(ranks != nullptr ? ranks->meet_on_shares(doing_) : nullptr) {}

  /// Returns each rank's result. If `stage` fails on one rank, it throws on all.
  std::vector<std::string> collect(absl::FunctionRef<std::string()> stage) {
    if (ranks_ == nullptr) return {stage()};
    return agree([&](const std::string& own) { return ranks_->all_gather(own); }, doing_, stage);
  }

  void run(absl::FunctionRef<void()> stage) {
    collect([&] {
      stage();
      return std::string();
    });
  }

 private:
  Distribution* ranks_;
  std::string doing_;
  std::shared_ptr<void> shares_;
};

}  // namespace twinmem::detail
