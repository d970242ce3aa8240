#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/base/internal/descriptor.h"
#include "dtensor/collectives/world.h"
#include "dtensor/tensor/box.h"

namespace dtensor {

// What one rank tells one peer. Only that rank writes it.
//
// Each phase between two ranks has the next number n. Both post n, each waits for the other's post,
// reads what it needs, and sets `done` to n; a rank that sent anything waits for that `done`.
//
// Two posts are enough. A rank writes post n + 2 only after finishing phase n + 1, for which it saw
// the peer's post n + 1, which the peer wrote after it had finished with post n. So the ranks are
// never more than one phase apart, and the counters may wrap.
//
// For the same reason, two inline messages are enough. A rank that has copied its sends into the
// phase's inline message needs no `done`, which saves small sends from outside the arena all the
// trips of a ring.
struct alignas(128) Channel {
  struct Post {
    // Of the call, and of the sizes that pass between the two in both directions.
    uint64_t fingerprint;
    // Offsets in the segment: where the sends are described, and the ring for the buffered ones.
    int64_t descriptors;
    int64_t ring;
  };

  // The rest of a post, about the sends that are outside the arena.
  struct Terms {
    uint32_t ring_bytes : 29;
    uint32_t is_inline : 1;
    // They skip the ring if their sender offers and their reader accepts.

    // Each of this rank's is long and contiguous.
    uint32_t offers_direct : 1;
    // This rank can read the peer's memory, and only copies from it, to contiguous regions.
    uint32_t accepts_direct : 1;
  };

  std::atomic<uint32_t> posted;
  std::atomic<uint32_t> done;
  Post posts[2];
  Terms terms[2];

  // Bytes ever put into this rank's rings for the peer, and ever taken from the peer's.
  alignas(64) std::atomic<int64_t> written;
  std::atomic<int64_t> consumed;
};
static_assert(sizeof(Channel) == 128);

// What any rank may ask of one rank.
struct alignas(128) RankState {
  enum Presence : uint32_t { kAbsent, kJoined, kLeft };

  // A futex word, rung only while `sleeping` is set.
  std::atomic<uint32_t> doorbell;
  std::atomic<uint32_t> sleeping;
  std::atomic<Presence> presence;
  int32_t pid;
  int32_t world_rank;
  // How long it waits for a rank that shows no progress.
  std::atomic<std::chrono::milliseconds> timeout;
  // See PrivateReader.
  uint64_t token;
  uintptr_t token_address;

  // Whom it is waiting for; see Waiter.
  alignas(64) std::atomic<uint64_t> blocked;
  // When it last woke during that wait, in ticks of the steady clock.
  std::atomic<int64_t> awake_at;
  // Its latest call, for error messages. Stable while it waits for the rank that reads it.
  char call[440];
};

// The memory that the ranks of one host share: control words, and then one arena per rank. It is an
// anonymous file, so a kill leaves nothing behind, and it is mapped once, far larger than it will
// be used, so that arenas grow without moving.
//
// Here and in the classes that use it, a rank is its number on this host, from 0 to size() - 1.
class Segment {
 public:
  // World ranks are the same as those here until RankState::world_rank is changed.
  static absl::StatusOr<std::shared_ptr<Segment>> Create(int ranks, int64_t most_arena_bytes = 0);
  // Maps the file of another process's segment, and owns `file` even after a failure.
  static absl::StatusOr<std::shared_ptr<Segment>> Attach(int file, int ranks);
  ~Segment();

  int file() const { return file_.file(); }
  int size() const { return ranks_; }
  int WorldRank(int rank) const { return state(rank).world_rank; }
  // For each rank of the world, its number here, or -1.
  std::vector<int> LocalRanks(int world_size) const;
  RankState& state(int rank) const { return states_[rank]; }
  Channel& channel(int from, int to) const { return channels_[from * ranks_ + to]; }

  int64_t inline_bytes() const { return inline_bytes_; }
  std::byte* InlineMessage(int from, int to, uint32_t phase) const {
    return inline_messages_ + ((from * ranks_ + to) * 2 + phase % 2) * inline_bytes_;
  }

  // Peers exchange offsets, never pointers.
  std::byte* At(int64_t offset) const { return base_ + offset; }
  int64_t OffsetOf(const std::byte* address) const { return address - base_; }
  bool Contains(const std::byte* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base_) <
           static_cast<uintptr_t>(bytes_);
  }
  Range ArenaOf(int rank) const;
  // Gives the whole pages inside `range` back to the system.
  void Discard(Range range) const;

  void Join(int rank);
  void Leave(int rank);
  bool HasLeft(int rank) const { return state(rank).presence == RankState::kLeft; }
  // Whether its process has ended without leaving. Makes a system call.
  bool HasDied(int rank) const;
  // The world rank of one that has.
  std::optional<int> FindDead() const;

  // Call after changing what `rank` may be waiting for, with a sequentially consistent store.
  void Wake(int rank) const {
    if (state(rank).sleeping.load() != 0) Ring(rank);
  }
  // Sleeps unless the doorbell has rung since it read `doorbell`.
  void Sleep(int rank, uint32_t doorbell, std::chrono::milliseconds longest) const;

  // Records the cause unless there is one already, and wakes everyone.
  void Poison(const absl::Status& cause);
  bool is_poisoned() const { return header_->first_failure.load() != 0; }
  absl::Status status() const { return is_poisoned() ? FirstFailure() : absl::OkStatus(); }
  // True for the first caller only, whose duty it is to tell the other hosts of the failure.
  bool ClaimReport() { return !header_->is_reported.exchange(true); }

 private:
  struct Failure {
    absl::StatusCode code;
    char message[2044];
  };
  // A failure is written to a record of its own before it competes to be the first, so a rank that
  // dies halfway blocks nobody.
  struct alignas(128) Header {
    static constexpr uint32_t kRecords = 2 * kMaxLocalRanks + 2;

    std::atomic<uint32_t> first_failure;  // 1 + the index of its record.
    std::atomic<uint32_t> records_taken;
    std::atomic<bool> is_reported;
    Failure records[kRecords];
  };

  Segment(Descriptor file, std::byte* base, int ranks, int64_t arena_bytes);
  static int64_t ControlBytes(int ranks);
  // Takes `file` only if it succeeds.
  static std::shared_ptr<Segment> Map(Descriptor& file, int ranks, int64_t arena_bytes);
  void Ring(int rank) const;
  absl::Status FirstFailure() const;

  const Descriptor file_;
  std::byte* const base_;
  const int ranks_;
  const int64_t arena_bytes_;
  const int64_t bytes_;
  Header* const header_;
  RankState* const states_;
  Channel* const channels_;
  const int64_t inline_bytes_;
  std::byte* const inline_messages_;
};

// Copies `text` into `buffer` with a NUL after it, ending in "..." if it had to be cut.
void CopyText(std::string_view text, absl::Span<char> buffer);

}  // namespace dtensor
