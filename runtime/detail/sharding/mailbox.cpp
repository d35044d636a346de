#include <future>
#include <tuple>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <twinmem/runtime/detail/model/agreement.h>
#include <twinmem/runtime/detail/sharding/mailbox.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

/// The time that a live store gets, after the timeout, to say which ranks were silent.
constexpr std::chrono::seconds kStoreGrace{1};
constexpr std::int64_t kRoundsBetweenDeletes = 32;

}  // namespace

struct Mailbox::Client {
  c10::intrusive_ptr<c10d::Store> store;
  std::string prefix;
  int rank;
  int ranks;

  [[nodiscard]] std::string key(std::int64_t round, int owner) const {
    return text(prefix, round, "/", owner);
  }

  [[nodiscard]] Delivery exchange(std::int64_t round, const std::string& message,
                                  std::chrono::milliseconds timeout) const {
    std::vector<std::string> keys;
    keys.reserve(ranks);
    for (int other = 0; other < ranks; ++other) keys.push_back(key(round, other));
    Delivery delivery;
    try {
      store->set(keys[rank], message);
      // `multiGet` waits by itself, but for as long as the store says, which other groups share.
      if (store->getTimeout() != timeout) store->wait(keys, timeout);
      for (const auto& bytes : store->multiGet(keys)) {
        delivery.messages.emplace_back(bytes.begin(), bytes.end());
      }
      return delivery;
    } catch (const std::exception& error) {
      delivery.error = message_of(error);
    }
    try {
      for (int other = 0; other < ranks; ++other) {
        if (!store->check({keys[other]})) delivery.silent.push_back(other);
      }
    } catch (const std::exception& error) {
      log(LogLevel::Debug, "cannot tell which ranks are silent: ", message_of(error));
      delivery.silent.clear();
    }
    return delivery;
  }

  /// Every rank has posted `round`, so all have read the earlier ones.
  void delete_before(std::int64_t round) const {
    try {
      for (std::int64_t old = round - kRoundsBetweenDeletes; old < round; ++old) {
        store->deleteKey(key(old, rank));
      }
    } catch (const std::exception& error) {
      log(LogLevel::Debug, "old messages stay in the store: ", message_of(error));
    }
  }
};

Mailbox::Mailbox(c10::intrusive_ptr<c10d::Store> store, std::string prefix, int rank, int ranks)
    : client_(new Client{std::move(store), std::move(prefix), rank, ranks}) {}

Mailbox::~Mailbox() {
  if (round_ == 0 || in_forked_child()) return;
  const auto idle = std::make_shared<std::promise<void>>();
  worker_->post([idle] { idle->set_value(); });
  if (idle->get_future().wait_for(kStoreGrace) != std::future_status::ready) {
    std::ignore = worker_.release();
  }
}

Mailbox::Delivery Mailbox::exchange(const std::string& message, std::chrono::milliseconds timeout) {
  const auto promise = std::make_shared<std::promise<Delivery>>();
  std::future<Delivery> future = promise->get_future();
  worker_->post([client = client_, round = round_++, message, timeout, promise] {
    Delivery delivery = client->exchange(round, message, timeout);
    const bool tidy = !delivery.messages.empty() && round > 0 && round % kRoundsBetweenDeletes == 0;
    promise->set_value(std::move(delivery));
    if (tidy) client->delete_before(round);
  });
  if (future.wait_for(timeout + kStoreGrace) == std::future_status::ready) {
    return future.get();
  }
  return {.error = "the process that hosts it did not answer within the process group's timeout"};
}

}  // namespace twinmem::detail
