#pragma once

#include <chrono>
#include <cstdint>
#include <cstring>
#include <string>

#include "dtensor/sync/internal/encoding.h"

// What a subscriber's ranks ask of a publisher's. A publisher only answers.
namespace dtensor::sync {

// Both jobs must have the same.
inline constexpr int64_t kProtocolVersion = 1;

// Ranks that work or wait for long compare notes this often, and renew their lease.
inline constexpr std::chrono::milliseconds kTurn(100);
inline constexpr std::chrono::milliseconds kLease(2000);
// The most bytes of elements in one reply.
inline constexpr int64_t kLargestChunk = 1 << 20;
// For NCCL. A peer that has stopped holds up a publisher's rank for at most these times.
inline constexpr int64_t kLargestGpuMessage = 32 << 20;
inline constexpr std::chrono::seconds kLongestGpuMessage(5), kLongestGpuJoin(20);

enum class Request : int64_t {
  kPing,
  // The next three go from rank 0 to rank 0.
  // A sequence number, and milliseconds to wait for a later one. The reply is a Grant, or empty.
  kAcquire,
  kRenew,
  // The sequence number that the subscriber now has or 0, and whether it wants changes from that.
  kRelease,
  // A slot, its sequence number, that of the subscriber's version or 0, the bytes asked for, and
  // then each Read with its scales in both versions. The reply has a Result for each.
  kFetch,
  // The last two are for a GpuSender, and begin with the version's sequence number.
  // From rank 0 to rank 0: the subscriber's ranks. The reply has a link's number, and NCCL's id.
  kJoinGpus,
  // That number, the subscriber's rank, the bytes asked for, and each Read. The message follows the
  // reply.
  kSendFromGpu,
};

// A version, and where all the publisher's ranks keep it.
struct Grant {
  // Counts the publisher's versions from 1.
  int64_t sequence = 0;
  int64_t step = 0;
  int64_t slot = 0;
  // Whether another subscriber reads the other slot, so that the next version would replace this.
  int64_t is_contested = 0;
};

// Ends every message, so that taking it off moves nothing.
struct Footer {
  static Footer TakeFrom(std::string& message) {
    Footer footer{};
    Decoder::Expect(message.size() >= sizeof(footer));
    std::memcpy(&footer, &message[message.size() - sizeof(footer)], sizeof(footer));
    message.resize(message.size() - sizeof(footer));
    return footer;
  }
  std::string After(std::string body) const {
    body.append(reinterpret_cast<const char*>(this), sizeof(*this));
    return body;
  }

  // A reply has that of its request. A request with 0 gets none.
  int64_t ticket;
  // A Request, or a reply's absl::StatusCode. The body of a failure is its message.
  int64_t code;
};

inline absl::Status ReplacedError() {
  return absl::AbortedError("the publisher withdrew the version while it was being read");
}

}  // namespace dtensor::sync
