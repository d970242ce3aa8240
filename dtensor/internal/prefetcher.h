#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/dtensor/distributed_tensor.h"

namespace dtensor {

// Runs a known sequence of gathers ahead of their use, by WorldOptions::overlap_bytes, with the
// small ones in batches.
//
// It starts calls only in Next, where its ranks would otherwise block in a gather, and decides by
// what they all know. So they make the same calls, in an order that can't deadlock where blocking
// wouldn't.
class Prefetcher {
 public:
  struct Gather {
    DTensor shards;
    Layout to;
    // Of the parameter.
    std::string name;
  };
  // The gather at a position of the sequence, or nothing past its end. All are among the same
  // ranks.
  using Sequence = absl::FunctionRef<std::optional<Gather>(size_t position)>;

  // Collective. The result of the next gather, which must exist. Throws Error.
  DTensor Next(World& world, Sequence sequence);

 private:
  struct Batch {
    // Dropped on arrival, so that each result is freed after its own use.
    std::optional<Pending<std::vector<DTensor>>> moving;
    std::deque<DTensor> arrived;
  };

  // Returns false at the end of the sequence.
  bool StartBatch(int64_t least_bytes, Sequence sequence);

  size_t position_ = 0;
  std::deque<Batch> batches_;
  // Of each gather that has been started and not taken, and their sum.
  std::deque<int64_t> sizes_;
  int64_t bytes_started_ = 0;
};

}  // namespace dtensor
