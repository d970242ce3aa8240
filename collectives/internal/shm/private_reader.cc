#include "dtensor/collectives/internal/shm/private_reader.h"

#include <sys/uio.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "absl/strings/str_cat.h"
#include "dtensor/collectives/internal/shm/waiter.h"

namespace dtensor::shm {
namespace {

uint64_t RandomToken() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

// Sets errno if it fails.
bool ReadProcess(pid_t process, std::byte* to, uintptr_t from, int64_t bytes) {
  for (int64_t at = 0; at < bytes;) {
    const auto left = static_cast<size_t>(bytes - at);
    const iovec local{to + at, left};
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const iovec remote{reinterpret_cast<void*>(from + at), left};
    const ssize_t count = process_vm_readv(process, &local, 1, &remote, 1, 0);
    if (count == 0) errno = EIO;
    if (count <= 0) return false;
    at += count;
  }
  return true;
}

}  // namespace

PrivateReader::PrivateReader(const Membership& membership, bool is_enabled)
    : segment_(*membership.segment),
      rank_(membership.local_rank),
      token_(RandomToken()),
      access_(segment_.size(), is_enabled ? Access::kUnknown : Access::kDenied) {
  segment_.state(rank_).token = token_;
  segment_.state(rank_).token_address = reinterpret_cast<uintptr_t>(&token_);
}

bool PrivateReader::MayOffer(const std::byte* address) const {
  std::byte copy{};
  return access_[rank_] != Access::kDenied &&
         ReadProcess(segment_.state(rank_).pid, &copy, reinterpret_cast<uintptr_t>(address), 1);
}

void PrivateReader::Try(int peer) {
  if (access_[peer] != Access::kUnknown) return;
  const RankState& state = segment_.state(peer);
  uint64_t found = 0;
  const bool is_read = ReadProcess(state.pid, reinterpret_cast<std::byte*>(&found),
                                   state.token_address, sizeof(found));
  access_[peer] = is_read && found == state.token ? Access::kGranted : Access::kDenied;
}

absl::Status PrivateReader::Read(int peer, std::byte* to, uintptr_t from, int64_t bytes) const {
  const int error = ReadProcess(segment_.state(peer).pid, to, from, bytes) ? 0 : errno;
  // If it is still alive, its process id was not given to another meanwhile. A dying process loses
  // its memory before its lock.
  if (error == ESRCH || segment_.HasDied(peer)) {
    segment_.Poison(DeathError(segment_.WorldRank(peer), CallOf(segment_, rank_)));
  } else if (error != 0) {
    segment_.Poison(absl::UnavailableError(
        absl::StrCat("rank ", segment_.WorldRank(rank_), " can't read the memory of rank ",
                     segment_.WorldRank(peer), " in ", CallOf(segment_, rank_).call, ": ",
                     std::strerror(error), "; turn off WorldOptions::reads_private_memory")));
  }
  return segment_.status();
}

}  // namespace dtensor::shm
