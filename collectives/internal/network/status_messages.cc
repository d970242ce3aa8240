#include "dtensor/collectives/internal/network/status_messages.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/internal/result_bytes.h"
#include "dtensor/collectives/internal/pairing.h"

namespace dtensor::network {
namespace {

// A message is a status code and its text, or else this and the rank awaited.
constexpr char kWaiting = 0;
// A failed rank may exit next, so it gives its messages this long to leave.
constexpr std::chrono::milliseconds kLongestFlush(200);

}  // namespace

StatusMessages::StatusMessages(Network& network, Membership membership)
    : network_(network), membership_(std::move(membership)) {}

StatusMessages::~StatusMessages() {
  if (sending_.empty() || !network_.is_usable() || AreAllSent()) return;
  bool are_stopped = true;
  for (size_t i = 0; i < sending_.size(); ++i)
    are_stopped &=
        sending_[i] == Network::Request::kNone || network_.Drop(sending_[i], receivers_[i]);
  if (!are_stopped) KeepForever(std::make_shared<decltype(texts_)>(std::move(texts_)));
}

void StatusMessages::Attend(int awaited, std::chrono::steady_clock::duration waited) {
  Poll();
  const bool is_long =
      std::chrono::floor<std::chrono::milliseconds>(waited) > membership_.timeout() / 4;
  if (!is_long) return EndWait();
  if (awaited != awaited_ && membership_.world_size <= kMostRanksAllInTouch) SayAwaited(awaited);
}

int StatusMessages::EndOfLine(int awaited) {
  return EndOfWaits(awaited, [&](int rank) {
    // Back at this rank, the waits go round again.
    if (rank == membership_.world_rank()) return awaited;
    const auto next = awaited_by_.find(rank);
    return next != awaited_by_.end() ? next->second : -1;
  });
}

void StatusMessages::Poll() {
  while (const std::optional<Network::Unexpected> message = network_.Take(kStatusTag)) {
    const std::string& text = message->text;
    if (text[0] != kWaiting) {
      membership_.segment->ClaimReport();
      membership_.segment->Poison(DecodeResult(text).status());
    } else if (int awaited = 0; absl::SimpleAtoi(text.substr(1), &awaited)) {
      awaited_by_[message->sender] = awaited;
    }
  }
}

void StatusMessages::ReportFailure() {
  Segment& segment = *membership_.segment;
  if (!segment.is_poisoned() || !segment.ClaimReport()) return;
  Send(EncodeResult(segment.status()), /*to_this_host=*/false);
  const std::lock_guard lock(mutex_);
  for (Deadline deadline(kLongestFlush); !AreAllSent() && deadline.Nap();) {
  }
}

void StatusMessages::SayAwaited(int awaited) {
  awaited_ = awaited;
  Send(kWaiting + absl::StrCat(awaited), /*to_this_host=*/true);
}

// A rank that can't be told has its own deadline, so errors are ignored here and below.
void StatusMessages::Send(std::string text, bool to_this_host) {
  const std::lock_guard lock(mutex_);
  if (AreAllSent()) {
    sending_.clear();
    receivers_.clear();
    texts_.clear();
  }
  const std::string& kept = *texts_.emplace_back(std::make_shared<std::string>(std::move(text)));
  const std::vector<int> local_ranks = membership_.segment->LocalRanks(membership_.world_size);
  for (int rank = 0; rank < membership_.world_size; ++rank) {
    if (rank == membership_.world_rank() || (local_ranks[rank] >= 0 && !to_this_host)) continue;
    try {
      sending_.push_back(network_.Send(rank, kStatusTag, kept.data(), static_cast<int>(kept.size()),
                                       /*is_paced=*/false));
      receivers_.push_back(rank);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

bool StatusMessages::AreAllSent() try {
  std::vector<Network::Ended> ended;
  network_.Poll(absl::MakeSpan(sending_), ended);
  return std::ranges::count(sending_, Network::Request::kNone) == std::ssize(sending_);
} catch (const Error&) {
  return false;
}

}  // namespace dtensor::network
