#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "dtensor/checkpoint/storage/values.h"

// Values that are computed from others as they are read.
namespace dtensor::checkpoint {

using SharedValues = std::shared_ptr<const Values>;

SharedValues CastView(SharedValues source, DType from, DType to);

// `length` indices of one dim of `source`, from `first`. Zeros if `source` is null.
struct Stretch {
  SharedValues source;
  int64_t first;
  int64_t length;
};
// The stretches, end to end along `dim`.
SharedValues JoinedView(std::vector<Stretch> stretches, int dim);

// Reorders each head's rows: from rotary pairs (0,1), (2,3)... to halves 0,2... 1,3..., or back.
SharedValues RopeView(SharedValues source, int64_t head_dim, bool to_halves);

// The first of `sources`. Reading fails with `message` where another differs from it.
SharedValues AgreedView(std::vector<SharedValues> sources, DType dtype, std::string message);

}  // namespace dtensor::checkpoint
