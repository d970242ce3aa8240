#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/storage/elements.h"
#include "dtensor/checkpoint/options.h"

namespace dtensor::checkpoint {

// A box of a tensor that is gone through in slabs: runs of its row-major elements.
struct Stream {
  Box box;
  int64_t element_bytes;
  // Its scratch bytes count every buffer that the visitor takes.
  Values::Hints hints;
};

// Shares the slabs of many streams among threads, in fixed memory.
class Streamer {
 public:
  using Visit = absl::FunctionRef<absl::Status(int stream, const Box& slab, Workspace&)>;

  Streamer(std::vector<Stream> streams, StreamingOptions options);

  // Of all the streams, laid end to end.
  int64_t total_bytes() const { return starts_.back(); }

  // Visits the elements whose first byte is in `bytes`, and stops at the first failure. Progress is
  // reported within `whole`, of which `bytes` is a part.
  absl::Status Run(Range bytes, Range whole, Visit visit) const;
  absl::Status Run(Visit visit) const { return Run({0, total_bytes()}, {0, total_bytes()}, visit); }

 private:
  int64_t SlabElements(const Stream& stream) const;

  const std::vector<Stream> streams_;
  const StreamingOptions options_;
  const int threads_;
  const int64_t bytes_per_thread_;
  std::vector<int64_t> starts_ = {0};
};

}  // namespace dtensor::checkpoint
