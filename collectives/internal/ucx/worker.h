#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "dtensor/collectives/internal/ucx/library.h"

namespace dtensor::ucx {

// One rank's UCX worker, and its connections to the others. Methods throw Error. One thread at a
// time.
class Worker {
 public:
  Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  ucp_worker_h get() const { return worker_.get(); }
  std::string Address() const;
  void SetPeers(std::vector<std::string> addresses);

  // Connects on first use.
  ucp_ep_h EndpointTo(int peer);
  // Ends what is under way with that peer.
  void Disconnect(int peer);
  // In the order that their connections broke.
  const std::vector<int>& lost_peers() const { return lost_peers_; }

  // Moves data until the operation, which may be null or an error, has ended or the time is up.
  // Frees it, and returns UCS_INPROGRESS in the second case.
  ucs_status_t Finish(ucs_status_ptr_t operation, std::chrono::milliseconds timeout);

 private:
  struct Peer {
    Worker* worker;
    std::string address;
    ucp_ep_h endpoint = nullptr;
    bool is_disconnected = false;
  };

  std::vector<Peer> peers_;
  std::vector<int> lost_peers_;
  std::shared_ptr<ucp_context> context_;
  std::shared_ptr<ucp_worker> worker_;
};

}  // namespace dtensor::ucx
