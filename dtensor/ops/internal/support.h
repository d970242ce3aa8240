#pragma once

#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/ops/operator.h"
#include "dtensor/dtensor/ops/ops.h"
#include "dtensor/dtensor/ops/random.h"
#include "dtensor/tensor/internal/math/math.h"

// What the library's operators share. Errors name the operator of the OperationScope.
namespace dtensor::ops {

// Refuses f64 and float8, which have no arithmetic here.
void ExpectArithmetic(const DTensor& x);
void ExpectFloat(const DTensor& x);
void ExpectSameDType(const DTensor& a, const DTensor& b);
int DimOf(const DTensor& x, int64_t dim);

// With every Partial reduced to Replicate.
DTensor Reduced(const DTensor& x);

DTensor Elementwise(std::string_view name, math::Function function,
                    std::initializer_list<TensorOrScalar> operands);

// Takes a draw of `stream`, or if that is null of the default one.
uint64_t NextKey(World& world, RandomStream* stream);

// As [rows, last dim].
Tensor AsRows(const Tensor& x);

}  // namespace dtensor::ops
