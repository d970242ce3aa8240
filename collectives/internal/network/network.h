#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "dtensor/collectives/internal/bootstrap/backends.h"

namespace dtensor::network {

// Messages with one tag arrive in the order sent, which is all that pairs them up.
enum Tag : uint8_t { kHeaderTag, kDataTag, kTrailerTag, kStatusTag };

// In a larger world, telling every rank something from every rank costs too much.
inline constexpr int kMostRanksAllInTouch = 256;

// A rank that has failed keeps its connections this long, so that the others can read its cause.
inline constexpr std::chrono::milliseconds kLinger(20);

// A library that sends bytes between hosts: MPI or UCX. Data moves only while it is polled. Methods
// throw Error.
class Network {
 public:
  // A send or a receive that is under way.
  enum class Request : uintptr_t { kNone };

  struct Ended {
    int index;
    absl::Status status;
  };
  struct Unexpected {
    int sender;
    std::string text;
  };

  virtual ~Network() = default;

  virtual Backend backend() const = 0;
  virtual bool allows_any_thread() const { return true; }
  // False once the program has shut the library down.
  virtual bool is_usable() const { return true; }

  // Of at most 1 GiB. A send that `is_paced` ends only once its receive is posted.
  virtual Request Send(int peer, Tag tag, const void* data, int bytes, bool is_paced) = 0;
  virtual Request Receive(int peer, Tag tag, void* data, int bytes) = 0;
  // Appends those that have ended, which become kNone.
  virtual void Poll(absl::Span<Request> requests, std::vector<Ended>& ended) = 0;
  // A short message that has come with no receive posted.
  virtual std::optional<Unexpected> Take(Tag tag) = 0;
  // The ranks whose connections have broken, in the order that they did.
  virtual std::vector<int> LostPeers() { return {}; }

  // Asks a receive to end early. One that has begun may not.
  virtual void Cancel(Request receive) = 0;
  // Forgets a request with `peer`. Returns false if it may still use its memory.
  virtual bool Drop(Request request, int peer) = 0;
  // Says that the world has failed, after which the library must not wait for other ranks.
  virtual void Abandon() = 0;
};

// Keeps memory for ever, because a request that can't be stopped may still use it.
void KeepForever(std::shared_ptr<const void> memory);

// Shared memory inside a host, and `network` between hosts.
std::unique_ptr<Transport> MakeTransport(std::unique_ptr<Network> network,
                                         const Membership& membership, const WorldOptions& options);

}  // namespace dtensor::network
