#include "dtensor/sync/internal/server.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/sync/internal/gpu_reads.h"
#include "dtensor/sync/internal/job.h"

namespace dtensor::sync {
namespace {

// A publisher that closes takes this much silence to mean that no pull is under way.
constexpr std::chrono::milliseconds kQuiet(300);
constexpr std::chrono::minutes kLongestClosing(1);

std::vector<int64_t> BytesOf(const std::vector<Server::Served>& tensors) {
  std::vector<int64_t> bytes(tensors.size());
  std::ranges::transform(tensors, bytes.begin(), &Server::Served::bytes);
  return bytes;
}

std::string ReplyOf(int64_t ticket, const absl::Status& status, std::string body = {}) {
  return Footer{ticket, static_cast<int64_t>(status.code())}.After(
      status.ok() ? std::move(body) : std::string(status.message()));
}

}  // namespace

Server::Server(std::vector<Served> tensors, int slots, int64_t memory_budget,
               const std::string& socket, bool uses_network)
    : tensors_(std::move(tensors)),
      slots_(slots),
      memory_budget_(memory_budget),
      snapshots_(OrThrow(Snapshots::Create(BytesOf(tensors_), slots))),
      versions_(std::max(slots, 1)) {
  OrThrow(mailbox_.host().Listen(socket, snapshots_.file()));
  if (uses_network) address_ = mailbox_.network().Address();
  thread_ = std::thread([this] { Serve(); });
}

Server::~Server() {
  closed_at_ = Clock::now();
  WithVersions([](Versions& versions) { versions.WithdrawLatest(); });
  mailbox_.Wake();
  thread_.join();
}

void Server::Withdraw(int64_t slot) {
  snapshots_.SetSequence(slot, 0);
  const std::scoped_lock last_reply_is_made(slot_mutexes_[slot]);
  while (const std::optional<Asked> asked = TakeGpuRequest({})) Reply(*asked, ReplacedError());
}

const Server::Served& Server::SourceOf(const Read& read) const {
  Decoder::Expect(read.tensor < std::ssize(tensors_) &&
                  read.End() <= tensors_[read.tensor].bytes / SizeOf(read.dtype));
  return tensors_[read.tensor];
}

std::optional<Server::Asked> Server::TakeGpuRequest(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (!has_gpu_requests_.wait_for(lock, timeout, [&] { return !gpu_requests_.empty(); }))
    return std::nullopt;
  Asked asked = std::move(gpu_requests_.front());
  gpu_requests_.pop_front();
  return asked;
}

void Server::Reply(const Asked& asked, const absl::Status& status, std::string body) {
  const std::scoped_lock lock(mutex_);
  replies_.push_back({asked.peer, ReplyOf(asked.ticket, status, std::move(body))});
  mailbox_.Wake();
}

void Server::WithVersions(absl::FunctionRef<void(Versions&)> work) {
  const std::scoped_lock lock(mutex_);
  work(versions_);
  AnswerWaiting();
  if (!replies_.empty()) mailbox_.Wake();
}

bool Server::MayEnd() const {
  const Clock::time_point closed_at = closed_at_, now = Clock::now();
  if (closed_at == Clock::time_point()) return false;
  return !mailbox_.has_remote_peers() || slots_ == 0 || now > closed_at + kLongestClosing ||
         (now > std::max(closed_at, last_fetch_) + kQuiet &&
          (mailbox_.Backlogs().empty() || now > last_fetch_ + kLease));
}

void Server::Serve() {
  while (!MayEnd()) {
    const absl::Status status = Caught([&] {
      ServeOnce();
      return absl::OkStatus();
    });
    // Memory is short. Subscribers ask again, and the trainer goes on.
    if (!status.ok()) std::this_thread::sleep_for(kTurn);
  }
}

void Server::ServeOnce() {
  std::chrono::milliseconds timeout = kTurn;
  if (!fetches_.empty()) timeout = std::chrono::milliseconds(1);
  if (const auto next = NextFetch(); next != fetches_.end()) {
    timeout = {};
    const Asked fetch = std::move(*next);
    fetches_.erase(next);
    std::string body;
    const absl::Status status = Caught([&] {
      body = Answer(fetch.body);
      return absl::OkStatus();
    });
    mailbox_.Send(fetch.peer, ReplyOf(fetch.ticket, status, std::move(body)));
    last_fetch_ = Clock::now();
  }
  {
    const std::scoped_lock lock(mutex_);
    for (const Waiting& one : waiting_) timeout = std::min(timeout, one.deadline.left());
  }
  for (Message& message : mailbox_.Receive(timeout)) {
    const auto handle = [&] {
      Handle(message.peer, *std::move(message.bytes));
      return absl::OkStatus();
    };
    if (!message.bytes || !Caught(handle).ok()) Forget(message.peer);
  }
  std::unique_lock lock(mutex_);
  AnswerWaiting();
  std::vector<Message> replies = std::exchange(replies_, {});
  lock.unlock();
  for (Message& reply : replies) mailbox_.Send(reply.peer, *std::move(reply.bytes));
}

void Server::Handle(Peer peer, std::string request) {
  const auto [ticket, code] = Footer::TakeFrom(request);
  if (Request{code} == Request::kFetch)
    return fetches_.push_back({peer, ticket, Request::kFetch, std::move(request)});
  Decoder from(request);
  const std::scoped_lock lock(mutex_);
  if (Request{code} == Request::kAcquire) {
    return waiting_.push_back(
        {peer, ticket, from.Int(), Deadline(std::chrono::milliseconds(from.Int()))});
  }
  if (Request{code} == Request::kJoinGpus || Request{code} == Request::kSendFromGpu) {
    if (slots_ > 0 || !snapshots_.Holds(0, from.Int()))
      return replies_.push_back({peer, ReplyOf(ticket, ReplacedError())});
    gpu_requests_.push_back({peer, ticket, Request{code}, std::move(request)});
    return has_gpu_requests_.notify_one();
  }
  if (Request{code} == Request::kRenew) versions_.Renew(peer, Clock::now());
  if (Request{code} == Request::kRelease) {
    const int64_t held = from.Int();
    versions_.Release(peer, held, from.Int() != 0);
  }
  if (ticket != 0) replies_.push_back({peer, ReplyOf(ticket, absl::OkStatus())});
}

void Server::Forget(Peer peer) {
  mailbox_.Drop(peer);
  std::erase_if(fetches_, [&](const Asked& fetch) { return fetch.peer == peer; });
  const std::scoped_lock lock(mutex_);
  waiting_.remove_if([&](const Waiting& one) { return one.peer == peer; });
  std::erase_if(gpu_requests_, [&](const Asked& asked) { return asked.peer == peer; });
  versions_.Forget(peer);
}

void Server::AnswerWaiting() {
  waiting_.remove_if([&](const Waiting& one) {
    const std::optional<Grant> grant = versions_.Acquire(one.peer, one.after, Clock::now());
    if (!grant && !one.deadline.has_passed()) return false;
    Encoder body;
    if (grant) body.Int(grant->sequence).Int(grant->step).Int(grant->slot).Int(grant->is_contested);
    replies_.push_back({one.peer, ReplyOf(one.ticket, absl::OkStatus(), body.Take())});
    return true;
  });
}

// Subscribers that have stopped keep their replies until those fill the budget. The others then get
// one at a time, until room is made.
std::deque<Server::Asked>::iterator Server::NextFetch() {
  if (fetches_.empty()) return fetches_.end();
  const std::vector<Backlog> backlogs = mailbox_.Backlogs();
  int64_t bytes = 0;
  for (const Backlog& backlog : backlogs) bytes += backlog.bytes;
  if (bytes <= memory_budget_ / 2) return fetches_.begin();
  const Backlog oldest = std::ranges::min(backlogs, {}, &Backlog::since);
  if (Clock::now() > oldest.since + kLease) Forget(oldest.peer);
  return std::ranges::find_if(fetches_, [&](const Asked& fetch) {
    return std::ranges::find(backlogs, fetch.peer, &Backlog::peer) == backlogs.end();
  });
}

std::string Server::Answer(std::string_view request) {
  Decoder from(request);
  const int64_t slot = from.Below(std::max(slots_, 1)), sequence = from.Int(), base = from.Int();
  // Looking first keeps a flood of late requests from starving Withdraw of the lock.
  const auto hold = [&](int64_t which, int64_t wanted) {
    std::unique_lock lock(slot_mutexes_[which], std::defer_lock);
    if (snapshots_.Holds(which, wanted)) lock.lock();
    if (lock && !snapshots_.Holds(which, wanted)) lock.unlock();
    return lock;
  };
  const std::unique_lock<std::mutex> locks[] = {hold(0, slot == 0 ? sequence : base),
                                                hold(1, slot == 1 ? sequence : base)};
  if (!locks[slot]) throw Error(ReplacedError());
  Encoder to;
  const int64_t whole_bytes = from.Below(2 * kLargestChunk);
  if (!locks[1 - slot]) to.Reserve(whole_bytes + std::ssize(request));
  while (!from.is_done()) {
    Read read = Read::Decode(from, kLargestChunk);
    const auto scales = from.List<std::vector<float>>(),
               base_scales = from.List<std::vector<float>>();
    const size_t blocks = read.quantising && read.quantising->to ? read.Blocks().volume() : 0;
    Decoder::Expect(scales.size() == blocks);
    const Served& tensor = SourceOf(read);
    const Tensor live =
        tensor.live.device().is_cpu() ? tensor.live : BringToHost(read, tensor.live);
    const bool has_base = locks[1 - slot] && base_scales.size() == blocks;
    const ReadSource before{has_base ? snapshots_.data(1 - slot, read.tensor) : nullptr,
                            tensor.name, base_scales};
    OrThrow(Result::Encode(
        read, {slots_ > 0 ? snapshots_.data(slot, read.tensor) : live.bytes(), tensor.name, scales},
        has_base ? &before : nullptr, to));
  }
  return to.Take();
}

}  // namespace dtensor::sync
