#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "dtensor/sync/internal/mailbox.h"
#include "dtensor/sync/internal/reads.h"
#include "dtensor/sync/internal/snapshots.h"
#include "dtensor/sync/internal/versions.h"

namespace dtensor::sync {

// Answers the subscribers for one rank of a publisher, on a thread of its own. It keeps no plan,
// and waits for no one subscriber.
class Server {
 public:
  struct Served {
    std::string name;
    int64_t bytes;
    // The tensor itself, if there are no snapshots.
    Tensor live = {};
  };
  struct Asked {
    Peer peer;
    int64_t ticket;
    Request request;
    std::string body;
  };

  // Throws Error. `tensors` are in the order of the manifest.
  Server(std::vector<Served> tensors, int slots, int64_t memory_budget, const std::string& socket,
         bool uses_network);
  ~Server();

  const Snapshots& snapshots() const { return snapshots_; }
  // Empty without the network.
  const std::string& address() const { return address_; }

  // Once it returns, this rank serves nothing more from the slot.
  void Withdraw(int64_t slot);
  // For rank 0. Subscribers that wait are granted a new version before `work` can run again.
  void WithVersions(absl::FunctionRef<void(Versions&)> work);
  // Throws Error unless the read lies within it.
  const Served& SourceOf(const Read& read) const;

  // For a GpuSender, which must reply to what it takes.
  std::optional<Asked> TakeGpuRequest(std::chrono::milliseconds timeout);
  void Reply(const Asked& asked, const absl::Status& status, std::string body = {});

 private:
  using Clock = std::chrono::steady_clock;

  struct Waiting {
    Peer peer;
    int64_t ticket;
    int64_t after;
    Deadline deadline;
  };

  void Serve();
  void ServeOnce();
  bool MayEnd() const;
  void Handle(Peer peer, std::string request);
  void Forget(Peer peer);
  void AnswerWaiting();
  std::deque<Asked>::iterator NextFetch();
  std::string Answer(std::string_view request);

  const std::vector<Served> tensors_;
  const int slots_;
  const int64_t memory_budget_;
  const Snapshots snapshots_;
  // Held while a reply is made from that slot.
  std::mutex slot_mutexes_[Snapshots::kMostSlots];

  std::mutex mutex_;
  Versions versions_;
  std::list<Waiting> waiting_;
  std::vector<Message> replies_;
  std::deque<Asked> gpu_requests_;
  std::condition_variable has_gpu_requests_;

  Mailbox mailbox_;
  std::string address_;
  std::deque<Asked> fetches_;
  Clock::time_point last_fetch_;
  std::atomic<Clock::time_point> closed_at_ = Clock::time_point();
  std::thread thread_;
};

}  // namespace dtensor::sync
