// The ucx backend: UCX's tagged messages, as a Network.

#include <algorithm>
#include <mutex>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"
#include "dtensor/collectives/internal/network/network.h"
#include "dtensor/collectives/internal/ucx/worker.h"

namespace dtensor::ucx {
namespace {

using network::Network, network::Tag;
using std::chrono::milliseconds;

// A UCX tag has the sender in its low bits, then our tag, and then bits that only the job knows.
constexpr int kSenderBits = 24;
constexpr int kTagBits = 2;
constexpr ucp_tag_t kSenderMask = (ucp_tag_t{1} << kSenderBits) - 1;

constexpr milliseconds kLongestFlush(200);

class UcxNetwork final : public Network {
 public:
  explicit UcxNetwork(std::shared_ptr<Meeting> meeting) : meeting_(std::move(meeting)) {}

  ~UcxNetwork() override {
    if (!worker_) return;
    try {
      const ucp_request_param_t plain{};
      is_abandoned_ ? Linger()
                    : static_cast<void>(worker_->Finish(
                          ucp_worker_flush_nbx(worker_->get(), &plain), kLongestFlush));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank's calls are all over.
    }
  }

  void Open(milliseconds timeout) {
    worker_.emplace();
    std::vector<std::string> addresses =
        OrThrow(meeting_->AllGather(RandomToken() + worker_->Address()));
    job_ = Hasher().AddBytes(addresses[0]).value() << (kSenderBits + kTagBits);
    for (std::string& address : addresses) address.erase(0, kSecretBytes);
    worker_->SetPeers(std::move(addresses));
    if (meeting_->size() <= network::kMostRanksAllInTouch) GreetAll(timeout);
  }

  Backend backend() const override { return Backend::kUcx; }

  Request Send(int peer, Tag tag, const void* data, int bytes, bool is_paced) override {
    const std::lock_guard lock(mutex_);
    const auto send = is_paced ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx;
    return Started(
        send(worker_->EndpointTo(peer), data, bytes, TagOf(meeting_->rank(), tag), &kOnHost), peer);
  }

  Request Receive(int peer, Tag tag, void* data, int bytes) override {
    const std::lock_guard lock(mutex_);
    return Started(
        ucp_tag_recv_nbx(worker_->get(), data, bytes, TagOf(peer, tag), ~ucp_tag_t{0}, &kOnHost),
        peer);
  }

  void Poll(absl::Span<Request> requests, std::vector<Ended>& ended) override {
    const std::lock_guard lock(mutex_);
    ucp_worker_progress(worker_->get());
    for (int index = 0; index < std::ssize(requests); ++index) {
      if (requests[index] == Request::kNone) continue;
      const ucs_status_t status = ucp_request_check_status(ToUcx(requests[index]));
      if (status == UCS_INPROGRESS) continue;
      ucp_request_free(ToUcx(std::exchange(requests[index], Request::kNone)));
      ended.push_back({index, StatusOf(status, "it")});
    }
  }

  std::optional<Unexpected> Take(Tag tag) override {
    const std::lock_guard lock(mutex_);
    ucp_worker_progress(worker_->get());
    ucp_tag_recv_info_t about{};
    ucp_tag_message_h found =
        ucp_tag_probe_nb(worker_->get(), TagOf(0, tag), ~kSenderMask, /*remove=*/1, &about);
    if (found == nullptr) return std::nullopt;
    const auto text = std::make_shared<std::string>(about.length, '\0');
    const ucs_status_t status = worker_->Finish(
        ucp_tag_msg_recv_nbx(worker_->get(), text->data(), text->size(), found, &kOnHost),
        kLongestFlush);
    if (status == UCS_OK)
      return Unexpected{static_cast<int>(about.sender_tag & kSenderMask), *text};
    network::KeepForever(text);
    return std::nullopt;
  }

  std::vector<int> LostPeers() override {
    const std::lock_guard lock(mutex_);
    return worker_->lost_peers();
  }

  void Cancel(Request receive) override {
    const std::lock_guard lock(mutex_);
    ucp_request_cancel(worker_->get(), ToUcx(receive));
  }

