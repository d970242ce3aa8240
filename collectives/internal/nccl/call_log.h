#pragma once

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "dtensor/collectives/internal/host/membership.h"
#include "dtensor/collectives/internal/nccl/trailer_body.h"
#include "dtensor/collectives/internal/pairing.h"

namespace dtensor::nccl {

// What the NCCL ranks of one host tell each other, in the arenas of their segment, which have no
// other use. NCCL itself pairs up any two calls of equal size, and can't say whom it waits for.
//
// Nobody waits to compare calls. A rank logs its n-th call with a peer, and then looks whether the
// peer has logged its own. Both steps are sequentially consistent, so at least one of the two sees
// the other's, and it does so before it launches, when nothing has passed between them yet. An
// entry is a hash of all their calls so far, so one that was overwritten unseen still counts.
class CallLog {
 public:
  static constexpr size_t kLongestNote = 256;

  explicit CallLog(const Membership& membership);

  // Every local rank's note, once they are all there.
  absl::StatusOr<std::vector<std::string>> ShareNotes(std::string_view own,
                                                      std::chrono::milliseconds timeout);

  // Logs a call, and compares it with the local peers that have made theirs. `fingerprints` is by
  // world rank. One caller at a time.
  absl::Status LogCall(std::string_view description, const std::map<int, uint64_t>& fingerprints,
                       uint64_t subject_hash = 0);

  struct Awaited {
    int local_rank = -1;
    bool has_left = false;
  };
  // A local rank that has yet to make a call that this one has made, if any. Tells the others too.
  Awaited FindAwaited();
  // A local rank that hasn't called FindAwaited for that long, as if it were stopped, or -1.
  int FindSilent(std::chrono::milliseconds silence) const;
  // The local rank at the end of the line of waits that begins with `awaited`.
  int EndOfLine(int awaited) const;

  // The host's one.
  Verdict& verdict() const;

 private:
  struct Page;
  struct Log;

  Page& PageOf(int rank) const;
  Log& LogOf(int rank, int peer) const;
  std::string Description(int rank, uint64_t call) const;

  const Membership membership_;
  const std::vector<int> local_ranks_;
  uint64_t calls_ = 0;
  std::vector<uint64_t> hashes_;
};

}  // namespace dtensor::nccl
