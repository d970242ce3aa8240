#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/sync/internal/catalog.h"
#include "dtensor/sync/internal/mailbox.h"
#include "dtensor/sync/internal/protocol.h"
#include "dtensor/sync/internal/snapshots.h"

namespace dtensor::sync {

// One rank's way to the ranks of a publisher, to which it connects as it needs them. A rank that
// has gone or is silent makes a call Unavailable. Methods may also throw Error.
class Connection {
 public:
  // What a busy publisher may take to answer. After the caller's deadline it gets only a lease.
  static constexpr std::chrono::seconds kLongestSilence{30};

  // `manifest` must outlive it.
  Connection(const Manifest& manifest, bool shares_memory);

  const std::vector<bool>& is_near() const { return is_near_; }
  // Null unless they can be read in place.
  const Snapshots* SnapshotsOf(int rank);

  // Returns a ticket.
  int64_t Ask(int rank, Request request, std::string body);
  // Sleeps until something arrives, or for `timeout`.
  void Await(std::chrono::milliseconds timeout);
  // Empty until the reply is there.
  std::optional<absl::StatusOr<std::string>> Take(int64_t ticket);
  // Replies to what has been asked so far are thrown away.
  void ForgetAsked() { asked_.clear(); }
  absl::StatusOr<std::string> Call(int rank, Request request, std::string body,
                                   std::chrono::milliseconds timeout);
  static absl::Status SilenceOf(int rank);

  // These three are for a subscriber's rank 0. Acquire waits up to `timeout` for a version after
  // sequence number `after`, and gives a sequence number of 0 if none came.
  absl::StatusOr<Grant> Acquire(int64_t after, std::chrono::milliseconds timeout);
  void Renew() { Tell(Request::kRenew, {}); }
  void Release(int64_t held, bool wants_changes);

  // Reads a box of a source, and waits for it.
  absl::Status ReadBox(const Catalog& catalog, const Grant& version, int source, const Box& box,
                       const View& to, const Deadline& deadline);
  int64_t bytes_read() const { return bytes_read_; }

 private:
  struct Reached {
    Peer peer = 0;
    absl::Status status;
    std::optional<Snapshots> snapshots;
  };
  struct Asked {
    int rank;
    std::optional<absl::StatusOr<std::string>> reply = std::nullopt;
  };

  Reached& Reach(int rank);
  void Tell(Request request, std::string body);

  const Manifest& manifest_;
  std::vector<bool> is_near_;
  Mailbox mailbox_;
  std::map<int, Reached> reached_;
  std::map<int64_t, Asked> asked_;
  int64_t last_ticket_ = 0;
  int64_t bytes_read_ = 0;
};

// The start of a kFetch.
inline Encoder BeginFetch(const Grant& version, int64_t base, int64_t bytes) {
  return std::move(Encoder().Int(version.slot).Int(version.sequence).Int(base).Int(bytes));
}

}  // namespace dtensor::sync
