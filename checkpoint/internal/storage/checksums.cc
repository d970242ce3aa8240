#include "dtensor/checkpoint/internal/storage/checksums.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_format.h"
#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/storage/crc32.h"

namespace dtensor::checkpoint {
namespace {

struct EncodedSum {
  int extent;
  uint32_t shares;
  int64_t counted;
};

}  // namespace

void Checksums::Add(int extent, int64_t offset, const void* data, int64_t span, int64_t counted) {
  const uint32_t share = CrcShare(data, span, store_.extent(extent).length - offset - span);
  const std::scoped_lock lock(mutex_);
  Sum& sum = sums_[extent];
  sum = {sum.counted + counted, sum.shares ^ share, /*is_own=*/true};
}

void Checksums::Include(int extent) {
  const std::scoped_lock lock(mutex_);
  sums_[extent].is_own = true;
}

std::string Checksums::Encode() const {
  std::string encoded;
  for (const auto& [extent, sum] : sums_) {
    const EncodedSum one{extent, sum.shares, sum.counted};
    encoded.append(reinterpret_cast<const char*>(&one), sizeof(one));
  }
  return encoded;
}

void Checksums::Merge(std::string_view encoded) {
  for (EncodedSum one{}; encoded.size() >= sizeof(one); encoded.remove_prefix(sizeof(one))) {
    std::memcpy(&one, encoded.data(), sizeof(one));
    Sum& sum = sums_[one.extent];
    sum.counted += one.counted;
    sum.shares ^= one.shares;
  }
}

void Checksums::MergeOwn(std::string_view encoded) {
  Checksums part(store_);
  part.Merge(encoded);
  MergeOwn(part);
}

void Checksums::MergeOwn(const Checksums& part) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [extent, added] : part.sums_) {
    Sum& sum = sums_[extent];
    sum = {sum.counted + added.counted, sum.shares ^ added.shares, /*is_own=*/true};
  }
}

uint32_t Checksums::CrcOf(int extent) const {
  const std::scoped_lock lock(mutex_);
  const auto found = sums_.find(extent);
  return CrcOfZeros(store_.extent(extent).length) ^
         (found == sums_.end() ? 0 : found->second.shares);
}

absl::Status Checksums::Check() const {
  for (const auto& [index, sum] : sums_) {
    const Extent& extent = store_.extent(index);
    if (!sum.is_own || !extent.crc) continue;
    const auto padding = store_.padding.find(index);
    std::vector<Range> unread =
        padding != store_.padding.end() ? padding->second : std::vector<Range>();
    int64_t counted = sum.counted;
    for (const Range& bytes : unread) counted += bytes.size();
    if (counted != extent.length) unread = {{0, extent.length}};
    uint32_t crc = counted == extent.length ? CrcOf(index) : CrcOfZeros(extent.length);
    for (const Range& bytes : unread) {
      DT_ASSIGN_OR_RETURN(const uint32_t share, ReadShare(index, bytes));
      crc ^= share;
    }
    if (crc == *extent.crc) continue;
    return absl::DataLossError(absl::StrFormat(
        "%s is damaged in %s: its CRC-32 checksum is %08x, and should be %08x; copy the file again",
        store_.TensorOf(index), store_.FileOf(index), crc, *extent.crc));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> Checksums::ReadShare(int extent, Range range) const {
  std::string buffer(std::min<int64_t>(range.size(), 1 << 20), '\0');
  uint32_t share = 0;
  for (int64_t at = range.begin; at < range.end; at += std::ssize(buffer)) {
    const int64_t bytes = std::min<int64_t>(std::ssize(buffer), range.end - at);
    DT_RETURN_IF_ERROR(store_.Read(extent, at, bytes, buffer.data()));
    share ^= CrcShare(buffer.data(), bytes, store_.extent(extent).length - at - bytes);
  }
  return share;
}

}  // namespace dtensor::checkpoint
