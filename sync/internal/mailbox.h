#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "dtensor/sync/internal/host_channels.h"
#include "dtensor/sync/internal/ucx_channels.h"

namespace dtensor::sync {

// One rank's connections to the ranks of other jobs. One thread at a time, but for Wake.
class Mailbox {
 public:
  Mailbox();

  HostChannels& host() { return host_; }
  // Starts UCX on first use. Throws Error.
  UcxChannels& network();
  bool has_remote_peers() const { return network_ != nullptr && network_->has_peers(); }

  void Send(Peer peer, std::string message);
  void Drop(Peer peer);
  std::vector<Backlog> Backlogs() const;

  // Sleeps until something arrives, until Wake, or for `timeout`.
  std::vector<Message> Receive(std::chrono::milliseconds timeout);
  void Wake() const;

 private:
  HostChannels host_;
  std::unique_ptr<UcxChannels> network_;
  std::vector<Channels*> all_ = {&host_};
  Descriptor alarm_;
};

}  // namespace dtensor::sync
