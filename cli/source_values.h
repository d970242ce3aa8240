#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor::cli {

// The values of one tensor in `dtensor run`, from a file or generated. Any rank can produce any
// part, so each fills and checks only its own pieces, and none holds the whole.
//
// Generated values differ by position. Generated addends also differ by rank and sign, and are
// integers small enough that the dtype holds every partial result exactly, in any order.
class SourceValues {
 public:
  // `file` may be null. It and `plan` must outlive this.
  SourceValues(std::string name, const Plan& plan, const Checkpoint* file);

  absl::Status Fill(const DTensor& source) const;
  // Describes this rank's first wrong element, if it has one. Collective if `result` is Partial.
  absl::StatusOr<std::optional<std::string>> FindDifference(const DTensor& result) const;

 private:
  static constexpr int kReduced = -1;

  // Writes one addend of `box`, or its final value, to a contiguous tensor.
  absl::Status Produce(const Box& box, int addend, const Tensor& out) const;
  void GenerateRow(int64_t first, int64_t count, int addend, std::byte* out) const;
  int64_t Addend(uint64_t position_hash, int addend) const;
  double Reduced(uint64_t position_hash) const;
  bool Agree(const std::byte* found, const std::byte* expected) const;

  const std::string name_;
  const Plan& plan_;
  const Checkpoint* const file_;
  const uint64_t seed_;
  const DType dtype_;
  const int addends_;
  const Reduction reduction_;
  // Every integer up to this is exact in the dtype.
  const int64_t exact_limit_;
};

}  // namespace dtensor::cli
