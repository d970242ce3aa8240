#pragma once

#include <poll.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "dtensor/base/internal/descriptor.h"

namespace dtensor {

// Messages over a stream socket, between two ends that know one key. It never blocks.
//
// Each end sends a random token. The client then proves the key with a digest of it and both
// tokens, and only after that does the server, so a stranger gets nothing to test guesses on.
// Messages are sealed with keys of this connection alone, and numbered, so none can be read,
// changed or replayed.
class SecureChannel {
 public:
  enum class State : uint8_t { kNew, kProving, kTrusted, kRefused, kClosed };

  static constexpr size_t kLongestMessage = size_t{1} << 30;

  // `key` is a Digest.
  SecureChannel(Descriptor socket, std::string key, bool is_server);

  State state() const { return state_; }
  bool is_open() const { return state_ <= State::kTrusted; }
  bool has_unsent() const { return sent_ < outgoing_.size(); }
  pollfd wanted() const {
    return {socket_.file(), static_cast<int16_t>(POLLIN | (has_unsent() ? POLLOUT : 0))};
  }

  // Reads and writes what the socket allows.
  void Advance();
  // These two are for a trusted peer. Messages that came before the end can still be taken.
  void Send(std::string_view message);
  std::optional<std::string> Take();

 private:
  void Greet();
  void Flush();
  std::string Derive(std::string_view purpose, bool of_server) const;

  Descriptor socket_;
  std::string key_;
  bool is_server_;
  State state_ = State::kNew;
  std::string own_token_;
  std::string peer_token_;
  std::string incoming_;
  std::string outgoing_;
  size_t sent_ = 0;
  uint64_t messages_sent_ = 0;
  uint64_t messages_taken_ = 0;
  bool was_trusted_ = false;
};

}  // namespace dtensor
