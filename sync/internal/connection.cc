#include "dtensor/sync/internal/connection.h"

#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/host/host_id.h"
#include "dtensor/sync/internal/link_plan.h"

namespace dtensor::sync {
namespace {

absl::Status AboutRank(int rank, std::string_view words) {
  return absl::UnavailableError(absl::StrCat("the publisher's rank ", rank, " ", words));
}

}  // namespace

Connection::Connection(const Manifest& manifest, bool shares_memory) : manifest_(manifest) {
  const uint64_t host = HostId();
  for (const Manifest::Rank& rank : manifest.ranks)
    is_near_.push_back(rank.address.empty() || (shares_memory && rank.host == host));
}

absl::Status Connection::SilenceOf(int rank) { return AboutRank(rank, "doesn't answer"); }

Connection::Reached& Connection::Reach(int rank) {
  const auto [known, is_new] = reached_.try_emplace(rank);
  Reached& reached = known->second;
  if (!is_new) return reached;
  if (!is_near_[rank]) {
    UcxChannels* network = nullptr;
    // A UCX that can't start is no fault of the publisher's, and waiting won't mend it.
    const absl::Status started = Caught([&] {
      network = &mailbox_.network();
      return absl::OkStatus();
    });
    if (!started.ok()) reached.status = absl::FailedPreconditionError(started.message());
    if (started.ok()) reached.peer = network->Connect(manifest_.ranks[rank].address);
  } else if (auto made = mailbox_.host().Connect(manifest_.SocketOf(rank), Deadline(kLease));
             made.ok()) {
    reached.peer = made->first;
    if (manifest_.has_snapshots)
      reached.snapshots = OrThrow(Snapshots::Map(std::move(made->second)));
  } else {
    reached.status = AboutRank(rank, made.status().message());
  }
  return reached;
}

const Snapshots* Connection::SnapshotsOf(int rank) {
  if (!is_near_[rank]) return nullptr;
  const Reached& reached = Reach(rank);
  return reached.snapshots ? &*reached.snapshots : nullptr;
}

int64_t Connection::Ask(int rank, Request request, std::string body) {
  asked_.emplace(++last_ticket_, Asked{rank});
  mailbox_.Send(Reach(rank).peer,
                Footer{last_ticket_, static_cast<int64_t>(request)}.After(std::move(body)));
  return last_ticket_;
}

void Connection::Tell(Request request, std::string body) {
  mailbox_.Send(Reach(0).peer, Footer{0, static_cast<int64_t>(request)}.After(std::move(body)));
  Await({});
}

void Connection::Await(std::chrono::milliseconds timeout) {
  for (auto& [peer, bytes] : mailbox_.Receive(timeout)) {
    if (!bytes) {
      for (auto& [rank, reached] : reached_) {
        if (reached.peer != peer) continue;
        reached.status =
            AboutRank(rank, is_near_[rank] ? "has gone" : "has gone, or UCX can't reach it");
      }
      continue;
    }
    const auto [ticket, code] = Footer::TakeFrom(*bytes);
    const auto asked = asked_.find(ticket);
    if (asked == asked_.end()) continue;
    if (code == 0) {
      asked->second.reply = *std::move(bytes);
    } else {
      asked->second.reply = absl::Status(static_cast<absl::StatusCode>(code), *bytes);
    }
  }
}

std::optional<absl::StatusOr<std::string>> Connection::Take(int64_t ticket) {
  Asked& asked = asked_.at(ticket);
  if (!asked.reply) {
    const absl::Status& status = reached_[asked.rank].status;
    if (status.ok()) return std::nullopt;
    asked.reply = status;
  }
  return std::move(asked_.extract(ticket).mapped().reply);
}

absl::StatusOr<std::string> Connection::Call(int rank, Request request, std::string body,
                                             std::chrono::milliseconds timeout) {
  const int64_t ticket = Ask(rank, request, std::move(body));
  for (const Deadline deadline(timeout);;) {
    if (auto reply = Take(ticket)) return *std::move(reply);
    if (deadline.has_passed()) {
      // It may be this process that was stopped.
      Await(kTurn);
      return Take(ticket).value_or(SilenceOf(rank));
    }
    Await(std::min(deadline.left(), kTurn));
  }
}

absl::StatusOr<Grant> Connection::Acquire(int64_t after, std::chrono::milliseconds timeout) {
  DT_ASSIGN_OR_RETURN(const std::string reply,
                      Call(0, Request::kAcquire, Encoder().Int(after).Int(timeout.count()).Take(),
                           timeout + kLease));
  if (reply.empty()) return Grant();
  Decoder from(reply);
  return Grant{from.Int(), from.Int(), from.Below(Snapshots::kMostSlots), from.Int()};
}

void Connection::Release(int64_t held, bool wants_changes) {
  std::string body = Encoder().Int(held).Int(wants_changes).Take();
  if (manifest_.has_snapshots) return Tell(Request::kRelease, std::move(body));
  // The trainer waits for it, so it must not be lost if this process ends next.
  Call(0, Request::kRelease, std::move(body), kLease).IgnoreError();
}

absl::Status Connection::ReadBox(const Catalog& catalog, const Grant& version, int source,
                                 const Box& box, const View& to, const Deadline& deadline) {
  const std::string& name = manifest_.tensors[source].name;
  const auto read_one = [&](int rank, Read read, const View& place) -> absl::Status {
    bytes_read_ += read.ResultBytes();
    if (const Snapshots* snapshots = SnapshotsOf(rank)) {
      DT_RETURN_IF_ERROR(CarryOut(read, {snapshots->data(version.slot, source), name}, place));
      return snapshots->Holds(version.slot, version.sequence) ? absl::OkStatus() : ReplacedError();
    }
    Encoder request = BeginFetch(version, 0, read.ResultBytes());
    read.Encode(request);
    DT_ASSIGN_OR_RETURN(
        const std::string reply,
        Call(rank, Request::kFetch, request.Text({}).Text({}).Take(),
             std::min<std::chrono::milliseconds>(deadline.left() + kLease, kLongestSilence)));
    Decoder from(reply);
    const Result result = Result::Decode(from);
    Decoder::Expect(std::ssize(result.bytes) == read.ResultBytes());
    read.start = 0;
    read.strides = ContiguousStrides(read.sizes);
    return CarryOut(read, {result.elements(), name}, place);
  };
  absl::Status status;
  ForEachSlab(box.sizes, kLargestChunk / to.element_bytes, [&](Box slab) {
    for (int dim = 0; dim < box.ndim(); ++dim) slab.offsets[dim] += box.offsets[dim];
    catalog.ForEachRead(source, slab, is_near_, 0, [&](int rank, const Box& part, Read read) {
      if (status.ok()) status = read_one(rank, std::move(read), to.Part(part, box));
    });
  });
  return status;
}

}  // namespace dtensor::sync
