#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "dtensor/collectives/internal/ucx/library.h"

namespace dtensor::ucx {

inline constexpr ucp_request_param_t kOnHost{
    .op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
    .memory_type = UCS_MEMORY_TYPE_HOST};
inline constexpr ucp_request_param_t kCloseAtOnce{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};

// One rank's UCX worker, and its connections to the others. Methods throw Error. One thread at a
// time.
class Worker {
 public:
  // One that serves can sleep until something arrives, and doesn't wait while it connects.
  explicit Worker(bool serves = false);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  ucp_worker_h get() const { return worker_.get(); }
  std::string Address() const;
  void SetPeers(std::vector<std::string> addresses);

  // The caller closes it. `on_loss` runs when the connection breaks.
  ucs_status_t Connect(const std::string& address, ucp_err_handler_t on_loss, ucp_ep_h& endpoint);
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
