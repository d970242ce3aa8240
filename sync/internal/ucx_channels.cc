#include "dtensor/sync/internal/ucx_channels.h"

#include <algorithm>
#include <set>

#include "dtensor/base/internal/deadline.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"
#include "dtensor/tensor/error.h"

namespace dtensor::sync {
namespace {

// What a stranger can make it hold.
constexpr size_t kLongestGreeting = 64 << 10;
constexpr std::chrono::milliseconds kLongestGoodbye(200);

}  // namespace

// The request is freed once it has ended, and its status is then kept in its place.
ucs_status_t UcxChannels::Operation::Check() {
  if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
  const ucs_status_t status = ucp_request_check_status(request);
  if (status != UCS_INPROGRESS)
    ucp_request_free(
        std::exchange(request, UCS_STATUS_PTR(status)));  // NOLINT(performance-no-int-to-ptr)
  return status;
}

UcxChannels::UcxChannels() : token_(RandomToken()), worker_(/*serves=*/true) {
  OrThrow(ucx::StatusOf(ucp_worker_get_efd(worker_.get(), &events_), "starting"));
}

UcxChannels::~UcxChannels() {
  try {
    while (!endpoints_.empty()) Drop(endpoints_.begin()->first);
    const Deadline deadline(kLongestGoodbye);
    for (std::list<Operation>* operations : {&sends_, &receives_}) {
      for (const Operation& operation : *operations)
        worker_.Finish(operation.request, deadline.left());
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the worker's end closes the rest.
  }
}

void UcxChannels::Open(Peer peer, const std::string& address) {
  Endpoint& endpoint = endpoints_[peer];
  const auto on_loss = [](void* lost, ucp_ep_h /*handle*/, ucs_status_t /*status*/) {
    static_cast<Endpoint*>(lost)->is_lost = true;
  };
  if (worker_.Connect(address, {on_loss, &endpoint}, endpoint.handle) != UCS_OK)
    endpoint = {.is_lost = true};
}

Peer UcxChannels::Connect(const std::string& address) {
  const Peer peer = NewPeer();
  Open(peer, address.substr(kSecretBytes));
  std::string greeting = address.substr(0, kSecretBytes) + worker_.Address();
  Send(peer, greeting);
  return peer;
}

void UcxChannels::Send(Peer peer, std::string& message) {
  const auto found = endpoints_.find(peer);
  if (found == endpoints_.end() || found->second.is_lost) return;
  Operation& send = sends_.emplace_back(peer, std::move(message));
  send.request = ucp_tag_send_nbx(found->second.handle, send.bytes.data(), send.bytes.size(), peer,
                                  &ucx::kOnHost);
}

void UcxChannels::Drop(Peer peer) {
  const auto dropped = endpoints_.extract(peer);
  if (dropped && dropped.mapped().handle != nullptr)
    sends_.emplace_back(peer, "", ucp_ep_close_nbx(dropped.mapped().handle, &ucx::kCloseAtOnce));
}

void UcxChannels::NoteLoss(Peer peer) {
  if (const auto found = endpoints_.find(peer); found != endpoints_.end())
    found->second.is_lost = true;
}

void UcxChannels::StartReceives(std::vector<Message>& arrived) {
  ucp_tag_recv_info_t about{};
  while (ucp_tag_message_h found = ucp_tag_probe_nb(worker_.get(), 0, 0, /*remove=*/1, &about)) {
    const Peer peer = about.sender_tag;
    const size_t size =
        endpoints_.contains(peer) || about.length <= kLongestGreeting ? about.length : 0;
    Operation& receive = receives_.emplace_back(peer, std::string(size, '\0'));
    receive.request =
        ucp_tag_msg_recv_nbx(worker_.get(), receive.bytes.data(), size, found, &ucx::kOnHost);
    // If it is a greeting, what follows it is no stranger's.
    if (!endpoints_.contains(peer)) FinishReceives(arrived);
  }
}

void UcxChannels::FinishReceives(std::vector<Message>& arrived) {
  std::set<Peer> waiting;
  receives_.remove_if([&](Operation& receive) {
    const ucs_status_t status = receive.Check();
    if (status == UCS_INPROGRESS) waiting.insert(receive.peer);
    if (waiting.contains(receive.peer)) return false;
    if (status != UCS_OK) {
      NoteLoss(receive.peer);
    } else if (endpoints_.contains(receive.peer)) {
      arrived.push_back({receive.peer, std::move(receive.bytes)});
    } else if (Digest({receive.bytes.substr(0, kSecretBytes)}) == Digest({token_})) {
      Open(receive.peer, receive.bytes.substr(kSecretBytes));
    }
    return true;
  });
}

void UcxChannels::Advance(std::vector<Message>& arrived) {
  constexpr int kMostTurns = 16;
  for (int turn = 0; turn < kMostTurns && ucp_worker_progress(worker_.get()) != 0;) ++turn;
  StartReceives(arrived);
  FinishReceives(arrived);
  sends_.remove_if([&](Operation& send) {
    const ucs_status_t status = send.Check();
    if (status != UCS_OK && status != UCS_INPROGRESS) NoteLoss(send.peer);
    return status != UCS_INPROGRESS;
  });
  for (auto next = endpoints_.begin(); next != endpoints_.end();) {
    const auto [peer, endpoint] = *next++;
    if (!endpoint.is_lost) continue;
    arrived.push_back({peer, std::nullopt});
    Drop(peer);
  }
}

bool UcxChannels::PrepareToSleep(std::vector<pollfd>& files) {
  files.push_back({events_, POLLIN});
  return ucp_worker_progress(worker_.get()) == 0 && ucp_worker_arm(worker_.get()) != UCS_ERR_BUSY;
}

void UcxChannels::AddBacklogs(std::vector<Backlog>& backlogs) const {
  for (const Operation& send : sends_) {
    if (endpoints_.contains(send.peer))
      backlogs.push_back({send.peer, std::ssize(send.bytes), send.began});
  }
}

}  // namespace dtensor::sync
