#pragma once

#include <unordered_map>
#include <vector>

#include "absl/types/span.h"
#include "dtensor/tensor/box.h"
#include "dtensor/tensor/internal/cuda/kernel_body.h"
#include "dtensor/tensor/reduction.h"
#include "dtensor/tensor/shape.h"
#include "dtensor/tensor/stream.h"

namespace dtensor::cuda {

// A box of memory, relative to one of the addresses that are given at the launch.
struct Strided {
  int base;
  int64_t offset;  // In bytes.
  Dims strides;    // In elements.
};

// Copies and reductions that run together, in no order, as one kernel. Only a batch that touches
// more than kMostBases tensors takes several. Methods throw Error.
class Batch {
 public:
  void Copy(DType dtype, DimsView sizes, const Strided& to, const Strided& from);
  // `operands` has the destination and then the sources. Avg divides the sum by `divisor`.
  void Reduce(DType dtype, DimsView sizes, absl::Span<const Strided> operands, Reduction reduction,
              int64_t divisor);
  bool empty() const { return kernels_.empty(); }

  // Moves its tasks to the end of `table`, which the caller then copies to the GPU.
  void MoveTasksTo(std::vector<std::byte>& table);
  // Where they are in it.
  Range place() const { return place_; }
  // On the current device. `tasks` is the copy of that place. It allocates nothing.
  void Launch(const std::byte* tasks, absl::Span<std::byte* const> bases, CudaStream stream) const;

 private:
  struct Kernel {
    std::vector<Task> tasks;
    std::vector<Operand> operands;
    // The caller's number for each of the kernel's bases, and the reverse.
    std::vector<int> bases;
    std::unordered_map<int64_t, int> places;
    int64_t blocks = 0;
    bool may_reduce = false;
    // From the start of the batch's place.
    int task_count = 0;
    size_t tasks_at = 0;
    size_t operands_at = 0;
  };

  void Add(Task task, absl::Span<const Operand> operands);

  std::vector<Kernel> kernels_;
  Range place_ = {};
};

// These run at once on the current device, with no table.
void LaunchCopy(DType dtype, DimsView sizes, std::byte* to, const Dims& to_strides, std::byte* from,
                const Dims& from_strides, CudaStream stream);
void LaunchFill(DType dtype, DimsView sizes, std::byte* to, const Dims& strides, Scalar value,
                CudaStream stream);

}  // namespace dtensor::cuda
