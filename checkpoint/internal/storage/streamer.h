#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/storage/elements.h"
#include "dtensor/checkpoint/internal/storage/extent_store.h"
#include "dtensor/checkpoint/options.h"

namespace dtensor::checkpoint {

// A box of a tensor that is gone through in slabs: runs of its row-major elements.
struct Stream {
  Box box;
  int64_t element_bytes;
  // Its scratch bytes count every buffer that the visitor takes.
  Values::Hints hints;
};

int64_t LeastBudgetFor(SourceCosts source);
// The options for buffers, once the source's expanded chunks have had their share of the memory.
absl::StatusOr<StreamingOptions> LeftForBuffers(StreamingOptions options, SourceCosts source);

// Shares the slabs of many streams among threads, in fixed memory.
class Streamer {
 public:
  using Visit = absl::FunctionRef<absl::Status(int stream, const Box& slab, Workspace&)>;

  // From S3 it takes many threads, which mostly wait, and longer slabs.
  Streamer(std::vector<Stream> streams, StreamingOptions options, SourceCosts source = {});

  // Of all the streams, laid end to end.
  int64_t total_bytes() const { return starts_.back(); }
  // Where a slab lies among them.
  Range BytesOf(int stream, const Box& slab) const;

  // Visits the elements whose first byte is in one of the rising `runs`, and stops at the first
  // failure. The progress that it reports ends at `done_after`, out of `total`.
  absl::Status Run(const std::vector<Range>& runs, int64_t done_after, int64_t total,
                   Visit visit) const;
  absl::Status Run(Visit visit) const {
    return Run({{0, total_bytes()}}, total_bytes(), total_bytes(), visit);
  }

 private:
  int64_t SlabElements(const Stream& stream) const;

  const std::vector<Stream> streams_;
  const absl::StatusOr<StreamingOptions> options_;
  const bool is_remote_;
  int threads_ = 1;
  int64_t bytes_per_thread_ = 0;
  std::vector<int64_t> starts_ = {0};
};

}  // namespace dtensor::checkpoint
