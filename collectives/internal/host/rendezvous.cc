#include "dtensor/collectives/internal/host/rendezvous.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"
#include "dtensor/base/internal/result_bytes.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/host/unix_socket.h"

namespace dtensor {
namespace {

// A guest says Hello. Once all have, the host answers each with the file or with a failure, as its
// code and message. The guest answers the file once it holds its lock, from when on a death shows.
struct Hello {
  int32_t world_rank;
  int32_t world_size;
  int32_t local_rank;
  int32_t local_size;
  uint64_t settings;
  cpu_set_t cores;
};

struct Guest {
  UnixSocket socket;
  std::optional<Hello> hello = std::nullopt;
};

Hello HelloOf(const Rendezvous& self) {
  return {self.world_rank, self.world_size, self.local_rank,
          self.local_size, self.settings,   CoreShare::Allowed()};
}

std::string Waited(const Rendezvous& self) {
  return absl::StrCat("rank ", self.world_rank, " waited ", FormatSeconds(self.timeout));
}

absl::Status DiedJoining(int rank) {
  return absl::UnavailableError(absl::StrCat("rank ", rank, " died or gave up while joining"));
}

class Host {
 public:
  explicit Host(const Rendezvous& self) : self_(self), hellos_(self.local_size) {
    hellos_[0] = HelloOf(self);
  }

  absl::StatusOr<Membership> Meet() {
    absl::StatusOr<Membership> membership = Gather();
    if (membership.ok()) return membership;
    for (const Guest& guest : guests_) guest.socket.Send(EncodeResult(membership.status()));
    return membership;
  }

 private:
  absl::StatusOr<Membership> Gather() {
    DT_RETURN_IF_ERROR(AwaitGuests());
    DT_RETURN_IF_ERROR(disagreement_);
    DT_ASSIGN_OR_RETURN(auto segment, Segment::Create(self_.local_size, self_.arena_bytes));
    std::vector<cpu_set_t> cores;
    for (int rank = 0; rank < self_.local_size; ++rank) {
      segment->state(rank).world_rank = hellos_[rank]->world_rank;
      cores.push_back(hellos_[rank]->cores);
    }
    segment->Join(0);
    std::erase_if(guests_, [](const Guest& guest) { return !guest.hello; });
    for (const Guest& guest : guests_) {
      const CoreShare share = CoreShare::Of(guest.hello->cores, cores);
      guest.socket.Send(EncodeResult({}, {reinterpret_cast<const char*>(&share), sizeof(share)}),
                        segment->file());
    }
    const Deadline deadline(self_.timeout);
    for (const Guest& guest : guests_) {
      if (!guest.socket.Receive(deadline)) segment->Poison(DiedJoining(guest.hello->world_rank));
    }
    DT_RETURN_IF_ERROR(segment->status());
    return Membership{std::move(segment), 0, self_.world_size, CoreShare::Of(cores[0], cores)};
  }

  absl::Status AwaitGuests() {
    if (self_.local_size == 1) return absl::OkStatus();
    const absl::StatusOr<UnixSocket> listener = UnixSocket::Listen(self_.SocketName());
    if (absl::IsAlreadyExists(listener.status())) {
      return absl::AlreadyExistsError(
          "another job with the same id is starting on this host; give each its own id or port");
    }
    DT_RETURN_IF_ERROR(listener.status());
    const Deadline deadline(self_.timeout);
    while (std::ranges::count(hellos_, false, &std::optional<Hello>::has_value) > 0) {
      if (deadline.has_passed()) return disagreement_.ok() ? Missing() : disagreement_;
      auto watched = VectorOf(guests_, [](auto& one) { return pollfd{one.socket.file(), POLLIN}; });
      watched.push_back({listener->file(), POLLIN});
      poll(watched.data(), watched.size(), deadline.poll_milliseconds());
      for (size_t i = 0; i < guests_.size(); ++i) {
        if (watched[i].revents != 0) DT_RETURN_IF_ERROR(Hear(guests_[i]));
      }
      std::erase_if(guests_, [](const Guest& guest) { return !guest.socket; });
      DT_ASSIGN_OR_RETURN(UnixSocket newcomer, listener->Accept());
      if (newcomer && PeerIsSameUser(newcomer)) guests_.push_back({std::move(newcomer)});
    }
    return absl::OkStatus();
  }

