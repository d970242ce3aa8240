#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dtensor/collectives/mpi/session.h"
#include "dtensor/collectives/shm/waiter.h"

namespace dtensor::mpi {

// Messages with one tag arrive in the order sent, which is all that pairs them up.
enum Tag : uint8_t { kHeaderTag, kDataTag, kTrailerTag, kNoticeTag };

// What ranks tell each other outside their calls: that the world has failed, and whom they have
// long been waiting for. Thread-safe if MPI is.
class Notices final : public shm::OtherHosts {
 public:
  // In a larger world, telling every rank something from every rank costs too much.
  static constexpr int kMostRanksAllInTouch = 256;

  Notices(const Session& session, const shm::Seat& seat, std::chrono::milliseconds timeout);
  ~Notices();

  void Attend(int awaited, std::chrono::steady_clock::duration waited) override;
  int EndOfLine(int awaited) override;
  // Takes back what Attend has said of this rank's wait.
  void EndWait() {
    if (awaited_ >= 0) SayAwaited(-1);
  }

  // Reads what has come. A failure poisons the segment.
  void Poll();
  // Tells the other hosts of the segment's failure, unless they know.
  void ReportFailure();

 private:
  void SayAwaited(int awaited);
  void Send(std::string text, bool to_this_host);

  const Session& session_;
  const std::shared_ptr<shm::Segment> segment_;
  const std::chrono::milliseconds timeout_;
  int awaited_ = -1;
  std::map<int, int> awaited_by_;

  std::mutex mutex_;
  std::vector<MPI_Request> sending_;
  std::vector<std::shared_ptr<const std::string>> texts_;
};

}  // namespace dtensor::mpi
