#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"

namespace dtensor::shm {

// A Unix socket in the abstract namespace that carries whole messages, and files with them.
class UnixSocket {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  struct Received {
    std::string text;
    // The caller's to close, or -1.
    int file = -1;
  };

  static absl::StatusOr<UnixSocket> Listen(std::string_view name);
  // Empty if nobody listens yet.
  static absl::StatusOr<UnixSocket> Connect(std::string_view name);

  UnixSocket() = default;
  UnixSocket(UnixSocket&& other) noexcept : file_(std::exchange(other.file_, -1)) {}
  UnixSocket& operator=(UnixSocket&& other) noexcept {
    std::swap(file_, other.file_);
    return *this;
  }
  ~UnixSocket();

  explicit operator bool() const { return file_ >= 0; }
  int file() const { return file_; }

  // Empty if nobody is waiting.
  absl::StatusOr<UnixSocket> Accept() const;
  bool PeerIsSameUser() const;
  // A peer that has gone shows in the next Receive.
  void Send(std::string_view text, int file = -1) const;
  // Nothing if the peer has gone, or at the deadline.
  std::optional<Received> Receive(Deadline deadline) const;

 private:
  explicit UnixSocket(int file) : file_(file) {}

  int file_ = -1;
};

// For poll: 0 once it has passed, and never more than a minute.
int MillisecondsUntil(UnixSocket::Deadline deadline);

}  // namespace dtensor::shm
