#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <twinmem/stateful_tensor/detail/host/cores.h>

// A GPU hangs off one socket. Copies and updates that use another socket's memory cross the link
// between the sockets, which all ranks share.
namespace twinmem::detail {

/// The NUMA node of the PCI device `bus_id`, if the system says. `root` is where /sys is found.
std::optional<int> node_of_device(const std::string& bus_id,
                                  const std::filesystem::path& root = "/");
/// Empty without a node.
Cores cores_of_node(std::optional<int> node, const std::filesystem::path& root = "/");

/// Has pages that are not yet touched come from `node` for as long as it has any. A policy that the
/// user gave the process, as with numactl, wins.
void prefer_node(void* data, std::int64_t bytes, std::optional<int> node);

/// Names the cores of the GPU's node.
void set_near_cores(const Cores& cores);
/// Those of them that this process may use, or else all that it may use.
Cores near_cores();

/// While it lives, this thread runs on the near cores, if they are enough for `threads` threads.
class OnNearCores {
 public:
  explicit OnNearCores(int threads);
  ~OnNearCores();
  OnNearCores(const OnNearCores&) = delete;
  OnNearCores& operator=(const OnNearCores&) = delete;

 private:
  std::optional<Cores> former_;
};

}  // namespace twinmem::detail
