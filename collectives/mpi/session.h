#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "dtensor/collectives/backends.h"
#include "dtensor/collectives/mpi/library.h"

namespace dtensor::mpi {

// Throws Error, with MPI's own words, unless `code` is MPI_SUCCESS.
void Check(int code, std::string_view what);

// Keeps memory for ever, because a request that can't be cancelled may still use it.
void KeepForever(std::shared_ptr<const void> memory);

class Session final : public MpiSession {
 public:
  static absl::StatusOr<std::unique_ptr<MpiSession>> Open(std::optional<int> handle,
                                                          std::chrono::milliseconds timeout);
  ~Session() override;

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  absl::StatusOr<std::string> AllGather(std::string_view own) override;
  void Abandon() override;

  // Its errors are returned, not fatal.
  MPI_Comm communicator() const { return communicator_; }
  bool allows_any_thread() const { return allows_any_thread_; }

 private:
  explicit Session(std::chrono::milliseconds timeout);
  void Duplicate(MPI_Comm original);
  void Await(MPI_Request& request) const;

  const std::chrono::milliseconds timeout_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  bool allows_any_thread_ = false;
  bool is_abandoned_ = false;
};

}  // namespace dtensor::mpi
