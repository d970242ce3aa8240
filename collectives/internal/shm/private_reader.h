#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/collectives/internal/host/membership.h"

namespace dtensor::shm {

// Has the kernel copy a peer's private memory, where the system allows it: that takes leave to
// trace the peer. It never asks for more leave than the process has.
class PrivateReader {
 public:
  // Less than this isn't worth the system calls.
  static constexpr int64_t kLeastBytes = 64 << 10;

  PrivateReader(const Membership& membership, bool is_enabled);
  PrivateReader(const PrivateReader&) = delete;
  PrivateReader& operator=(const PrivateReader&) = delete;

  // For this rank's own memory. The kernel can't pin some kinds, such as a device's.
  bool MayOffer(const std::byte* address) const;
  // False until Try has succeeded.
  bool CanRead(int peer) const { return access_[peer] == Access::kGranted; }
  // Finds out, once. The peer must be in a call with this rank.
  void Try(int peer);
  // `from` is an address in the peer. A failure has poisoned the world.
  absl::Status Read(int peer, std::byte* to, uintptr_t from, int64_t bytes) const;

 private:
  enum class Access : uint8_t { kUnknown, kGranted, kDenied };

  Segment& segment_;
  const int rank_;
  // A process id may name another process here, as between containers. So a reader looks for this,
  // which only the owner has.
  const uint64_t token_;
  std::vector<Access> access_;
};

}  // namespace dtensor::shm
