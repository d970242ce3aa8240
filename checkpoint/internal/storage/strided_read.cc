#include "dtensor/checkpoint/internal/storage/strided_read.h"

#include <algorithm>
#include <cstring>

#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/storage/remote_file.h"

namespace dtensor::checkpoint {
namespace {

// Skipping a gap costs a system call, and saves nothing unless it is sure to skip a whole page.
constexpr int64_t kLongGapBytes = 8 << 10;
// On S3 it costs a request, in whose time this much would have come.
constexpr int64_t kLongRemoteGapBytes = 256 << 10;

// The dims longer than 1, with the largest stride first.
Dims DimsInFileOrder(DimsView sizes, DimsView strides) {
  Dims dims;
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (sizes[dim] > 1) dims.push_back(dim);
  }
  std::ranges::sort(dims, {}, [&](int64_t dim) { return std::pair(-strides[dim], dim); });
  return dims;
}

class StridedReader {
 public:
  StridedReader(const ExtentStore& store, const StoredBox& from, const View& to,
                const Reading& reading)
      : store_(store),
        extent_(from.extent),
        element_bytes_(to.element_bytes),
        buffer_bytes_(store.files().is_remote() ? kRemoteRunBytes : kReadBufferBytes),
        long_gap_bytes_(store.files().is_remote() ? kLongRemoteGapBytes : kLongGapBytes),
        workspace_(reading.workspace),
        checksums_(reading.counts && store.extent(extent_).crc ? reading.checksums : nullptr) {
    for (const int64_t dim : DimsInFileOrder(from.sizes, from.strides)) {
      sizes_.push_back(from.sizes[dim]);
      file_strides_.push_back(from.strides[dim]);
      memory_strides_.push_back(to.strides[dim]);
    }
    if (checksums_ == nullptr && reading.checksums != nullptr && store.extent(extent_).crc) {
      reading.checksums->Include(extent_);
    }
  }

  // Reads what sizes_ now describes.
  absl::Status Read(int64_t start, std::byte* to) {
    const int64_t span = SpanOf(sizes_, file_strides_) * element_bytes_;
    if (IsContiguous(sizes_, file_strides_.data()) &&
        IsContiguous(sizes_, memory_strides_.data())) {
      DT_RETURN_IF_ERROR(store_.Read(extent_, start * element_bytes_, span, to));
      if (checksums_ != nullptr) checksums_->Add(extent_, start * element_bytes_, to, span, span);
      return absl::OkStatus();
    }
    const size_t dim =
        std::ranges::find_if(sizes_, [](int64_t n) { return n > 1; }) - sizes_.begin();
    const bool has_long_gap = HasLongGap();
    if (span <= buffer_bytes_ && !has_long_gap) return ReadThroughBuffer(start, span, to);

    const int64_t size = sizes_[dim];
    const int64_t slice_bytes = std::max<int64_t>(file_strides_[dim] * element_bytes_, 1);
    const int64_t step =
        has_long_gap ? 1 : std::clamp<int64_t>(buffer_bytes_ / slice_bytes, 1, size - 1);
    for (int64_t done = 0; done < size; done += step) {
      sizes_[dim] = std::min(step, size - done);
      DT_RETURN_IF_ERROR(Read(start + done * file_strides_[dim],
                              to + done * memory_strides_[dim] * element_bytes_));
    }
    sizes_[dim] = size;
    return absl::OkStatus();
  }

 private:
  bool HasLongGap() const {
    int64_t inner_span = 1;
    for (size_t dim = sizes_.size(); dim-- > 0;) {
      if (sizes_[dim] == 1) continue;
      if ((file_strides_[dim] - inner_span) * element_bytes_ >= long_gap_bytes_) return true;
      inner_span += (sizes_[dim] - 1) * file_strides_[dim];
    }
    return false;
  }

  absl::Status ReadThroughBuffer(int64_t start, int64_t span, std::byte* to) {
    const Workspace::Buffer buffer(workspace_, span);
    DT_RETURN_IF_ERROR(store_.Read(extent_, start * element_bytes_, span, buffer.data()));
    const View stored{buffer.data(), file_strides_, element_bytes_};
    const View target{to, memory_strides_, element_bytes_};
    target.CopyFrom(stored, sizes_);
    if (checksums_ == nullptr) return absl::OkStatus();
    const int64_t bytes = NumElements(sizes_) * element_bytes_;
    if (bytes < span) {
      // The gaps are another read's to count.
      std::memset(buffer.data(), 0, span);
      stored.CopyFrom(target, sizes_);
    }
    checksums_->Add(extent_, start * element_bytes_, buffer.data(), span, bytes);
    return absl::OkStatus();
  }

  const ExtentStore& store_;
  const int extent_;
  const int64_t element_bytes_;
  const int64_t buffer_bytes_;
  const int64_t long_gap_bytes_;
  Workspace& workspace_;
  Checksums* const checksums_;
  Dims sizes_;
  Dims file_strides_;
  Dims memory_strides_;
};

}  // namespace

int64_t SpanOf(DimsView sizes, DimsView strides) {
  int64_t span = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) span += (sizes[dim] - 1) * strides[dim];
  return span;
}

bool HasDistinctElements(DimsView sizes, DimsView strides) {
  const Dims dims = DimsInFileOrder(sizes, strides);
  int64_t inner_span = 1;
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    if (strides[*dim] < inner_span) return false;
    inner_span += (sizes[*dim] - 1) * strides[*dim];
  }
  return true;
}

absl::Status ReadStrided(const ExtentStore& store, const StoredBox& from, const View& to,
                         const Reading& reading) {
  return StridedReader(store, from, to, reading).Read(from.start, to.data);
}

}  // namespace dtensor::checkpoint
