#pragma once

#include <algorithm>
#include <memory>
#include <vector>

namespace twinmem::detail {

/// The objects that want to hear from an engine or a runtime. It keeps none of them alive, so a
/// client leaves by being destroyed. Calls need the Lock.
template <typename Client>
class Clients {
 public:
  /// Adding a client again changes nothing.
  void add(const std::shared_ptr<Client>& client) {
    const auto same = [&](const auto& other) { return other.lock() == client; };
    if (std::ranges::any_of(clients_, same)) return;
    const auto gone = std::ranges::find_if(clients_, &std::weak_ptr<Client>::expired);
    (gone != clients_.end() ? *gone : clients_.emplace_back()) = client;
  }

  /// `call` may add clients.
  template <typename Call>
  void each(Call call) const {
    for (std::size_t i = 0; i < clients_.size(); ++i) {
      if (const auto client = clients_[i].lock()) call(*client);
    }
  }

  void clear() { clients_.clear(); }

 private:
  std::vector<std::weak_ptr<Client>> clients_;
};

}  // namespace twinmem::detail
