#pragma once

#include <memory>

#include "dtensor/collectives/internal/bootstrap/meeting.h"
#include "dtensor/collectives/internal/mpi/library.h"
#include "dtensor/tensor/error.h"

namespace dtensor::mpi {

// With MPI's own words, unless `code` is MPI_SUCCESS.
absl::Status StatusOf(int code, std::string_view what);
// Throws that.
inline void Check(int code, std::string_view what) {
  if (code != MPI_SUCCESS) throw Error(StatusOf(code, what));
}
bool IsFinalised();

// One world's private copy of an MPI communicator.
class Session final : public Meeting {
 public:
  static absl::StatusOr<std::shared_ptr<Meeting>> Open(std::optional<int> handle,
                                                       std::chrono::milliseconds timeout);
  ~Session() override;

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own) override;
  void Abandon(const absl::Status& /*cause*/) override { is_abandoned_ = true; }

  // Its errors are returned, not fatal.
  MPI_Comm communicator() const { return communicator_; }
  bool allows_any_thread() const { return allows_any_thread_; }

 private:
  explicit Session(std::chrono::milliseconds timeout);
  void Duplicate(MPI_Comm original);
  std::string GatherPadded(std::string_view own, size_t bytes) const;
  void Await(MPI_Request& request) const;

  const std::chrono::milliseconds timeout_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  bool allows_any_thread_ = false;
  bool is_abandoned_ = false;
};

}  // namespace dtensor::mpi
