#include "dtensor/sync/internal/snapshots.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/tensor/allocator.h"

namespace dtensor::sync {
namespace {

// From <linux/fcntl.h>, which older C libraries lack.
constexpr int kSealFutureWrite = 0x10;

int64_t RoundedUp(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

absl::Status NoMemoryFor(int64_t bytes, std::string_view cause) {
  return absl::ResourceExhaustedError(
      absl::StrCat("can't keep ", FormatBytes(bytes), " of snapshots: ", cause));
}

void Fence() {
#ifndef __SANITIZE_THREAD__  // It has no fences, and doesn't see through a second mapping anyway.
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

}  // namespace

absl::Status Snapshots::MapFile(int64_t bytes, int protection, int flags) {
  void* const start = mmap(nullptr, bytes, protection, MAP_SHARED | flags, file(), 0);
  if (start == MAP_FAILED) return NoMemoryFor(bytes, std::strerror(errno));
  // A forked child would keep the memory from being freed.
  madvise(start, bytes, MADV_DONTFORK);
  withheld_ = NotInherited(file());
  header_ = {static_cast<Header*>(start), [bytes](Header* header) { munmap(header, bytes); }};
  return absl::OkStatus();
}

absl::StatusOr<Snapshots> Snapshots::Create(const std::vector<int64_t>& tensor_bytes, int slots) {
  std::vector<int64_t> offsets = {0};
  for (const int64_t bytes : tensor_bytes)
    offsets.push_back(offsets.back() + RoundedUp(bytes, Allocator::kAlignment));
  const int64_t first_slot = RoundedUp(sizeof(Header) + offsets.size() * sizeof(int64_t), 4096);
  const int64_t bytes = first_slot + slots * offsets.back();
  if (bytes > PhysicalMemoryBytes()) return NoMemoryFor(bytes, "the host has less; keep fewer");
  Snapshots snapshots;
  snapshots.file_ = Descriptor(memfd_create("dtensor-sync", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!snapshots.file_ || ftruncate(snapshots.file(), bytes) != 0)
    return NoMemoryFor(bytes, std::strerror(errno));
  DT_RETURN_IF_ERROR(snapshots.MapFile(bytes, PROT_READ | PROT_WRITE, MAP_POPULATE));
  // No subscriber can then change them.
  fcntl(snapshots.file(), F_ADD_SEALS, F_SEAL_SHRINK | kSealFutureWrite);
  snapshots.header_->first_slot = first_slot;
  snapshots.header_->slot_bytes = offsets.back();
  std::ranges::copy(offsets, snapshots.offsets());
  return snapshots;
}

absl::StatusOr<Snapshots> Snapshots::Map(Descriptor file) {
  Snapshots snapshots;
  snapshots.file_ = std::move(file);
  struct stat about{};
  fstat(snapshots.file(), &about);
  DT_RETURN_IF_ERROR(snapshots.MapFile(about.st_size, PROT_READ, 0));
  return snapshots;
}

void Snapshots::SetSequence(int64_t slot, int64_t sequence) const {
  header_->sequences[slot] = sequence;
  Fence();
}

bool Snapshots::Holds(int64_t slot, int64_t sequence) const {
  Fence();
  return sequence != 0 && header_->sequences[slot] == sequence;
}

}  // namespace dtensor::sync
