#pragma once

#include <concepts>
#include <cstdint>
#include <string>

#include "dtensor/tensor/dtype.h"

#pragma GCC visibility push(default)

namespace dtensor {

// One value of any dtype, held exactly.
class Scalar {
 public:
  template <std::integral T>
  Scalar(T value) : is_integer_(true), integer_(static_cast<int64_t>(value)) {}
  Scalar(double value) : real_(value) {}

  static Scalar Load(DType dtype, const void* element);

  // Floats round to nearest, ties to even; e4m3 saturates, having no infinity. An integer wraps
  // into a narrower one. A float is truncated to an i64 (saturating, NaN as 0) and then wraps.
  void Store(DType dtype, void* element) const;

  bool is_integer() const { return is_integer_; }
  double ToDouble() const { return is_integer_ ? static_cast<double>(integer_) : real_; }
  int64_t ToInteger() const;
  // Six significant digits for a float, and all of them for an integer.
  std::string ToString() const;

 private:
  bool is_integer_ = false;
  int64_t integer_ = 0;
  double real_ = 0;
};

}  // namespace dtensor

#pragma GCC visibility pop
