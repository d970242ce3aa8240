#pragma once

#include <atomic>
#include <cstdint>

#include "dtensor/base/host_device.h"
#include "dtensor/base/mix.h"

// The two kernels around an exchange of trailers, for the GPU and for the host. Each is one block.
// trailers.h has the argument.
namespace dtensor::nccl {

inline constexpr int kTrailerThreads = 256;

// A call's description, and in the last word a hash of it.
struct CallText {
  static constexpr int kWords = 31;
  int64_t words[kWords];
};

// Between two ranks, a token and then a text.
inline constexpr int kTrailerWords = 1 + CallText::kWords;
// A token is positive, so that it wins a max with zeros. This bit says that its host has failed.
inline constexpr int64_t kFailedBit = 1;

// A trailer that was not as expected.
struct Finding {
  int32_t rank;
  int32_t peer;
  int64_t token;
  int64_t expected;
  CallText own;
  CallText theirs;
};

// In memory that the ranks of a host share with all their GPUs. One Finding for each follows it.
struct alignas(Finding) Verdict {
  static constexpr uint32_t kSound = 0;
  static constexpr uint32_t kAborting = ~uint32_t{0};

  DT_HOST_DEVICE Finding& FindingOf(uint32_t local_rank) {
    return reinterpret_cast<Finding*>(this + 1)[local_rank];
  }

  DT_HOST_DEVICE uint32_t Load() {
#if defined(__CUDA_ARCH__)
    return *static_cast<volatile uint32_t*>(&state);
#else
    return std::atomic_ref(state).load();
#endif
  }

  // Whoever sees it sees all earlier writes, and it is seen before any later one.
  DT_HOST_DEVICE void Store(uint32_t value) {
#if defined(__CUDA_ARCH__)
    __threadfence_system();
    *static_cast<volatile uint32_t*>(&state) = value;
    __threadfence_system();
#else
    std::atomic_ref(state).store(value);
#endif
  }

  // One of the two above, or one more than a local rank whose Finding is written. It never becomes
  // sound again.
  uint32_t state;
};

struct Link {
  int64_t rank;
  uint64_t fingerprint;
};

// Between pairs, `words` has a trailer for each link, and then the one that arrives from each.
//
// In a group, `words` is all-reduced with max. It has a token for each link, of which a rank fills
// in only its own, then the text, and then its complement. That gives each word's largest and
// smallest value, so where two different calls were made, each rank can work out the other's text.
struct TrailerJob {
  DT_HOST_DEVICE bool is_group() const { return own_link >= 0; }
  DT_HOST_DEVICE int64_t word_count() const {
    return is_group() ? link_count + 2 * CallText::kWords : 2 * link_count * kTrailerWords;
  }

  DT_HOST_DEVICE void Stamp(int thread) const {
    for (int link = thread; link < link_count; link += kTrailerThreads) {
      int64_t token = 0;
      if (!is_group() || link == own_link) {
        History(link) = Mix(History(link) + links[link].fingerprint + subject + 1);
        token = Expected(link) | (verdict->Load() == Verdict::kSound ? 0 : kFailedBit);
      }
      words[is_group() ? link : link * kTrailerWords] = token;
    }
    const int copies = is_group() ? 2 : link_count;
    for (int at = thread; at < copies * CallText::kWords; at += kTrailerThreads) {
      const int copy = at / CallText::kWords;
      const int64_t word = text.words[at % CallText::kWords];
      words[is_group() ? link_count + at : at + copy + 1] = is_group() && copy == 1 ? ~word : word;
    }
  }

  DT_HOST_DEVICE bool FindsFault(int thread) const {
    bool finds = false;
    for (int link = thread; link < link_count; link += kTrailerThreads)
      finds |= *Arrived(link) != Expected(link);
    return finds;
  }

  // By one thread, if any has found a fault. Only the first is kept, so a Finding never changes.
  DT_HOST_DEVICE void Report() const {
    if (verdict->Load() != Verdict::kSound) return;
    int link = 0;
    while (*Arrived(link) == Expected(link)) ++link;
    Finding& finding = verdict->FindingOf(local_rank);
    finding.rank = rank;
    finding.peer = static_cast<int32_t>(links[link].rank);
    finding.token = *Arrived(link);
    finding.expected = Expected(link);
    for (int at = 0; at < CallText::kWords; ++at) {
      const int64_t own = finding.own.words[at] = text.words[at];
      finding.theirs.words[at] =
          is_group() ? words[link_count + at] ^ ~words[link_count + CallText::kWords + at] ^ own
                     : Arrived(link)[1 + at];
    }
    verdict->Store(local_rank + 1);
  }

  DT_HOST_DEVICE uint64_t& History(int link) const {
    return histories[is_group() ? 0 : links[link].rank];
  }
  DT_HOST_DEVICE int64_t Expected(int link) const {
    return static_cast<int64_t>(Mix(History(link) + (is_group() ? link : 0)) >> 2 << 1);
  }
  DT_HOST_DEVICE const int64_t* Arrived(int link) const {
    return &words[is_group() ? link : (link_count + link) * kTrailerWords];
  }

  // The peers, or all the members of a group.
  const Link* links;
  int link_count;
  // This rank's place in a group, or -1.
  int own_link;
  int rank;
  uint32_t local_rank;
  uint64_t subject;
  // A hash of all the calls so far: the group's one, or one for each rank of the world.
  uint64_t* histories;
  int64_t* words;
  Verdict* verdict;
  CallText text;
};

}  // namespace dtensor::nccl
