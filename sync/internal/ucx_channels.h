#pragma once

#include <list>
#include <map>
#include <string>

#include "dtensor/collectives/internal/ucx/worker.h"
#include "dtensor/sync/internal/channels.h"

namespace dtensor::sync {

// Over UCX. A message's tag is its Peer. The first message of a peer has the token that is in the
// address that it was given, and a stranger's are thrown away. Methods throw Error.
class UcxChannels final : public Channels {
 public:
  UcxChannels();
  ~UcxChannels() override;

  std::string Address() const { return token_ + worker_.Address(); }
  Peer Connect(const std::string& address);
  bool has_peers() const { return !endpoints_.empty(); }

  void Send(Peer peer, std::string& message) override;
  void Drop(Peer peer) override;
  void Advance(std::vector<Message>& arrived) override;
  bool PrepareToSleep(std::vector<pollfd>& files) override;
  void AddBacklogs(std::vector<Backlog>& backlogs) const override;

 private:
  struct Endpoint {
    ucp_ep_h handle = nullptr;
    bool is_lost = false;
  };
  // UCX uses `bytes` until the request ends.
  struct Operation {
    ucs_status_t Check();

    Peer peer;
    std::string bytes;
    ucs_status_ptr_t request = nullptr;
    std::chrono::steady_clock::time_point began = std::chrono::steady_clock::now();
  };

  void Open(Peer peer, const std::string& address);
  void StartReceives(std::vector<Message>& arrived);
  void FinishReceives(std::vector<Message>& arrived);
  void NoteLoss(Peer peer);

  const std::string token_;
  std::map<Peer, Endpoint> endpoints_;
  // With the closing of endpoints.
  std::list<Operation> sends_;
  std::list<Operation> receives_;
  // Last, so that it ends before the memory that it uses.
  ucx::Worker worker_;
  int events_ = -1;
};

}  // namespace dtensor::sync
