#include "dtensor/collectives/internal/nccl/call_log.h"

#include <array>
#include <bit>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/status_util.h"

namespace dtensor::nccl {
namespace {

constexpr uint64_t kKeptCalls = 256;
constexpr uint64_t kKeptEntries = 64;
constexpr size_t kTextWords = 32;
// In the first rank's arena, after its page and its logs.
constexpr int64_t kVerdictOffset = 1280 << 10;

// In words, since its owner may overwrite a text while another rank reads it.
using Words = std::array<uint64_t, kTextWords>;
using Text = std::array<char, sizeof(Words)>;

}  // namespace

struct CallLog::Page {
  std::atomic<bool> has_note;
  char note[kLongestNote];
  std::atomic<bool> is_aborting;
  std::atomic<std::chrono::steady_clock::time_point> last_heard;
  std::atomic<int> awaited_plus_one;
  std::atomic<uint64_t> calls;
  std::atomic<uint64_t> descriptions[kKeptCalls][kTextWords];
};

struct CallLog::Log {
  struct Entry {
    std::atomic<uint64_t> hash;
    std::atomic<uint64_t> call;
  };

  std::atomic<uint64_t> count;
  Entry entries[kKeptEntries];
};

CallLog::CallLog(const Membership& membership)
    : membership_(membership),
      local_ranks_(membership.segment->LocalRanks(membership.world_size)),
      hashes_(membership.segment->size()) {}

CallLog::Page& CallLog::PageOf(int rank) const {
  static_assert(sizeof(Page) + kMaxLocalRanks * sizeof(Log) <= kVerdictOffset);
  return *reinterpret_cast<Page*>(
      membership_.segment->At(membership_.segment->ArenaOf(rank).begin));
}

CallLog::Log& CallLog::LogOf(int rank, int peer) const {
  return reinterpret_cast<Log*>(&PageOf(rank) + 1)[peer];
}

absl::StatusOr<std::vector<std::string>> CallLog::ShareNotes(std::string_view own,
                                                             std::chrono::milliseconds timeout) {
  const Segment& segment = *membership_.segment;
  own.copy(PageOf(membership_.local_rank).note, kLongestNote);
  PageOf(membership_.local_rank).has_note = true;
  const RankInCall self{membership_.world_rank(), "joining"};
  Deadline deadline(timeout);
  std::vector<std::string> notes;
  for (int rank = 0; rank < segment.size(); ++rank) {
    while (!PageOf(rank).has_note) {
      DT_RETURN_IF_ERROR(segment.status());
      const int awaited = segment.WorldRank(rank);
      if (segment.HasDied(rank)) return DeathError(awaited, self);
      if (!deadline.Nap()) return StallError(awaited, awaited, self, timeout);
    }
    notes.emplace_back(PageOf(rank).note, own.size());
  }
  return notes;
}

absl::Status CallLog::LogCall(std::string_view description,
                              const std::map<int, uint64_t>& fingerprints, uint64_t subject_hash) {
  Page& page = PageOf(membership_.local_rank);
  Text text = {};
  CopyText(description, absl::MakeSpan(text));
  const auto words = std::bit_cast<Words>(text);
  page.calls = ++calls_;
  for (size_t i = 0; i < kTextWords; ++i) {
    page.descriptions[calls_ % kKeptCalls][i].store(words[i], std::memory_order_release);
  }

  for (const auto& [world_rank, fingerprint] : fingerprints) {
    const int peer = local_ranks_[world_rank];
    if (peer < 0) continue;
    hashes_[peer] = Mix(hashes_[peer] + fingerprint + subject_hash);
    Log& own = LogOf(membership_.local_rank, peer);
    const uint64_t number = own.count + 1;
    own.entries[number % kKeptEntries].hash.store(hashes_[peer], std::memory_order_release);
    own.entries[number % kKeptEntries].call.store(calls_, std::memory_order_release);
    own.count = number;

    const Log& other = LogOf(peer, membership_.local_rank);
    if (other.count < number) continue;
    const uint64_t hash = other.entries[number % kKeptEntries].hash;
    const uint64_t call = other.entries[number % kKeptEntries].call;
    const bool may_be_overwritten = other.count + 1 >= number + kKeptEntries;
    if (hash != hashes_[peer] && !may_be_overwritten) {
      return DifferentCallsError({membership_.world_rank(), text.data()},
                                 {world_rank, Description(peer, call)});
    }
  }
  return absl::OkStatus();
}

std::string CallLog::Description(int rank, uint64_t call) const {
  Words words;
  for (size_t i = 0; i < kTextWords; ++i)
    words[i] = PageOf(rank).descriptions[call % kKeptCalls][i];
  if (PageOf(rank).calls >= call + kKeptCalls) return "a call that it made long ago";
  return std::bit_cast<Text>(words).data();
}

CallLog::Awaited CallLog::FindAwaited() {
  Awaited awaited;
  for (int peer = membership_.segment->size() - 1; peer >= 0; --peer) {
    // Read first: once it has left, its count is final.
    const bool has_left = membership_.segment->HasLeft(peer);
    if (LogOf(peer, membership_.local_rank).count >= LogOf(membership_.local_rank, peer).count)
      continue;
    awaited = {peer, has_left};
    if (has_left) break;
  }
  PageOf(membership_.local_rank).awaited_plus_one = awaited.local_rank + 1;
  PageOf(membership_.local_rank).last_heard = std::chrono::steady_clock::now();
  return awaited;
}

int CallLog::FindSilent(std::chrono::milliseconds silence) const {
  const auto now = std::chrono::steady_clock::now();
  for (int rank = 0; rank < membership_.segment->size(); ++rank) {
    if (!membership_.segment->HasLeft(rank) && now - PageOf(rank).last_heard.load() > silence)
      return rank;
  }
  return -1;
}

int CallLog::EndOfLine(int awaited) const {
  return EndOfWaits(awaited, [&](int rank) {
    const int next = PageOf(rank).awaited_plus_one - 1;
    return next >= 0 && LogOf(next, rank).count < LogOf(rank, next).count ? next : -1;
  });
}

Verdict& CallLog::verdict() const {
  static_assert(kVerdictOffset + sizeof(Verdict) + kMaxLocalRanks * sizeof(Finding) <= 2 << 20,
                "the smallest arena");
  return *reinterpret_cast<Verdict*>(
      membership_.segment->At(membership_.segment->ArenaOf(0).begin + kVerdictOffset));
}

}  // namespace dtensor::nccl
