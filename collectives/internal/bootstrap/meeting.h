#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/collectives/store.h"

namespace dtensor {

// How the ranks of a job talk before they have a transport: through MPI, or a Store.
class Meeting {
 public:
  virtual ~Meeting() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Every rank's `own`, in order.
  virtual absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own) = 0;
  // Says that the world is made, and that no AllGather follows.
  virtual void Finish() {}
  // Says that the world has failed, after which nothing may wait for other ranks.
  virtual void Abandon(const absl::Status& cause) = 0;
};

// The store may hold what earlier meetings left, even ones that failed. It is used until Finish or
// Abandon, which on rank 0 wait for the others, since that rank may be serving it. It may be null
// for one rank.
absl::StatusOr<std::shared_ptr<Meeting>> MeetAtStore(Store* store, int rank, int size,
                                                     std::chrono::milliseconds timeout);

}  // namespace dtensor
