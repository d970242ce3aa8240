#pragma once

#include <initializer_list>
#include <vector>

#include "dtensor/tensor/internal/math/launch.h"
#include "dtensor/tensor/tensor.h"

namespace dtensor::math {

// A tensor, which must outlive it, or a constant.
class Input {
 public:
  Input(const Tensor& tensor) : tensor_(&tensor) {}
  Input(Scalar constant = 0) : constant_(constant) {}
  template <typename T>
    requires std::is_arithmetic_v<T>
  Input(T constant) : constant_(constant) {}

  // Null for a constant.
  const Tensor* tensor() const { return tensor_; }
  Scalar constant() const { return constant_; }
  bool is_integer() const {
    return tensor_ != nullptr ? !IsFloating(tensor_->dtype()) : constant_.is_integer();
  }

 private:
  const Tensor* tensor_ = nullptr;
  Scalar constant_ = 0;
};

// Launches that don't depend on each other, such as an optimiser's for each parameter. A GPU runs
// those of one kind as one kernel, at Run. A CPU runs each at once.
class Batch {
 public:
  void Run();

 private:
  friend class Launcher;
  void Add(const Launch& launch, absl::Span<const Tensor* const> tensors);

  std::vector<Launch> launches_;
  std::vector<Storage> storages_;
};

// Gathers a kernel's operands, and runs it on their device. They are broadcast to one shape, whose
// last dim is the row, so an operand with one element per row has 1 there.
class Launcher {
 public:
  Launcher(Kernel kernel, DimsView shape);

  Launcher& Add(const Input& input);
  Launcher& Add(std::initializer_list<Input> inputs);
  // Its first dim is the depth.
  Launcher& AddStack(const Tensor& stack);
  // The value `first` plus the sum of the index times `strides`.
  Launcher& AddCounter(int64_t first, DimsView strides);

  Launcher& With(Function function);
  Launcher& With(Fold fold);
  Launcher& WithInteger(int64_t integer);
  Launcher& WithReals(std::initializer_list<double> reals);

  void Run();
  void RunIn(Batch& batch);

 private:
  Operand& AddTensor(const Tensor& tensor, int first_dim);
  void MergeDims(bool keeps_rows);
  void RunFrom(int dim);
  void Start();

  Launch launch_ = {};
  Batch* batch_ = nullptr;
  Dims shape_;
  // In bytes.
  Dims strides_[kMostOperands];
  absl::InlinedVector<const Tensor*, kMostOperands> tensors_;
};

}  // namespace dtensor::math
