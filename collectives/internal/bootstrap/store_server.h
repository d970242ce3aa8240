#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <thread>

#include "dtensor/base/internal/deadline.h"
#include "dtensor/collectives/internal/bootstrap/secure_channel.h"
#include "dtensor/collectives/internal/host/not_inherited.h"

namespace dtensor {

// A request is this, the key, and then for kSet the value. Its answer is an EncodeResult.
struct StoreRequest {
  enum Kind : uint32_t { kSet, kGet, kAdd };

  Kind kind;
  uint32_t key_bytes;
  // The milliseconds to wait, or the amount to add.
  int64_t number;
};

// Holds a store's values, and answers on a thread of its own. It waits for no one connection, so a
// stranger's holds up nobody.
class StoreServer {
 public:
  // It ends when the other end of `owner` is closed, which is a client too.
  StoreServer(Descriptor listener, Descriptor owner, std::string key, bool is_unix);

 private:
  struct Client {
    SecureChannel channel;
    // The key that it waits for.
    std::optional<std::pair<std::string, Deadline>> awaited = std::nullopt;
  };

  void Serve();
  void Poll();
  void Accept();
  bool DropOldestStranger(int kept);
  void Answer(Client& client, const std::string& message);

  const Descriptor listener_;
  const NotInherited withheld_{listener_.file()};
  const std::string key_;
  const bool is_unix_;
  std::map<std::string, std::string> values_;
  // The owner first, and then by age.
  std::list<Client> clients_;
  std::jthread thread_;
};

}  // namespace dtensor
