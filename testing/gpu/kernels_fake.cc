// Runs the real kernel's body over its real grid, on the host.

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "absl/strings/str_cat.h"
#include "dtensor/tensor/box.h"
#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/internal/cuda/kernels.h"
#include "dtensor/tensor/internal/cuda/math_kernels.h"
#include "dtensor/testing/gpu/machine.h"
#include "dtensor/testing/gpu/warp.h"
// It uses the warp.
#include "dtensor/tensor/internal/cuda/math_body.h"

namespace dtensor::cuda {
namespace {

using testing::gpu::LaunchKernel;
using testing::gpu::Machine;
using testing::gpu::NoteCall;

// Turns the bases into host addresses, after checking all that each task will touch.
bool ResolveBases(Machine& machine, int device, const Grid& grid, std::vector<std::byte*>& bases) {
  for (const Task& task : std::span(grid.tasks, grid.task_count)) {
    for (const Operand& operand : std::span(grid.operands + task.first_operand, task.sources + 1)) {
      int64_t begin = operand.offset;
      auto end = static_cast<int64_t>(operand.offset + task.row_bytes);
      for (int dim = 0; dim < task.outer_dims; ++dim) {
        const int64_t reach = static_cast<int64_t>(task.sizes[dim] - 1) * operand.strides[dim];
        (reach < 0 ? begin : end) += reach;
      }
      bases.at(operand.base) = machine.Resolve(device, grid.bases[operand.base], begin, end);
      if (bases[operand.base] == nullptr) return false;
    }
  }
  return true;
}

// `grid` has its tasks and operands in host memory. Blocks and threads run backwards, since no
// order is promised.
void Run(Machine& machine, int device, Grid grid, int base_count, int64_t blocks, bool may_reduce) {
  ++machine.counts(device).kernels_run;
  std::vector<std::byte*> bases(base_count);
  if (!ResolveBases(machine, device, grid, bases)) return;
  grid.bases = bases.data();
  for (int64_t block = blocks - 1; block >= 0; --block) {
    for (int thread = kThreadsPerBlock - 1; thread >= 0; --thread) {
      const Worker worker(grid, block, thread);
      may_reduce ? worker.Run<true>() : worker.Run<false>();
    }
  }
}

// Turns an operand's address into the host's, after checking all that the launch may touch.
bool ResolveOperand(Machine& machine, int device, const math::Launch& launch,
                    math::Operand& operand) {
  if (operand.element > math::Element::kBool || operand.depth == 0) return true;
  int64_t begin = 0;
  int64_t end = SizeOf(static_cast<DType>(operand.element));
  const auto reach = [&](int64_t size, int64_t stride) {
    (stride < 0 ? begin : end) += (size - 1) * stride;
  };
  if (launch.length == 0 && (operand.step != 0 || operand.address == 0)) return true;
  reach(launch.length, operand.step);
  reach(operand.depth, operand.depth_stride);
  for (int dim = 0; dim < launch.outer_dims; ++dim) reach(launch.sizes[dim], operand.strides[dim]);
  const auto* address = std::bit_cast<const void*>(operand.address);
  operand.address = std::bit_cast<int64_t>(machine.Resolve(device, address, begin, end));
  return operand.address != 0;
}

template <size_t... kIndices>
constexpr auto BodiesOf(std::index_sequence<kIndices...> /*variants*/) {
  return std::array{math::warp::BodyOfVariant<kIndices>()...};
}

void RunMath(Machine& machine, int device, int index, std::vector<math::Launch> launches,
             int64_t tasks, int group_threads) {
  static constexpr auto kBodies = BodiesOf(std::make_index_sequence<kMathVariants.size>());
  const MathVariant& variant = kMathVariants.variants[index];
  NoteCall(absl::StrCat("maths kernel ", index, " of ", kMathVariants.size));
  testing::gpu::Counts& counts = machine.counts(device);
  ++counts.kernels_run;
  for (math::Launch& launch : launches) {
    (variant.width == 1 ? counts.scalar_elements : counts.vector_elements) +=
        launch.tasks / launch.tasks_per_row * launch.length;
    for (math::Operand& operand : std::span(launch.operands, launch.operand_count)) {
      if (!ResolveOperand(machine, device, launch, operand)) return;
    }
  }
  const auto run_tasks = [&] {
    for (int64_t task = tasks - 1; task >= 0; --task) {
      const math::Launch& launch =
          math::warp::LaunchOfTask(launches.data(), static_cast<int>(launches.size()), task);
      kBodies[index](math::Task(launch, task - launch.first_task, variant.operands));
    }
  };
  if (const char* fault = math::warp::RunWarp(run_tasks, group_threads)) machine.Violate(fault);
}

}  // namespace

cudaError_t LaunchLoneTask(const LoneTask& lone, int64_t blocks, cudaStream_t stream) {
  NoteCall("lone copy kernel");
  return LaunchKernel(blocks, stream, [=](Machine& machine, int device) {
    Run(machine, device, {&lone.task, 1, lone.operands, lone.bases}, 2, blocks, false);
  });
}

cudaError_t LaunchGrid(const Grid& grid, int base_count, int64_t blocks, bool may_reduce,
                       cudaStream_t stream) {
  if (base_count > kMostBases) return cudaErrorInvalidValue;
  NoteCall(may_reduce ? "reducing kernel" : "copying kernel");
  const std::vector<std::byte*> bases(grid.bases, grid.bases + base_count);
  return LaunchKernel(blocks, stream, [=](Machine& machine, int device) {
    const auto* tasks = reinterpret_cast<const Task*>(
        machine.Resolve(device, grid.tasks, 0, grid.task_count * int64_t{sizeof(Task)}));
    if (tasks == nullptr) return;
    const Task last = std::ranges::max(std::span(tasks, grid.task_count), {}, &Task::first_operand);
    const auto* operands = reinterpret_cast<const Operand*>(
        machine.Resolve(device, grid.operands, 0,
                        (last.first_operand + last.sources + 1) * int64_t{sizeof(Operand)}));
    if (operands == nullptr) return;
    Run(machine, device, {tasks, grid.task_count, operands, bases.data()}, base_count, blocks,
        may_reduce);
  });
}

cudaError_t LaunchTransposition(const Transposition& work, cudaStream_t stream) {
  NoteCall("transposing kernel");
  return LaunchKernel(
      work.blocks(), stream, [on_host = work](Machine& machine, int device) mutable {
        ++machine.counts(device).kernels_run;
        const int64_t side = kWidestAccess / on_host.element_bytes;
        const auto resolve = [&](const std::byte* address, int64_t matrix_stride, int64_t rows,
                                 int64_t row_stride, int64_t columns) {
          Range reach = {0, columns * kWidestAccess};
          for (const int64_t far :
               {(on_host.matrices - 1) * matrix_stride, (rows * side - 1) * row_stride})
            (far < 0 ? reach.begin : reach.end) += far;
          return machine.Resolve(device, address, reach.begin, reach.end);
        };
        on_host.to = resolve(on_host.to, on_host.to_matrix_stride, on_host.columns,
                             on_host.to_row_stride, on_host.rows);
        on_host.from = resolve(on_host.from, on_host.from_matrix_stride, on_host.rows,
                               on_host.from_row_stride, on_host.columns);
        if (on_host.to == nullptr || on_host.from == nullptr) return;
        const auto body = side == 16  ? TransposeSquare<1>
                          : side == 8 ? TransposeSquare<2>
                                      : TransposeSquare<4>;
        for (int64_t block = on_host.blocks() - 1; block >= 0; --block) {
          for (int thread = kThreadsPerBlock - 1; thread >= 0; --thread)
            body(on_host, block, thread);
        }
      });
}

cudaError_t LaunchMath(int variant, const math::Launch& launch, int group_threads,
                       cudaStream_t stream) {
  if (kMathVariants.variants[variant].is_list) return cudaErrorInvalidValue;
  return LaunchKernel(launch.tasks, stream, [=](Machine& machine, int device) {
    RunMath(machine, device, variant, {launch}, launch.tasks, group_threads);
  });
}

cudaError_t LaunchMathList(int variant, const MathList& list, cudaStream_t stream) {
  if (!kMathVariants.variants[variant].is_list) return cudaErrorInvalidValue;
  return LaunchKernel(list.tasks, stream, [=](Machine& machine, int device) {
    const auto* launches = reinterpret_cast<const math::Launch*>(
        machine.Resolve(device, list.launches, 0, list.count * int64_t{sizeof(math::Launch)}));
    if (launches != nullptr)
      RunMath(machine, device, variant, {launches, launches + list.count}, list.tasks,
              kWarpThreads);
  });
}

cudaError_t LoadKernels() { return cudaSuccess; }
cudaError_t LoadMathKernels() { return cudaSuccess; }

}  // namespace dtensor::cuda
