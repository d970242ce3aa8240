#include "dtensor/collectives/mpi/notices.h"

#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "dtensor/collectives/pairing.h"

namespace dtensor::mpi {
namespace {

// A notice is a status code and its message, or else this and the rank awaited.
constexpr char kWaiting = 0;
// A failed rank may exit next, so it gives its notices this long to leave.
constexpr std::chrono::milliseconds kLongestFlush(200);

}  // namespace

Notices::Notices(const Session& session, const shm::Seat& seat, std::chrono::milliseconds timeout)
    : session_(session), segment_(seat.segment), timeout_(timeout) {}

Notices::~Notices() {
  int are_sent = 1;
  if (!sending_.empty()) {
    MPI_Testall(static_cast<int>(sending_.size()), sending_.data(), &are_sent, MPI_STATUSES_IGNORE);
  }
  if (are_sent != 0) return;
  for (auto& text : texts_) KeepForever(std::move(text));
}

void Notices::Attend(int awaited, std::chrono::steady_clock::duration waited) {
  Poll();
  const bool is_long = std::chrono::floor<std::chrono::milliseconds>(waited) > timeout_ / 4;
  if (!is_long) return EndWait();
  if (awaited != awaited_ && session_.size() <= kMostRanksAllInTouch) SayAwaited(awaited);
}

int Notices::EndOfLine(int awaited) {
  return EndOfWaits(awaited, [&](int rank) {
    // Back at this rank, the waits go round again.
    if (rank == session_.rank()) return awaited;
    const auto next = awaited_by_.find(rank);
    return next != awaited_by_.end() ? next->second : -1;
  });
}

void Notices::Poll() {
  while (true) {
    int has_come = 0;
    MPI_Status status;
    Check(MPI_Iprobe(MPI_ANY_SOURCE, kNoticeTag, session_.communicator(), &has_come, &status),
          "a probe");
    if (has_come == 0) return;
    int size = 0;
    MPI_Get_count(&status, MPI_BYTE, &size);
    std::string text(size, '\0');
    // It is short enough to have come whole, so this doesn't wait.
    Check(MPI_Recv(text.data(), size, MPI_BYTE, status.MPI_SOURCE, kNoticeTag,
                   session_.communicator(), MPI_STATUS_IGNORE),
          "a receive");
    if (text[0] != kWaiting) {
      segment_->ClaimReport();
      segment_->Poison(absl::Status(static_cast<absl::StatusCode>(text[0]), text.substr(1)));
    } else if (int awaited = 0; absl::SimpleAtoi(text.substr(1), &awaited)) {
      awaited_by_[status.MPI_SOURCE] = awaited;
    }
  }
}

void Notices::ReportFailure() {
  if (!segment_->is_poisoned() || !segment_->ClaimReport()) return;
  const absl::Status cause = segment_->status();
  Send(static_cast<char>(cause.code()) + std::string(cause.message()), /*to_this_host=*/false);
  const std::lock_guard lock(mutex_);
  const auto deadline = std::chrono::steady_clock::now() + kLongestFlush;
  for (int are_sent = 0; are_sent == 0 && std::chrono::steady_clock::now() < deadline;) {
    MPI_Testall(static_cast<int>(sending_.size()), sending_.data(), &are_sent, MPI_STATUSES_IGNORE);
    std::this_thread::yield();
  }
}

void Notices::SayAwaited(int awaited) {
  awaited_ = awaited;
  Send(kWaiting + absl::StrCat(awaited), /*to_this_host=*/true);
}

// A rank that can't be told has its own deadline, so errors are ignored.
void Notices::Send(std::string text, bool to_this_host) {
  const std::lock_guard lock(mutex_);
  int are_sent = 0;
  MPI_Testall(static_cast<int>(sending_.size()), sending_.data(), &are_sent, MPI_STATUSES_IGNORE);
  if (are_sent != 0) {
    sending_.clear();
    texts_.clear();
  }
  const std::string& kept = *texts_.emplace_back(std::make_shared<std::string>(std::move(text)));
  const std::vector<int> local_ranks = segment_->LocalRanks(session_.size());
  for (int rank = 0; rank < session_.size(); ++rank) {
    if (rank == session_.rank() || (local_ranks[rank] >= 0 && !to_this_host)) continue;
    MPI_Isend(kept.data(), static_cast<int>(kept.size()), MPI_BYTE, rank, kNoticeTag,
              session_.communicator(), &sending_.emplace_back(MPI_REQUEST_NULL));
  }
}

}  // namespace dtensor::mpi
