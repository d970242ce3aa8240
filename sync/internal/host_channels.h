#pragma once

#include <deque>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/collectives/internal/host/not_inherited.h"
#include "dtensor/collectives/internal/host/unix_socket.h"
#include "dtensor/sync/internal/channels.h"

namespace dtensor::sync {

// Over Unix sockets, between the processes of one user.
class HostChannels final : public Channels {
 public:
  // Each peer that connects is given `file`, which must stay open.
  absl::Status Listen(const std::string& name, int file);
  // Waits for that file.
  absl::StatusOr<std::pair<Peer, Descriptor>> Connect(const std::string& name, Deadline deadline);

  void Send(Peer peer, std::string& message) override;
  void Drop(Peer peer) override { streams_.erase(peer); }
  void Advance(std::vector<Message>& arrived) override;
  bool PrepareToSleep(std::vector<pollfd>& files) override;
  void AddBacklogs(std::vector<Backlog>& backlogs) const override;

 private:
  // Each message follows its size.
  struct Stream {
    void Write();
    // False once the peer has gone.
    bool Read(Peer peer, std::vector<Message>& arrived);

    UnixSocket socket;
    NotInherited withheld{socket.file()};
    std::deque<std::string> outgoing = {};
    size_t written = 0;
    std::chrono::steady_clock::time_point last_written = {};
    std::string incoming = std::string(sizeof(int64_t), '\0');
    size_t filled = 0;
    bool has_size = false;
  };

  UnixSocket listener_;
  NotInherited withheld_;
  int file_ = -1;
  std::map<Peer, Stream> streams_;
};

}  // namespace dtensor::sync
