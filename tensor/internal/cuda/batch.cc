#include "dtensor/tensor/internal/cuda/batch.h"

#include <algorithm>
#include <array>
#include <optional>

#include "absl/functional/function_ref.h"
#include "dtensor/tensor/error.h"
#include "dtensor/tensor/internal/cuda/kernels.h"
#include "dtensor/tensor/internal/cuda/runtime.h"

namespace dtensor::cuda {
namespace {

static_assert(static_cast<int>(Element::kU8) == static_cast<int>(DType::kU8));
static_assert(static_cast<int>(Combination::kProd) == static_cast<int>(Reduction::kProd));

using Emit = absl::FunctionRef<void(const Task&, absl::Span<const Operand>)>;

struct Axis {
  int64_t size;
  // Of each operand, in bytes.
  Dims strides;
};

int64_t BlocksOf(const Task& task) {
  return static_cast<int64_t>((task.bytes + kTileBytes - 1) / kTileBytes);
}

// Innermost first, beginning with the bytes of a contiguous row. Dims that every operand crosses
// evenly become one.
std::vector<Axis> MergeDims(DType dtype, DimsView sizes, absl::Span<const Strided> operands) {
  std::vector<Axis> axes = {{SizeOf(dtype), Dims(operands.size(), 1)}};
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    Axis axis{sizes[dim], {}};
    bool continues = true;
    for (size_t i = 0; i < operands.size(); ++i) {
      axis.strides.push_back(operands[i].strides[dim] * SizeOf(dtype));
      continues &= axis.strides[i] == axes.back().strides[i] * axes.back().size;
    }
    if (continues) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(std::move(axis));
    }
  }
  return axes;
}

// A box with too many dims becomes one task for each index of its shortest.
void EmitTasks(Task task, std::vector<Axis> axes, std::vector<Operand> operands, Emit emit) {
  if (axes.size() > 1 + kOuterDims) {
    const auto shortest = std::ranges::min_element(axes.begin() + 1, axes.end(), {}, &Axis::size);
    const Axis peeled = std::move(*shortest);
    axes.erase(shortest);
    for (int64_t index = 0; index < peeled.size; ++index) {
      EmitTasks(task, axes, operands, emit);
      for (size_t i = 0; i < operands.size(); ++i) operands[i].offset += peeled.strides[i];
    }
    return;
  }
  task.bytes = task.row_bytes = axes[0].size;
  task.outer_dims = static_cast<uint8_t>(axes.size() - 1);
  task.sources = static_cast<int32_t>(operands.size() - 1);
  int64_t low_bits = axes[0].size;
  for (const Operand& operand : operands) low_bits |= operand.offset;
  for (int dim = 0; dim < task.outer_dims; ++dim) {
    task.bytes *= task.sizes[dim] = axes[dim + 1].size;
    for (size_t i = 0; i < operands.size(); ++i) {
      low_bits |= operands[i].strides[dim] = axes[dim + 1].strides[i];
    }
  }
  task.misalignment = static_cast<uint8_t>(low_bits & (kWidestAccess - 1));
  emit(task, operands);
}

void ForEachTask(const Task& kind, DType dtype, DimsView sizes, absl::Span<const Strided> boxes,
                 Emit emit) {
  if (NumElements(sizes) == 0) return;
  std::vector<Operand> operands;
  for (const Strided& box : boxes) operands.push_back({box.base, box.offset, {}});
  EmitTasks(kind, MergeDims(dtype, sizes, boxes), std::move(operands), emit);
}

// Orders the tasks, and gives them their blocks. Returns how many there are.
int64_t FormTeams(std::vector<Task>& tasks) {
  std::ranges::stable_sort(tasks, {}, BlocksOf);
  int64_t blocks = 0;
  for (size_t i = 0; i < tasks.size(); ++i) {
    const bool joins = i > 0 && BlocksOf(tasks[i - 1]) == BlocksOf(tasks[i]);
    tasks[i].first_block = joins ? tasks[i - 1].first_block : blocks;
    tasks[i].place_in_team = joins ? tasks[i - 1].place_in_team + 1 : 0;
    blocks += BlocksOf(tasks[i]);
  }
  return blocks;
}

template <typename T>
size_t Append(std::vector<T> values, std::vector<std::byte>& table) {
  const auto* bytes = reinterpret_cast<const std::byte*>(values.data());
  table.insert(table.end(), bytes, bytes + values.size() * sizeof(T));
  return table.size() - values.size() * sizeof(T);
}

void LaunchEach(const Task& kind, DType dtype, DimsView sizes, absl::Span<const Strided> boxes,
                std::byte* to, std::byte* from, CudaStream stream) {
  ForEachTask(kind, dtype, sizes, boxes, [&](const Task& task, absl::Span<const Operand> operands) {
    Check(LaunchLoneTask({task, {operands.front(), operands.back()}, {to, from}}, BlocksOf(task),
                         stream),
          "launching a kernel");
  });
}

