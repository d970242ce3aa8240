#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/base/internal/descriptor.h"
#include "dtensor/collectives/internal/host/not_inherited.h"

namespace dtensor::sync {

// One rank's copies of its shard, in a memory file that subscribers on its host map. The file has
// no name, so a kill leaves nothing behind, and it outlives the publisher for those that read it.
//
// A slot's sequence number is 0 from before its first byte is written until after its last. So what
// was read from a slot is whole if, afterwards, the slot still has the number that was granted.
class Snapshots {
 public:
  static constexpr int kMostSlots = 2;

  // Takes all its memory at once, so that no version pays for page faults.
  static absl::StatusOr<Snapshots> Create(const std::vector<int64_t>& tensor_bytes, int slots);
  // For reading.
  static absl::StatusOr<Snapshots> Map(Descriptor file);

  int file() const { return file_.file(); }
  std::byte* data(int64_t slot, int tensor) const {
    return reinterpret_cast<std::byte*>(header_.get()) + header_->first_slot +
           slot * header_->slot_bytes + offsets()[tensor];
  }
  void SetSequence(int64_t slot, int64_t sequence) const;
  bool Holds(int64_t slot, int64_t sequence) const;

 private:
  // Each tensor's offset in a slot follows it.
  struct Header {
    std::atomic<int64_t> sequences[kMostSlots];
    int64_t first_slot;
    int64_t slot_bytes;
  };

  absl::Status MapFile(int64_t bytes, int protection, int flags);
  int64_t* offsets() const { return reinterpret_cast<int64_t*>(header_.get() + 1); }

  Descriptor file_;
  NotInherited withheld_;
  std::shared_ptr<Header> header_;
};

}  // namespace dtensor::sync
