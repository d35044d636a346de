#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <c10/util/intrusive_ptr.h>

#include <twinmem/stateful_tensor/detail/base/worker.h>

namespace c10d {
class Store;
}

namespace twinmem::detail {

/// Swaps messages between ranks through a store.
///
/// A client of a TCP store waits for ever if the process that hosts the store has stalled, even in
/// a call with a timeout. So the calls run on a thread of their own, which can be left behind.
class Mailbox {
 public:
  /// Every rank's message, or else why there is none.
  struct Delivery {
    std::vector<std::string> messages;
    /// The ranks that did not post in time.
    std::vector<int> silent;
    /// What went wrong with the store.
    std::string error;
  };

  Mailbox(c10::intrusive_ptr<c10d::Store> store, std::string prefix, int rank, int ranks);
  ~Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  /// It takes one write and one read. The caller must not hold the Lock.
  Delivery exchange(const std::string& message, std::chrono::milliseconds timeout);

 private:
  struct Client;

  std::shared_ptr<const Client> client_;
  std::unique_ptr<Worker> worker_ = std::make_unique<Worker>();
  std::int64_t round_ = 0;
};

}  // namespace twinmem::detail