// Null unless the copy turns matrices that are aligned and made of whole squares.
std::optional<Transposition> AsTransposition(std::vector<Axis> axes, int64_t bytes, std::byte* to,
                                             const std::byte* from) {
  if (axes[0].size != bytes || bytes > 4 || axes.size() < 3 || axes.size() > 4) return std::nullopt;
  axes.resize(4, {1, {0, 0}});
  // The destination's contiguous dim, the source's, and the batch.
  for (const int operand : {0, 1}) {
    const auto found = std::ranges::find(axes.begin() + 1 + operand, axes.end(), bytes,
                                         [&](const Axis& axis) { return axis.strides[operand]; });
    if (found == axes.end()) return std::nullopt;
    std::swap(axes[1 + operand], *found);
  }
  const Axis &rows = axes[1], &columns = axes[2], &matrices = axes[3];
  const int64_t low_bits = reinterpret_cast<intptr_t>(to) | reinterpret_cast<intptr_t>(from) |
                           rows.size * bytes | columns.size * bytes | rows.strides[1] |
                           columns.strides[0] | matrices.strides[0] | matrices.strides[1];
  if (low_bits % kWidestAccess != 0) return std::nullopt;
  return Transposition{.to = to,
                       .from = from,
                       .matrices = matrices.size,
                       .rows = rows.size * bytes / kWidestAccess,
                       .columns = columns.size * bytes / kWidestAccess,
                       .to_row_stride = columns.strides[0],
                       .from_row_stride = rows.strides[1],
                       .to_matrix_stride = matrices.strides[0],
                       .from_matrix_stride = matrices.strides[1],
                       .element_bytes = static_cast<int>(bytes)};
}

}  // namespace

void Batch::Copy(DType dtype, DimsView sizes, const Strided& to, const Strided& from) {
  ForEachTask({}, dtype, sizes, {to, from},
              [this](const Task& task, auto operands) { Add(task, operands); });
}

void Batch::Reduce(DType dtype, DimsView sizes, absl::Span<const Strided> operands,
                   Reduction reduction, int64_t divisor) {
  if (dtype == DType::kBool) {
    const bool any = reduction == Reduction::kSum || reduction == Reduction::kMax;
    return Reduce(DType::kU8, sizes, operands, any ? Reduction::kMax : Reduction::kMin, divisor);
  }
  const Task kind{.constant = static_cast<uint64_t>(divisor),
                  .reduces = true,
                  .element = static_cast<Element>(dtype),
                  .combination = static_cast<Combination>(reduction)};
  ForEachTask(kind, dtype, sizes, operands,
              [this](const Task& task, auto listed) { Add(task, listed); });
}

void Batch::Add(Task task, absl::Span<const Operand> operands) {
  // A reduction's many sources are nearly all in one staging buffer, so they fit a new kernel.
  if (kernels_.empty() || kernels_.back().bases.size() + operands.size() > kMostBases) {
    kernels_.emplace_back();
  }
  Kernel& kernel = kernels_.back();
  task.first_operand = static_cast<int32_t>(kernel.operands.size());
  kernel.tasks.push_back(task);
  kernel.may_reduce |= task.reduces;
  for (Operand operand : operands) {
    const auto [place, is_new] =
        kernel.places.try_emplace(operand.base, static_cast<int>(kernel.bases.size()));
    if (is_new) kernel.bases.push_back(static_cast<int>(operand.base));
    operand.base = place->second;
    kernel.operands.push_back(operand);
  }
  if (kernel.bases.size() > kMostBases) {
    throw Error(absl::InternalError("a reduction reads too many tensors for one kernel"));
  }
}

void Batch::MoveTasksTo(std::vector<std::byte>& table) {
  place_.begin = std::ssize(table);
  for (Kernel& kernel : kernels_) {
    kernel.blocks = FormTeams(kernel.tasks);
    kernel.task_count = static_cast<int>(kernel.tasks.size());
    kernel.tasks_at = Append(std::move(kernel.tasks), table) - place_.begin;
    kernel.operands_at = Append(std::move(kernel.operands), table) - place_.begin;
    kernel.places = {};
  }
  place_.end = std::ssize(table);
}

void Batch::Launch(const std::byte* tasks, absl::Span<std::byte* const> bases,
                   CudaStream stream) const {
  for (const Kernel& kernel : kernels_) {
    std::array<std::byte*, kMostBases> own;
    std::ranges::transform(kernel.bases, own.begin(), [&](int base) { return bases[base]; });
    const Grid grid{reinterpret_cast<const Task*>(tasks + kernel.tasks_at), kernel.task_count,
                    reinterpret_cast<const Operand*>(tasks + kernel.operands_at), own.data()};
    Check(LaunchGrid(grid, static_cast<int>(kernel.bases.size()), kernel.blocks, kernel.may_reduce,
                     stream),
          "launching a kernel");
  }
}

void LaunchCopy(DType dtype, DimsView sizes, std::byte* to, const Dims& to_strides, std::byte* from,
                const Dims& from_strides, CudaStream stream) {
  const Strided boxes[] = {{0, 0, to_strides}, {1, 0, from_strides}};
  if (const auto work = AsTransposition(MergeDims(dtype, sizes, boxes), SizeOf(dtype), to, from))
    return Check(LaunchTransposition(*work, stream), "launching a kernel");
  LaunchEach({}, dtype, sizes, boxes, to, from, stream);
}

void LaunchFill(DType dtype, DimsView sizes, std::byte* to, const Dims& strides, Scalar value,
                CudaStream stream) {
  std::array<std::byte, 8> pattern;
  for (size_t at = 0; at < pattern.size(); at += SizeOf(dtype)) value.Store(dtype, &pattern[at]);
  LaunchEach({.constant = BitCast<uint64_t>(pattern)}, dtype, sizes, {{0, 0, strides}}, to, to,
             stream);
}

}  // namespace dtensor::cuda
