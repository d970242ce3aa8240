#include "dtensor/sync/internal/host_channels.h"

#include <cerrno>

#include "dtensor/base/status_util.h"
#include "dtensor/sync/internal/protocol.h"

namespace dtensor::sync {

absl::Status HostChannels::Listen(const std::string& name, int file) {
  DT_ASSIGN_OR_RETURN(listener_, UnixSocket::Listen(name, SOCK_STREAM));
  withheld_ = NotInherited(listener_.file());
  file_ = file;
  return absl::OkStatus();
}

absl::StatusOr<std::pair<Peer, Descriptor>> HostChannels::Connect(const std::string& name,
                                                                  Deadline deadline) {
  DT_ASSIGN_OR_RETURN(UnixSocket socket, UnixSocket::Connect(name, SOCK_STREAM));
  if (!socket || !PeerIsSameUser(socket)) return absl::UnavailableError("has gone");
  const std::optional<UnixSocket::Received> greeting = socket.Receive(deadline);
  if (!greeting)
    return absl::UnavailableError(deadline.has_passed() ? "doesn't answer" : "has gone");
  const Peer peer = NewPeer();
  streams_.emplace(peer, Stream{std::move(socket)});
  return std::pair(peer, Descriptor(greeting->file));
}

void HostChannels::Send(Peer peer, std::string& message) {
  const auto found = streams_.find(peer);
  if (found == streams_.end()) return;
  Stream& stream = found->second;
  if (stream.outgoing.empty()) stream.last_written = std::chrono::steady_clock::now();
  stream.outgoing.push_back(Encoder().Int(std::ssize(message)).Take());
  stream.outgoing.push_back(std::move(message));
  stream.Write();
}

// A peer that has gone shows in the next read.
void HostChannels::Stream::Write() {
  while (!outgoing.empty()) {
    const std::string& next = outgoing.front();
    const ssize_t size =
        send(socket.file(), next.data() + written, next.size() - written, MSG_NOSIGNAL);
    if (size < 0) return;
    last_written = std::chrono::steady_clock::now();
    written += size;
    if (written < next.size()) continue;
    outgoing.pop_front();
    written = 0;
  }
}

bool HostChannels::Stream::Read(Peer peer, std::vector<Message>& arrived) {
  constexpr int64_t kLongestMessage = int64_t{1} << 30;
  for (;;) {
    const ssize_t size = recv(socket.file(), &incoming[filled], incoming.size() - filled, 0);
    if (size <= 0) return size < 0 && (errno == EAGAIN || errno == EINTR);
    filled += size;
    if (filled < incoming.size()) continue;
    const int64_t next = has_size ? int64_t{sizeof(int64_t)} : Decoder(incoming).Int();
    if (next <= 0 || next > kLongestMessage) return false;
    if (has_size) arrived.push_back({peer, std::move(incoming)});
    incoming.assign(next, '\0');
    filled = 0;
    has_size = !has_size;
  }
}

void HostChannels::Advance(std::vector<Message>& arrived) {
  while (listener_) {
    UnixSocket socket = listener_.Accept().value_or(UnixSocket());
    if (!socket) break;
    if (!PeerIsSameUser(socket)) continue;
    socket.Send("+", file_);
    streams_.emplace(NewPeer(), Stream{std::move(socket)});
  }
  for (auto next = streams_.begin(); next != streams_.end();) {
    auto& [peer, stream] = *next;
    stream.Write();
    const bool is_open = stream.Read(peer, arrived);
    if (!is_open) arrived.push_back({peer, std::nullopt});
    next = is_open ? std::next(next) : streams_.erase(next);
  }
}

bool HostChannels::PrepareToSleep(std::vector<pollfd>& files) {
  if (listener_) files.push_back({listener_.file(), POLLIN});
  for (const auto& [peer, stream] : streams_) {
    files.push_back({stream.socket.file(),
                     static_cast<int16_t>(POLLIN | (stream.outgoing.empty() ? 0 : POLLOUT))});
  }
  return true;
}

void HostChannels::AddBacklogs(std::vector<Backlog>& backlogs) const {
  for (const auto& [peer, stream] : streams_) {
    for (const std::string& message : stream.outgoing)
      backlogs.push_back({peer, std::ssize(message), stream.last_written});
  }
}

}  // namespace dtensor::sync
