#include "dtensor/tensor/internal/cuda/math_dispatch.h"

#include <algorithm>
#include <bit>
#include <map>
#include <span>

#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/internal/cuda/kernel_body.h"
#include "dtensor/tensor/internal/cuda/math_kernels.h"
#include "dtensor/tensor/internal/cuda/runtime.h"

namespace dtensor::cuda {
namespace {

using math::Launch;

// About twice the warps that a large GPU runs at once.
constexpr int64_t kEnoughTasks = 16384;
constexpr int64_t kMostStepsOfATask = 8;
// A shorter row isn't worth a second launch for its last elements.
constexpr int64_t kShortestRowToSplit = 1024;

math::OperandKinds KindOf(const Launch& launch, const math::Operand& operand) {
  if (operand.step == 0) return math::kOnePerRow;
  if (operand.element > math::Element::kBool ||
      operand.step != SizeOf(static_cast<DType>(operand.element)))
    return math::kAnyOperand;
  int64_t low_bits = operand.address | (operand.depth > 1 ? operand.depth_stride : 0);
  for (int dim = 0; dim < launch.outer_dims; ++dim)
    low_bits |= launch.sizes[dim] > 1 ? operand.strides[dim] : 0;
  return low_bits % kWidestAccess == 0 ? 1 + static_cast<math::OperandKinds>(operand.element)
                                       : math::kAnyOperand;
}

// The first that fits, or -1 if no kernel takes such a list.
int FindVariant(const Launch& launch, bool is_list) {
  math::OperandKinds kinds = 0;
  for (int i = 0; i < launch.operand_count; ++i)
    kinds |= KindOf(launch, launch.operands[i]) << 4 * i;
  const auto fits = [&](const MathVariant& variant) {
    if (variant.kernel != launch.kernel || variant.is_list != is_list) return false;
    if (variant.function != kAnyFunction && variant.function != static_cast<int>(launch.function))
      return false;
    for (int shift = 0; shift < 4 * math::kMostOperands; shift += 4) {
      const math::OperandKinds wanted = variant.operands >> shift & 15;
      if (wanted != math::kAnyOperand && wanted != (kinds >> shift & 15)) return false;
    }
    return variant.width == 1 || (launch.length > 0 && launch.length % variant.width == 0);
  };
  const std::span all(kMathVariants.variants, kMathVariants.size);
  const auto found = std::ranges::find_if(all, fits);
  return found == all.end() ? -1 : static_cast<int>(found - all.begin());
}

int WidthOf(int variant) { return variant < 0 ? 1 : kMathVariants.variants[variant].width; }

// One long row, such as a whole tensor, is run as the part that suits vectors and the rest.
void ForEachPart(const Launch& launch, bool is_list, absl::FunctionRef<void(Launch, int)> visit) {
  const int variant = FindVariant(launch, is_list);
  if (WidthOf(variant) > 1 || !IsElementwise(launch.kernel) || launch.outer_dims > 0 ||
      launch.length < kShortestRowToSplit)
    return visit(launch, variant);
  Launch most = launch, rest = launch;
  rest.length = launch.length % kWidestAccess;
  most.length -= rest.length;
  const int of_most = FindVariant(most, is_list);
  if (WidthOf(of_most) == 1) return visit(launch, variant);
  for (math::Operand& operand : std::span(rest.operands, rest.operand_count))
    operand.address += most.length * operand.step;
  visit(most, of_most);
  visit(rest, FindVariant(rest, is_list));
}

// Short rows share a warp. A kernel that folds its row needs all of one.
int GroupThreadsFor(const Launch& launch, int variant) {
  if (!IsElementwise(launch.kernel)) return kWarpThreads;
  const int64_t threads = (launch.length + WidthOf(variant) - 1) / WidthOf(variant);
  return static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(threads, kWarpThreads)));
}

// Finding its rows costs a task about as much as two steps, so it takes several if it can.
void CutRows(Launch& launch, int variant, int group_threads, int64_t elements) {
  if (!IsElementwise(launch.kernel)) return;
  const int64_t rows = launch.tasks / launch.tasks_per_row,
                step = int64_t{group_threads} * WidthOf(variant);
  launch.task_length =
      step * std::clamp<int64_t>(elements / step / kEnoughTasks, 1,
                                 SumsAStack(launch.kernel) ? 1 : kMostStepsOfATask);
  launch.tasks_per_row = (launch.length + launch.task_length - 1) / launch.task_length;
  launch.tasks = rows * launch.tasks_per_row;
}

int64_t ElementsOf(const Launch& launch) {
  return launch.tasks / launch.tasks_per_row * launch.length;
}

}  // namespace

void DispatchMath(const Launch& launch, CudaStream stream) {
  ForEachPart(launch, /*is_list=*/false, [&](Launch part, int variant) {
    const int group_threads = GroupThreadsFor(part, variant);
    CutRows(part, variant, group_threads, ElementsOf(part));
    Check(LaunchMath(variant, part, group_threads, stream), "launching a kernel");
  });
}

void DispatchMathLists(const std::vector<Launch>& launches,
                       absl::FunctionRef<const std::byte*(const void*, int64_t)> upload,
                       CudaStream stream) {
  std::map<int, std::vector<Launch>> lists;
  int64_t elements = 0;
  for (const Launch& launch : launches) {
    elements += ElementsOf(launch);
    ForEachPart(launch, /*is_list=*/true, [&](const Launch& part, int variant) {
      variant < 0 ? DispatchMath(part, stream) : lists[variant].push_back(part);
    });
  }
  for (auto& [variant, list] : lists) {
    int64_t tasks = 0;
    for (Launch& launch : list) {
      CutRows(launch, variant, kWarpThreads, elements);
      launch.first_task = std::exchange(tasks, tasks + launch.tasks);
    }
    const auto* on_gpu = reinterpret_cast<const Launch*>(
        upload(list.data(), std::ssize(std::as_bytes(std::span(list)))));
    Check(LaunchMathList(variant, {on_gpu, static_cast<int>(list.size()), tasks}, stream),
          "launching a kernel");
  }
}

}  // namespace dtensor::cuda
