#pragma once

#include "dtensor/tensor/internal/math/launch.h"
#include "dtensor/tensor/internal/widened_float.h"

// One operand's row, element by element, in any dtype.
namespace dtensor::math {

struct Row {
  template <typename T>
  DT_HOST_DEVICE T& At(int64_t index) const {
#if defined(__CUDA_ARCH__)
    return *static_cast<T*>(__cvta_global_to_generic(address + index * step));
#else
    return *reinterpret_cast<T*>(address + index * step);  // NOLINT(performance-no-int-to-ptr)
#endif
  }
  DT_HOST_DEVICE bool is_integer() const {
    return element >= Element::kI64 && element != Element::kReal;
  }

  DT_HOST_DEVICE int64_t Integer(int64_t index = 0) const {
    switch (element) {
      case Element::kI64:
        return At<int64_t>(index);
      case Element::kI32:
        return At<int32_t>(index);
      case Element::kI16:
        return At<int16_t>(index);
      case Element::kI8:
        return At<int8_t>(index);
      case Element::kCounter:
        return address + index * step;
      default:
        return At<uint8_t>(index);
    }
  }

  DT_HOST_DEVICE float Real(int64_t index = 0) const {
    switch (element) {
      case Element::kF32:
        return At<float>(index);
      case Element::kBF16:
        return formats::BF16::Widen(At<uint16_t>(index));
      case Element::kF16:
        return formats::F16::Widen(At<uint16_t>(index));
      case Element::kE4M3:
        return formats::E4M3::Widen(At<uint8_t>(index));
      case Element::kE5M2:
        return formats::E5M2::Widen(At<uint8_t>(index));
      case Element::kReal:
        return static_cast<float>(formats::BitCast<double>(address));
      default:
        return static_cast<float>(Integer(index));
    }
  }

  DT_HOST_DEVICE void SetInteger(int64_t index, int64_t value) const {
    switch (element) {
      case Element::kI64:
        At<int64_t>(index) = value;
        break;
      case Element::kI32:
        At<int32_t>(index) = static_cast<int32_t>(value);
        break;
      case Element::kI16:
        At<int16_t>(index) = static_cast<int16_t>(value);
        break;
      default:
        At<uint8_t>(index) = static_cast<uint8_t>(element == Element::kBool ? value != 0 : value);
    }
  }

  // As Scalar::Store does.
  DT_HOST_DEVICE void SetReal(int64_t index, float value) const {
    switch (element) {
      case Element::kF32:
        At<float>(index) = value;
        break;
      case Element::kBF16:
        At<uint16_t>(index) = formats::BF16::Narrow(value);
        break;
      case Element::kF16:
        At<uint16_t>(index) = formats::F16::Narrow(value);
        break;
      case Element::kE4M3:
        At<uint8_t>(index) = formats::E4M3::Narrow(value);
        break;
      case Element::kE5M2:
        At<uint8_t>(index) = formats::E5M2::Narrow(value);
        break;
      case Element::kBool:
        At<uint8_t>(index) = value != 0;
        break;
      default:
        SetInteger(index, value >= 0x1p63f    ? INT64_MAX
                          : value >= -0x1p63f ? static_cast<int64_t>(value)
                          : value < 0         ? INT64_MIN
                                              : 0);
    }
  }

  // Integers in the order of the elements, with NaN last and both zeros equal.
  DT_HOST_DEVICE int64_t SortKey(int64_t index, bool is_descending) const {
    int64_t key = 0;
    if (is_integer()) {
      key = Integer(index);
    } else {
      const auto bits = formats::BitCast<uint32_t>(Real(index));
      const int64_t size = bits & 0x7fffffff;
      key = size > 0x7f800000 ? INT64_MAX : bits >> 31 != 0 ? -size : size;
    }
    return is_descending ? ~key : key;
  }

  int64_t address;
  int64_t step;
  Element element;
};

// Where one task of a launch finds its rows.
class Task {
 public:
  DT_HOST_DEVICE Task(const Launch& launch, int64_t number, OperandKinds kinds = 0)
      : launch_(launch), kinds_(kinds) {
    if (launch.tasks_per_row > 1) {
      first_ = number % launch.tasks_per_row * launch.task_length;
      number /= launch.tasks_per_row;
    }
    DT_UNROLL
    for (int dim = 0; dim < kOuterDims; ++dim) {
      const bool has_more = dim + 1 < launch.outer_dims;
      index_[dim] = has_more ? number % launch.sizes[dim] : number;
      number = has_more ? number / launch.sizes[dim] : 0;
    }
  }

  DT_HOST_DEVICE const Launch& launch() const { return launch_; }
  DT_HOST_DEVICE int64_t length() const {
    const int64_t rest = launch_.length - first_;
    return rest < launch_.task_length ? rest : launch_.task_length;
  }
  DT_HOST_DEVICE int64_t depth(int operand) const { return launch_.operands[operand].depth; }

  DT_HOST_DEVICE Row row(int number, int64_t level = 0) const {
    const Operand& operand = launch_.operands[number];
    Row row = {operand.address + level * operand.depth_stride, operand.step, operand.element};
    if (const OperandKinds kind = kinds_ >> 4 * number & 15; kind == kOnePerRow) {
      row.step = 0;
    } else if (kind != kAnyOperand) {
      row.element = static_cast<Element>(kind - 1);
      row.step = row.element == Element::kF32 ? 4 : row.element <= Element::kBF16 ? 2 : 1;
    }
    row.address += first_ * row.step;
    DT_UNROLL
    for (int dim = 0; dim < kOuterDims; ++dim) row.address += index_[dim] * operand.strides[dim];
    return row;
  }

 private:
  const Launch& launch_;
  const OperandKinds kinds_;
  int64_t first_ = 0;
  int64_t index_[kOuterDims];
};

using Body = void (*)(const Task&);

}  // namespace dtensor::math
