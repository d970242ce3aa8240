#include "dtensor/tensor/internal/math/math.h"

namespace dtensor::math {

void Map(const Tensor& out, Function function, const Input& a, const Input& b, const Input& c) {
  const bool is_integer =
      !IsFloating(out.dtype()) && a.is_integer() && b.is_integer() && c.is_integer();
  Launcher(is_integer ? Kernel::kMapIntegers : Kernel::kMap, out.shape())
      .Add({out, a, b, c})
      .With(function)
      .Run();
}

Tensor Mapped(Function function, const Tensor& a, const Input& b, const Input& c) {
  Tensor out = Tensor::Empty(a.shape(), a.dtype(), a.allocator());
  Map(out, function, a, b, c);
  return out;
}

void MapGradient(const Tensor& out, Function function, int by, const Tensor& g, const Input& a,
                 const Input& b, const Input& c) {
  Launcher(Kernel::kMapGradient, out.shape())
      .Add({out, a, b, c, g})
      .With(function)
      .WithInteger(by)
      .Run();
}

Tensor Cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype || x.dtype() == DType::kF64 || dtype == DType::kF64) return x.To(dtype);
  Tensor out = Tensor::Empty(x.shape(), dtype, x.allocator());
  Map(out, Function::kCopy, x);
  return out;
}

void TakeOverChanges(const Tensor& wide, const Tensor& rounded) {
  Launcher(Kernel::kTakeOverChanges, wide.shape()).Add({wide, rounded}).Run();
}

}  // namespace dtensor::math
