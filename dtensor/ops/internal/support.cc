#include "dtensor/dtensor/ops/internal/support.h"

#include "dtensor/dtensor/internal/graph.h"

namespace dtensor {
namespace ops {

void ExpectArithmetic(const DTensor& x) {
  if (x.dtype() != DType::kF64 && x.dtype() != DType::kE4M3 && x.dtype() != DType::kE5M2) return;
  Fail("there is no arithmetic on ", ToString(x.dtype()), "; Cast it to f32 or bf16");
}

void ExpectFloat(const DTensor& x) {
  ExpectArithmetic(x);
  if (!IsFloating(x.dtype()))
    Fail("it needs floats, not ", ToString(x.dtype()), "; Cast the tensor");
}

void ExpectSameDType(const DTensor& a, const DTensor& b) {
  if (a.dtype() == b.dtype()) return;
  Fail("one input is ", ToString(a.dtype()), " and another ", ToString(b.dtype()),
       "; Cast one of them");
}

int DimOf(const DTensor& x, int64_t dim) {
  return OrThrow(InOperation(ResolveDim(dim, x.shape())));
}

DTensor Reduced(const DTensor& x) {
  if (!x.layout().reduction()) return x;
  return OrThrow(x.Redistribute(autograd::WithoutPartials(x.bound_layout()).layout()));
}

Tensor AsRows(const Tensor& x) {
  if (x.ndim() == 2) return x;
  return x.ViewOrCopy({NumElements(DimsView(x.shape()).first(x.ndim() - 1)), x.shape().back()});
}

}  // namespace ops

double Item(const DTensor& x) {
  const OperationScope scope("Item");
  if (NumElements(x.shape()) != 1)
    ops::Fail("the tensor has shape ", ShapeToString(x.shape()), ", not one element");
  if (!x.layout().mesh().Contains(x.world().rank()))
    ops::Fail("rank ", x.world().rank(), " is outside the layout");
  return OrThrow((x.has_scale() ? Cast(x, DType::kF32) : x).FullTensor())
      .At(Dims(x.shape().size(), 0))
      .ToDouble();
}

}  // namespace dtensor
