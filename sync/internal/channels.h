#pragma once

#include <poll.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dtensor::sync {

// Names a connection, at both of its ends or at one. Random, so none is used twice.
using Peer = uint64_t;
Peer NewPeer();

struct Message {
  Peer peer;
  // Without any, the peer has gone.
  std::optional<std::string> bytes;
};

// A message that its peer has not taken yet.
struct Backlog {
  Peer peer;
  int64_t bytes;
  // Since when the peer may have taken nothing.
  std::chrono::steady_clock::time_point since;
};

// Connections that carry whole messages, in order. No method waits for a peer.
class Channels {
 public:
  virtual ~Channels() = default;

  // These two ignore a peer that isn't one of its own.
  virtual void Send(Peer peer, std::string& message) = 0;
  virtual void Drop(Peer peer) = 0;

  // Moves what can be moved.
  virtual void Advance(std::vector<Message>& arrived) = 0;
  // Adds the files that will say when there is more to move. False if there is already.
  virtual bool PrepareToSleep(std::vector<pollfd>& files) = 0;
  virtual void AddBacklogs(std::vector<Backlog>& backlogs) const = 0;
};

}  // namespace dtensor::sync
