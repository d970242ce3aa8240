#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/storage/extent_store.h"

namespace dtensor::checkpoint {

// The CRCs of a store's extents, added up from the bytes that one pass reads or writes anyway, in
// any order. Adding is thread-safe.
class Checksums {
 public:
  explicit Checksums(const ExtentStore& store) : store_(store) {}

  // `span` bytes at `offset` of an extent. `counted` of them are data, and the rest are zeros that
  // stand for bytes which are added at another time.
  void Add(int extent, int64_t offset, const void* data, int64_t span, int64_t counted);
  // Has an extent checked although none of its bytes are added.
  void Include(int extent);

  // For ranks that share a pass: each merges what the others encode.
  std::string Encode() const;
  void Merge(std::string_view encoded);
  // For bytes that this rank has added, in this run or an earlier one. Thread-safe.
  void MergeOwn(std::string_view encoded);
  void MergeOwn(const Checksums& part);

  // Of an extent whose every byte was added once.
  uint32_t CrcOf(int extent) const;
  // Checks each extent that its own reads touched. One that the pass covered only in part,
  // or more than once, is read again.
  absl::Status Check() const;

 private:
  struct Sum {
    int64_t counted = 0;
    uint32_t shares = 0;
    bool is_own = false;
  };

  absl::StatusOr<uint32_t> ReadShare(int extent, Range range) const;

  const ExtentStore& store_;
  mutable std::mutex mutex_;
  std::map<int, Sum> sums_;
};

}  // namespace dtensor::checkpoint
