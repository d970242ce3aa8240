#include "dtensor/collectives/internal/nccl/watchdog.h"

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/nccl/trailers.h"

namespace dtensor::nccl {
namespace {

constexpr std::chrono::milliseconds kInterval(20);

}  // namespace

Watchdog::Watchdog(const Membership& membership, CallLog& call_log, Comms& comms,
                   std::chrono::milliseconds timeout)
    : membership_(membership),
      call_log_(call_log),
      comms_(comms),
      timeout_(timeout),
      watcher_(std::bind_front(&Watchdog::Watch, this)),
      retirer_(std::bind_front(&Watchdog::RetireCalls, this)) {}

void Watchdog::Begin(std::string_view description) {
  const std::lock_guard lock(mutex_);
  if (oldest_ == next_) oldest_since_ = Clock::now();
  if (next_ - oldest_ < kMostCalls) ++next_;
  Call& call = calls_[(next_ - 1) % kMostCalls];
  CopyText(description, absl::MakeSpan(call.description));
  call.is_launched = false;
}

void Watchdog::End(StreamMark ended) {
  const std::lock_guard lock(mutex_);
  Call& call = calls_[(next_ - 1) % kMostCalls];
  call.ended = std::move(ended);
  call.is_launched = true;
}

bool Watchdog::Nap(std::unique_lock<std::mutex>& lock, const std::stop_token& stop) {
  return !stopped_.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); });
}

void Watchdog::RetireCalls(const std::stop_token& stop) try {
  for (std::unique_lock lock(mutex_); Nap(lock, stop);) {
    while (oldest_ != next_ && calls_[oldest_ % kMostCalls].is_launched) {
      const StreamMark& ended = calls_[oldest_ % kMostCalls].ended;
      lock.unlock();
      const bool has_ended = ended.IsReached();
      lock.lock();
      if (!has_ended) break;
      ++oldest_;
      oldest_since_ = Clock::now();
    }
  }
} catch (const Error& error) {
  membership_.segment->Poison(Explain(error.status()));
}

void Watchdog::Watch(const std::stop_token& stop) {
  while (!membership_.segment->is_poisoned()) {
    absl::Status cause;
    {
      std::unique_lock lock(mutex_);
      if (!Nap(lock, stop)) return;
      cause = StatusOf(call_log_.verdict());
      if (cause.ok()) cause = Diagnose();
    }
    if (cause.ok()) cause = Explain(comms_.AsyncError());
    if (!cause.ok()) membership_.segment->Poison(cause);
  }
  // An aborted kernel sends garbage, so every trailer that follows must say so.
  call_log_.verdict().Store(Verdict::kAborting);
  comms_.Abort();
}

absl::Status Watchdog::Diagnose() {
  const Segment& segment = *membership_.segment;
  const CallLog::Awaited awaited = call_log_.FindAwaited();
  // A small send ends without its receiver, so this is asked even with no call under way.
  if (awaited.has_left) {
    return FinishedEarlyError(segment.WorldRank(awaited.local_rank), Self());
  }
  if (oldest_ == next_) return absl::OkStatus();
  if (const std::optional<int> dead = segment.FindDead()) return DeathError(*dead, Self());
  if (std::chrono::floor<std::chrono::milliseconds>(Clock::now() - oldest_since_) < timeout_) {
    return absl::OkStatus();
  }
  if (const int silent = call_log_.FindSilent(timeout_ / 2); silent >= 0) {
    return StallError(segment.WorldRank(silent), segment.WorldRank(silent), Self(), timeout_);
  }
  if (awaited.local_rank >= 0) {
    return StallError(segment.WorldRank(call_log_.EndOfLine(awaited.local_rank)),
                      segment.WorldRank(awaited.local_rank), Self(), timeout_);
  }
  return absl::DeadlineExceededError(absl::StrCat(
      "a rank or its GPU has stalled: rank ", membership_.world_rank(), " waited ",
      FormatSeconds(timeout_), " in ", Self().call,
      ", which every rank of this host has made; raise the timeout if it is only slow"));
}

absl::Status Watchdog::Explain(const absl::Status& error) {
  if (error.ok()) return error;
  const std::lock_guard lock(mutex_);
  if (const std::optional<int> dead = membership_.segment->FindDead())
    return DeathError(*dead, Self());
  return WithContext(error, absl::StrCat("rank ", membership_.world_rank(), ": ", Self().call));
}

// In the oldest call that is under way, or else in the last.
RankInCall Watchdog::Self() const {
  return {membership_.world_rank(),
          calls_[std::min(oldest_, next_ - 1) % kMostCalls].description.data()};
}

}  // namespace dtensor::nccl