  bool Drop(Request request, int peer) override {
    const std::lock_guard lock(mutex_);
    Linger();
    worker_->Disconnect(peer);
    return worker_->Finish(ToUcx(request), network::kLinger) != UCS_INPROGRESS;
  }

  void Abandon() override {
    is_abandoned_ = true;
    meeting_->Abandon(absl::AbortedError("the world has failed"));
  }

 private:
  static void* ToUcx(Request request) {
    return reinterpret_cast<void*>(request);  // NOLINT(performance-no-int-to-ptr)
  }

  // UCX tells of a broken connection only as it moves data.
  Request Started(ucs_status_ptr_t operation, int peer) {
    if (UCS_PTR_IS_PTR(operation))
      return static_cast<Request>(reinterpret_cast<uintptr_t>(operation));
    ucp_worker_progress(worker_->get());
    throw Error(StatusOf(operation != nullptr ? UCS_PTR_STATUS(operation) : UCS_ERR_UNSUPPORTED,
                         absl::StrCat("starting a transfer with rank ", peer)));
  }

  ucp_tag_t TagOf(int sender, Tag tag) const {
    return job_ | ucp_tag_t{tag} << kSenderBits | sender;
  }

  void Linger() {
    for (Deadline deadline(std::exchange(has_lingered_, true) ? milliseconds() : network::kLinger);
         deadline.Nap();) {
      while (ucp_worker_progress(worker_->get()) != 0 && !deadline.has_passed()) {
      }
    }
  }

  // A connection is made only while both ends poll, and a rank that fails can't wait for that. It
  // also finds a network that doesn't reach, at once.
  void GreetAll(milliseconds timeout) {
    std::vector<Request> requests;
    for (int peer = 0; peer < meeting_->size(); ++peer) {
      const bool is_self = peer == meeting_->rank();
      requests.push_back(is_self
                             ? Request::kNone
                             : Send(peer, network::kTrailerTag, nullptr, 0, /*is_paced=*/false));
      requests.push_back(is_self ? Request::kNone
                                 : Receive(peer, network::kTrailerTag, nullptr, 0));
    }
    std::vector<Ended> ended;
    for (Deadline deadline(timeout);;) {
      for (int turn = 0; turn < 16; ++turn) Poll(absl::MakeSpan(requests), ended);
      const auto failed =
          std::ranges::find_if(ended, [](const Ended& one) { return !one.status.ok(); });
      const auto pending =
          std::ranges::find_if(requests, [](Request one) { return one != Request::kNone; });
      if (failed == ended.end() && pending == requests.end()) return;
      const std::vector<int> lost = LostPeers();
      if (failed == ended.end() && lost.empty() && deadline.Nap()) continue;
      const auto index = failed != ended.end() ? failed->index : pending - requests.begin();
      throw Error(absl::UnavailableError(absl::StrCat(
          "rank ", meeting_->rank(), " can't reach rank ", lost.empty() ? index / 2 : lost.front(),
          " through UCX; unless that rank has died, check the firewall, or name a network that all "
          "hosts share in UCX_NET_DEVICES")));
    }
  }

  const std::shared_ptr<Meeting> meeting_;
  std::mutex mutex_;
  // Empty in a world of one host.
  std::optional<Worker> worker_;
  ucp_tag_t job_ = 0;
  bool is_abandoned_ = false;
  bool has_lingered_ = false;
};

[[maybe_unused]] const bool is_installed = [] {
  Backends::Linked()[Backend::kUcx] =
      [](JoiningRank rank, WorldOptions& options) -> absl::StatusOr<std::unique_ptr<Transport>> {
    try {
      auto network = std::make_unique<UcxNetwork>(std::move(rank.meeting));
      if (rank.membership.segment->size() < rank.membership.world_size)
        network->Open(options.timeout);
      return network::MakeTransport(std::move(network), rank.membership, options);
    } catch (const Error& error) {
      return error.status();
    }
  };
  return true;
}();

}  // namespace
}  // namespace dtensor::ucx
