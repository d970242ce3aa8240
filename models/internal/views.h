#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dtensor/models/internal/values.h"

// Values that are computed from others as they are read.
namespace dtensor::models {

// Its hints are worked out once: through a chain of views, asking the sources would be exponential.
class DerivedValues : public Values {
 public:
  Hints hints() const final { return hints_; }
  const BoxMap* map() const final { return map_ ? &*map_ : nullptr; }

 protected:
  // `source` is null for zeros, and where tensors are only listed.
  void AddSource(const SharedValues& source, int64_t scratch_bytes, int64_t row_unit = 1);
  void AskForLargeSlabs(int64_t runs) { hints_.runs = std::max(hints_.runs, runs); }
  // Says that it is `step` of `sources`.
  void SetMap(const BoxMap& step, absl::Span<const SharedValues> sources);
  // Says that maps refer to it by this number.
  void SetNumber(int source) { map_ = BoxMap::Identity(source); }

 private:
  Hints hints_;
  std::optional<BoxMap> map_;
};

// `length` indices of one dim of `source`, from `first`. Zeros if `source` is null.
struct Stretch {
  SharedValues source;
  int64_t first;
  int64_t length;
};
// The stretches, end to end along `dim`.
SharedValues JoinedView(const std::vector<Stretch>& stretches, int dim);

SharedValues StackedView(std::vector<SharedValues> sources);
SharedValues IndexedView(SharedValues source, int64_t index);
SharedValues TransposedView(SharedValues source, int dim_a, int dim_b);

// See BoxMap::Rope.
SharedValues RopeView(SharedValues source, int64_t head_dim, bool to_halves);

// The first of `sources`, which are small. Reading fails with `message` where another differs from
// it.
SharedValues AgreedView(std::vector<SharedValues> sources, DimsView shape, std::string message);

}  // namespace dtensor::models
