#include "dtensor/collectives/internal/host/unix_socket.h"

#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include "absl/strings/str_cat.h"

namespace dtensor {
namespace {

constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr size_t kLongestMessage = 4096;

struct Address {
  explicit Address(std::string_view name)
      : length(offsetof(sockaddr_un, sun_path) + 1 +
               name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1)) {}

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address = {.sun_family = AF_UNIX};
  socklen_t length;
};

// A message with room for one file.
struct Envelope {
  Envelope(const char* text, size_t size) : body{const_cast<char*>(text), size} {}

  iovec body;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header = {
      .msg_iov = &body, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)};
};

absl::Status SocketError(std::string_view what) {
  return absl::Status(
      errno == EADDRINUSE ? absl::StatusCode::kAlreadyExists : absl::StatusCode::kResourceExhausted,
      absl::StrCat("can't ", what, " a Unix socket: ", std::strerror(errno)));
}

}  // namespace

absl::StatusOr<UnixSocket> UnixSocket::Listen(std::string_view name, int type) {
  UnixSocket listener(socket(AF_UNIX, type | kFlags, 0));
  const Address address(name);
  if (!listener || bind(listener.file(), address.get(), address.length) != 0 ||
      listen(listener.file(), SOMAXCONN) != 0) {
    return SocketError("listen on");
  }
  return listener;
}

absl::StatusOr<UnixSocket> UnixSocket::Connect(std::string_view name, int type) {
  UnixSocket connection(socket(AF_UNIX, type | kFlags, 0));
  const Address address(name);
  if (connection && connect(connection.file(), address.get(), address.length) == 0)
    return connection;
  if (errno == ECONNREFUSED || errno == EAGAIN || errno == EINTR) return UnixSocket();
  return SocketError("connect to");
}

absl::StatusOr<UnixSocket> UnixSocket::Accept() const {
  UnixSocket connection(accept4(file(), nullptr, nullptr, kFlags));
  if (connection || errno == EAGAIN || errno == EINTR || errno == ECONNABORTED) return connection;
  return SocketError("accept on");
}

bool PeerIsSameUser(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(socket.file(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

void UnixSocket::Send(std::string_view text, int file) const {
  text = text.substr(0, kLongestMessage);
  Envelope envelope(text.data(), text.size());
  if (file < 0) {
    envelope.header.msg_controllen = 0;
  } else {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_len = CMSG_LEN(sizeof(file));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  }
  sendmsg(this->file(), &envelope.header, MSG_NOSIGNAL);
}

std::optional<UnixSocket::Received> UnixSocket::Receive(Deadline deadline) const {
  for (pollfd wanted{file(), POLLIN}; poll(&wanted, 1, deadline.poll_milliseconds()) <= 0;) {
    if (deadline.has_passed()) return std::nullopt;
  }
  Received received{std::string(kLongestMessage, '\0')};
  Envelope envelope(received.text.data(), received.text.size());
  ssize_t size = recvmsg(file(), &envelope.header, MSG_CMSG_CLOEXEC);
  // A peer that closed without reading is reported first, ahead of what it sent.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(file(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (size <= 0) return std::nullopt;
  received.text.resize(size);
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    std::memcpy(&received.file, CMSG_DATA(rights), sizeof(received.file));
  }
  return received;
}

}  // namespace dtensor
