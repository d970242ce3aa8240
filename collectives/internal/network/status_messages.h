#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "dtensor/collectives/internal/network/network.h"
#include "dtensor/collectives/internal/shm/waiter.h"

namespace dtensor::network {

// What ranks tell each other outside their calls: that the world has failed, and whom they have
// long been waiting for. Thread-safe if the network is.
class StatusMessages final : public shm::OtherHosts {
 public:
  StatusMessages(Network& network, Membership membership);
  ~StatusMessages();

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
  bool AreAllSent();

  Network& network_;
  const Membership membership_;
  int awaited_ = -1;
  std::map<int, int> awaited_by_;

  std::mutex mutex_;
  std::vector<Network::Request> sending_;
  std::vector<int> receivers_;
  std::vector<std::shared_ptr<const std::string>> texts_;
};

}  // namespace dtensor::network
