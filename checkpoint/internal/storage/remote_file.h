#pragma once

#include <cstdint>
#include <mutex>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/base/internal/s3/objects.h"
#include "dtensor/tensor/box.h"

namespace dtensor::checkpoint {

// A request waits for tens of milliseconds, so this many are made at a time.
inline constexpr int kRequestsAtOnce = 16;
// A request for less than this costs mostly its wait.
inline constexpr int64_t kRemoteRunBytes = 2 << 20;

// Runs tasks 0 to `count` - 1 on up to `threads` threads, which take them in order, until one
// fails.
absl::Status InParallel(int64_t count, absl::FunctionRef<absl::Status(int64_t task)> run,
                        int threads = kRequestsAtOnce);

// One version of an S3 object. A long read fetches just its bytes. Short ones, as of headers, share
// their requests through a small cache that the whole process has. Thread-safe.
class RemoteFile {
 public:
  explicit RemoteFile(s3::Object object) : object_(std::move(object)) {}

  absl::Status Read(int64_t offset, absl::Span<char> into) const;
  // Says that short reads will come around these offsets, so that many can be fetched at once.
  void ExpectReadsAround(const std::vector<int64_t>& offsets) const;

 private:
  std::vector<Range> WindowsFor(Range wanted) const;

  const s3::Object object_;
  mutable std::mutex mutex_;
  mutable std::set<int64_t> expected_;
  // The last that was fetched for a short read.
  mutable Range last_window_ = {};
};

}  // namespace dtensor::checkpoint