  absl::Status Hear(Guest& guest) {
    if (guest.hello) return DiedJoining(guest.hello->world_rank);
    const std::optional<UnixSocket::Received> message = guest.socket.Receive(Deadline({}));
    if (!message || message->text.size() != sizeof(Hello)) {
      guest.socket = {};
      return absl::OkStatus();
    }
    Hello& hello = guest.hello.emplace();
    std::memcpy(&hello, message->text.data(), sizeof(hello));
    const auto is_rival = [&](const std::optional<Hello>& other) {
      return other &&
             (other->world_rank == hello.world_rank || other->local_rank == hello.local_rank);
    };
    if (hello.world_size != self_.world_size || hello.local_size != self_.local_size) {
      return Invalid("rank ", self_.world_rank, " and rank ", hello.world_rank,
                     " disagree on the number of ranks; check the launcher's variables");
    }
    if (std::ranges::any_of(hellos_, is_rival)) {
      return Invalid("two processes say that they are rank ", hello.world_rank, ", or local rank ",
                     hello.local_rank, "; give each job its own id or port");
    }
    // The others are still heard, so that they learn the cause too.
    if (hello.settings != self_.settings) {
      disagreement_.Update(DifferentSettingsError(self_.world_rank, hello.world_rank));
    }
    hellos_.at(hello.local_rank) = hello;
    return absl::OkStatus();
  }

  absl::Status Missing() const {
    const auto missing = IndicesWhere(self_.local_size, [&](int rank) { return !hellos_[rank]; });
    return absl::DeadlineExceededError(
        absl::StrCat(Waited(self_), " for local rank ", absl::StrJoin(missing, ", "),
                     " to join; every rank must call JoinWorld, as the same user"));
  }

  const Rendezvous& self_;
  std::vector<std::optional<Hello>> hellos_;
  std::vector<Guest> guests_;
  absl::Status disagreement_;
};

absl::StatusOr<UnixSocket> FindHost(const Rendezvous& self) {
  Deadline deadline(self.timeout);
  do {
    DT_ASSIGN_OR_RETURN(UnixSocket host, UnixSocket::Connect(self.SocketName()));
    if (host && PeerIsSameUser(host)) return host;
    if (host) return absl::PermissionDeniedError("another user's process holds this job's socket");
  } while (deadline.Nap());
  return absl::DeadlineExceededError(absl::StrCat(
      Waited(self), " for local rank 0 to join; every rank must call JoinWorld, as the same user"));
}

absl::StatusOr<Membership> Visit(const Rendezvous& self) {
  DT_ASSIGN_OR_RETURN(const UnixSocket host, FindHost(self));
  const Hello hello = HelloOf(self);
  host.Send({reinterpret_cast<const char*>(&hello), sizeof(hello)});
  // The host's own deadline comes first, and its answer says more.
  const auto answer =
      host.Receive(Deadline(Deadline(self.timeout).left() + std::chrono::seconds(1)));
  if (!answer) return absl::UnavailableError("local rank 0 died or stalled while joining");
  DT_ASSIGN_OR_RETURN(const std::string share, DecodeResult(answer->text));
  Membership membership{.local_rank = self.local_rank, .world_size = self.world_size};
  share.copy(reinterpret_cast<char*>(&membership.cores), sizeof(membership.cores));
  DT_ASSIGN_OR_RETURN(membership.segment, Segment::Attach(answer->file, self.local_size));
  membership.segment->Join(self.local_rank);
  host.Send("joined");
  return membership;
}

}  // namespace

absl::StatusOr<Membership> Rendezvous::Meet() const {
  return local_rank == 0 ? Host(*this).Meet() : Visit(*this);
}

std::string Rendezvous::SocketName() const {
  return absl::StrCat("dtensor-", geteuid(), "-", absl::Hex(job));
}

absl::Status DifferentSettingsError(int rank, int other) {
  return Invalid("rank ", rank, " and rank ", other,
                 " differ in their backend or their WorldOptions; give every rank the same");
}

}  // namespace dtensor
