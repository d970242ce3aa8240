// Runs the real kernel's body over its real grid, on the host.

#include <bit>
#include <span>

#include "dtensor/tensor/cuda/kernels.h"
#include "dtensor/tensor/cuda/math_kernels.h"
#include "dtensor/tensor/dtype.h"
#include "dtensor/testing/gpu/machine.h"
#include "dtensor/testing/gpu/warp.h"
// It uses the warp.
#include "dtensor/tensor/cuda/math_body.h"

namespace dtensor::cuda {
namespace {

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

cudaError_t Launch(int64_t blocks, cudaStream_t handle, std::function<void(Machine&, int)> kernel) {
  const Machine::Access machine;
  CUstream_st* stream = machine->StreamOf(handle, Machine::CurrentDevice());
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (const cudaError_t error = machine->StickyError(stream->device)) return error;
  if (blocks < 1 || blocks >= int64_t{1} << 31) return cudaErrorInvalidConfiguration;
  ++machine->counts(stream->device).kernels_launched;
  machine->Enqueue(stream, [self = &*machine, stream, kernel = std::move(kernel)] {
    kernel(*self, stream->device);
  });
  return cudaSuccess;
}

}  // namespace

cudaError_t LaunchLoneTask(const LoneTask& lone, int64_t blocks, cudaStream_t stream) {
  NoteCall("lone copy kernel");
  return Launch(blocks, stream, [=](Machine& machine, int device) {
    Run(machine, device, {&lone.task, 1, lone.operands, lone.bases}, 2, blocks, false);
  });
}

cudaError_t LaunchGrid(const Grid& grid, int base_count, int64_t blocks, bool may_reduce,
                       cudaStream_t stream) {
  if (base_count > kMostBases) return cudaErrorInvalidValue;
  NoteCall(may_reduce ? "reducing kernel" : "copying kernel");
  const std::vector<std::byte*> bases(grid.bases, grid.bases + base_count);
  return Launch(blocks, stream, [=](Machine& machine, int device) {
    const auto* tasks = reinterpret_cast<const Task*>(
        machine.Resolve(device, grid.tasks, 0, grid.task_count * int64_t{sizeof(Task)}));
    if (tasks == nullptr) return;
    const Task& last = tasks[grid.task_count - 1];
    const auto* operands = reinterpret_cast<const Operand*>(
        machine.Resolve(device, grid.operands, 0,
                        (last.first_operand + last.sources + 1) * int64_t{sizeof(Operand)}));
    if (operands == nullptr) return;
    Run(machine, device, {tasks, grid.task_count, operands, bases.data()}, base_count, blocks,
        may_reduce);
  });
}

cudaError_t LaunchMath(const math::Launch& launch, cudaStream_t stream) {
  NoteCall("maths kernel " + std::to_string(static_cast<int>(launch.kernel)) + " of " +
           std::to_string(static_cast<int>(math::Kernel::kLast) + 1));
  return Launch(launch.tasks, stream, [on_host = launch](Machine& machine, int device) mutable {
    ++machine.counts(device).kernels_run;
    for (math::Operand& operand : std::span(on_host.operands, on_host.operand_count)) {
      if (!ResolveOperand(machine, device, on_host, operand)) return;
    }
    math::warp::WithBody(on_host.kernel, [&]<void (*kBody)(const math::Task&)> {
      const auto run_tasks = [&] {
        for (int64_t task = on_host.tasks - 1; task >= 0; --task) kBody(math::Task(on_host, task));
      };
      if (!math::warp::RunWarp(run_tasks)) machine.Violate("only some lanes of a warp shuffle");
    });
  });
}

cudaError_t LoadKernels() { return cudaSuccess; }
cudaError_t LoadMathKernels() { return cudaSuccess; }

}  // namespace dtensor::cuda
