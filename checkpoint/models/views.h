#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "dtensor/checkpoint/storage/values.h"

// Values that are computed from others as they are read.
namespace dtensor::checkpoint {

// Its hints are worked out once: through a chain of views, asking the sources would be exponential.
class DerivedValues : public Values {
 public:
  Hints hints() const final { return hints_; }

 protected:
  // `source` is null for zeros, and where tensors are only listed.
  void AddSource(const SharedValues& source, int64_t scratch_bytes, int64_t row_unit = 1);

 private:
  Hints hints_;
};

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

// The first of `sources`, which are small. Reading fails with `message` where another differs from
// it.
SharedValues AgreedView(std::vector<SharedValues> sources, DimsView shape, std::string message);

}  // namespace dtensor::checkpoint
