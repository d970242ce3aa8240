#include "dtensor/tensor/internal/math/launcher.h"

#include <algorithm>
#include <bit>

#include "dtensor/tensor/internal/gpu.h"
#include "dtensor/tensor/internal/math/cpu_kernels.h"
#include "dtensor/tensor/internal/math/threads.h"

namespace dtensor::math {
namespace {

static_assert(static_cast<int>(Element::kBool) == static_cast<int>(DType::kBool));

// Waking a thread takes about as long as this many elements.
constexpr int64_t kElementsWorthAThread = 1 << 16;

}  // namespace

void Batch::Add(const Launch& launch, absl::Span<const Tensor* const> tensors) {
  if (!storages_.empty() && storages_[0].device() != tensors[0]->device()) Run();
  launches_.push_back(launch);
  for (const Tensor* tensor : tensors) storages_.push_back(tensor->storage());
}

void Batch::Run() {
  if (launches_.empty()) return;
  const std::vector<Storage> storages = std::exchange(storages_, {});
  Gpu::Of(storages[0].device()).RunAll(std::exchange(launches_, {}), storages);
}

Launcher::Launcher(Kernel kernel, DimsView shape) : shape_(shape.begin(), shape.end()) {
  launch_.kernel = kernel;
  if (shape_.empty()) shape_.push_back(1);
}

Operand& Launcher::AddTensor(const Tensor& tensor, int first_dim) {
  if (!tensors_.empty() && tensor.device() != tensors_[0]->device()) {
    ThrowInvalid("one operand is on ", tensors_[0]->device().ToString(), " and another on ",
                 tensor.device().ToString());
  }
  tensors_.push_back(&tensor);
  Dims& strides = strides_[launch_.operand_count];
  strides.assign(shape_.size(), 0);
  const int added = static_cast<int>(shape_.size()) - tensor.ndim();
  for (int dim = first_dim; dim < tensor.ndim(); ++dim) {
    if (tensor.shape()[dim] == 1) continue;
    if (dim + added < 0 || tensor.shape()[dim] != shape_[dim + added]) {
      ThrowInvalid("can't broadcast shape ", ShapeToString(tensor.shape()), " to ",
                   ShapeToString(shape_));
    }
    strides[dim + added] = tensor.strides()[dim] * SizeOf(tensor.dtype());
  }
  return launch_.operands[launch_.operand_count++] = {
             .address = reinterpret_cast<int64_t>(tensor.bytes()),
             .depth = 1,
             .element = static_cast<Element>(tensor.dtype())};
}

Launcher& Launcher::Add(const Input& input) {
  if (input.tensor() != nullptr) {
    AddTensor(*input.tensor(), 0);
    return *this;
  }
  const Scalar value = input.constant();
  strides_[launch_.operand_count].assign(shape_.size(), 0);
  launch_.operands[launch_.operand_count++] = {
      .address = value.is_integer() ? value.ToInteger() : std::bit_cast<int64_t>(value.ToDouble()),
      .element = value.is_integer() ? Element::kCounter : Element::kReal};
  return *this;
}

Launcher& Launcher::Add(std::initializer_list<Input> inputs) {
  for (const Input& input : inputs) Add(input);
  return *this;
}

Launcher& Launcher::AddStack(const Tensor& stack) {
  Operand& operand = AddTensor(stack, 1);
  operand.depth = stack.shape()[0];
  operand.depth_stride = stack.strides()[0] * SizeOf(stack.dtype());
  return *this;
}

Launcher& Launcher::AddCounter(int64_t first, DimsView strides) {
  Add(first);
  std::ranges::copy(strides, strides_[launch_.operand_count - 1].begin());
  return *this;
}

Launcher& Launcher::With(Function function) {
  launch_.function = function;
  return *this;
}

Launcher& Launcher::With(Fold fold) {
  launch_.fold = fold;
  return *this;
}

Launcher& Launcher::WithInteger(int64_t integer) {
  launch_.integer = integer;
  return *this;
}

Launcher& Launcher::WithReals(std::initializer_list<double> reals) {
  std::ranges::copy(reals, launch_.reals);
  return *this;
}

// Joins the neighbouring dims that every operand crosses with one stride.
void Launcher::MergeDims(bool keeps_rows) {
  const absl::Span<Dims> all(strides_, launch_.operand_count);
  size_t kept = 0;
  for (size_t dim = 1; dim < shape_.size(); ++dim) {
    const auto is_even = [&](const Dims& strides) {
      return strides[kept] == strides[dim] * shape_[dim];
    };
    const bool may_merge = !keeps_rows || dim + 1 < shape_.size();
    if (may_merge && shape_[dim] == 1) continue;
    if (may_merge && (shape_[kept] == 1 || std::ranges::all_of(all, is_even))) {
      shape_[kept] *= shape_[dim];
    } else {
      shape_[++kept] = shape_[dim];
    }
    for (Dims& strides : all) strides[kept] = strides[dim];
  }
  shape_.resize(kept + 1);
}

void Launcher::Run() {
  // A GPU cuts the rows anew.
  const int64_t task_length = SumsAStack(launch_.kernel) ? 512 : 8192;
  const bool keeps_rows = !IsElementwise(launch_.kernel);
  if (NumElements(DimsView(shape_).first(shape_.size() - (keeps_rows ? 1 : 0))) == 0) return;
  // These two read one id per row.
  MergeDims(keeps_rows || launch_.kernel == Kernel::kGatherRows ||
            launch_.kernel == Kernel::kScatterRows);
  const int row_dim = static_cast<int>(shape_.size()) - 1;
  launch_.length = shape_[row_dim];
  launch_.task_length = keeps_rows ? launch_.length : task_length;
  launch_.tasks = launch_.tasks_per_row =
      keeps_rows ? 1 : (launch_.length + task_length - 1) / task_length;
  launch_.outer_dims = std::min(row_dim, kOuterDims);
  for (int i = 0; i < launch_.outer_dims; ++i)
    launch_.tasks *= launch_.sizes[i] = shape_[row_dim - 1 - i];
  for (int number = 0; number < launch_.operand_count; ++number) {
    Operand& operand = launch_.operands[number];
    // A kernel may read an operand with no step just once, and a row of one element may be written.
    const bool is_one_element = launch_.length == 1 && operand.element <= Element::kBool;
    operand.step =
        is_one_element ? SizeOf(static_cast<DType>(operand.element)) : strides_[number][row_dim];
    for (int i = 0; i < launch_.outer_dims; ++i)
      operand.strides[i] = strides_[number][row_dim - 1 - i];
  }
  RunFrom(0);
}

void Launcher::RunIn(Batch& batch) {
  batch_ = &batch;
  Run();
}

// Loops over the dims that a launch has no room for.
void Launcher::RunFrom(int dim) {
  if (dim + launch_.outer_dims + 1 == std::ssize(shape_)) return Start();
  const auto advance = [&](int64_t steps) {
    for (int i = 0; i < launch_.operand_count; ++i)
      launch_.operands[i].address += steps * strides_[i][dim];
  };
  for (int64_t i = 0; i < shape_[dim]; ++i, advance(1)) RunFrom(dim + 1);
  advance(-shape_[dim]);
}

void Launcher::Start() {
  if (const Device device = tensors_[0]->device(); !device.is_cpu()) {
    if (batch_ == nullptr) return Gpu::Of(device).Run(launch_, tensors_);
    return batch_->Add(launch_, tensors_);
  }
  const int64_t depth = launch_.kernel == Kernel::kFoldStack ? launch_.operands[1].depth : 1;
  const int64_t work = launch_.tasks / launch_.tasks_per_row * launch_.length * depth;
  ThreadScope::Share(launch_.tasks, std::min(launch_.tasks, work / kElementsWorthAThread),
                     [&](Range tasks) { RunOnCpu(launch_, tasks.begin, tasks.end); });
}

}  // namespace dtensor::math
