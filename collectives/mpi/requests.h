#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/collectives/mpi/notices.h"

namespace dtensor::mpi {

// Sends and receives that are under way. Methods throw Error.
class Requests {
 public:
  struct Entry {
    int peer;
    Tag tag;
    bool is_send;
    // The caller's, to recognise it by.
    int number;
  };

  Requests(const Session& session, const shm::Seat& seat, Notices& notices,
           std::chrono::milliseconds timeout)
      : session_(session), seat_(seat), notices_(notices), timeout_(timeout) {}

  // Of any size: MPI counts in int, so a large one goes in parts. Returns how many.
  int Post(const Entry& entry, const void* data, int64_t bytes);

  // Waits for them all, and calls `on_done` for each part, which may post more. It gives up if the
  // world is poisoned, a rank of this host dies, or nothing completes before the timeout.
  void Finish(absl::FunctionRef<void(const Entry&)> on_done);

  // Waits for ranks that may just be busy, and returns false at a failure or the timeout, for which
  // it blames nobody.
  bool FinishQuietly();

  // After a failure. Returns false if some could not be stopped, and may still use their memory.
  bool Cancel();

 private:
  using Clock = std::chrono::steady_clock;

  bool TakeCompleted(absl::FunctionRef<void(const Entry&)> on_done);
  const Entry& FindBlocker() const;
  void Diagnose(int awaited, Clock::duration waited);

  const Session& session_;
  const shm::Seat& seat_;
  Notices& notices_;
  const std::chrono::milliseconds timeout_;
  std::vector<MPI_Request> requests_;
  std::vector<Entry> entries_;
  int unfinished_ = 0;
  std::vector<int> completed_;
  std::vector<MPI_Status> statuses_;
  Clock::time_point last_roll_call_;
};

}  // namespace dtensor::mpi
