#pragma once

#include <initializer_list>

#include "dtensor/tensor/math/launch.h"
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

 private:
  Operand& AddTensor(const Tensor& tensor, int first_dim);
  void MergeDims(bool keeps_rows);
  void RunFrom(int dim);
  void Start();

  Launch launch_ = {};
  Dims shape_;
  // In bytes.
  Dims strides_[kMostOperands];
  absl::InlinedVector<const Tensor*, kMostOperands> tensors_;
};

}  // namespace dtensor::math
