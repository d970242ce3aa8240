#pragma once

#include <sys/socket.h>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/internal/descriptor.h"

namespace dtensor {

// A Unix socket in the abstract namespace that carries whole messages, and files with them.
class UnixSocket : public Descriptor {
 public:
  using Descriptor::Descriptor;

  struct Received {
    std::string text;
    // The caller's to close, or -1.
    int file = -1;
  };

  static absl::StatusOr<UnixSocket> Listen(std::string_view name, int type = SOCK_SEQPACKET);
  // Empty if nobody listens yet.
  static absl::StatusOr<UnixSocket> Connect(std::string_view name, int type = SOCK_SEQPACKET);

  // Empty if nobody is waiting.
  absl::StatusOr<UnixSocket> Accept() const;
  // A peer that has gone shows in the next Receive.
  void Send(std::string_view text, int file = -1) const;
  // Nothing if the peer has gone, or at the deadline.
  std::optional<Received> Receive(Deadline deadline) const;
};

// As the kernel says, of a connected Unix socket.
bool PeerIsSameUser(const Descriptor& socket);

}  // namespace dtensor
