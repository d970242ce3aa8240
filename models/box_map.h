#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/tensor/box.h"
#include "dtensor/tensor/dtype.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Where the elements of a transformed tensor come from: this box of the result is that box of a
// source. Sources are numbered. Parts are computed when asked for, so a map is small. An immutable
// value that is cheap to copy.
class BoxMap {
 public:
  // In place of a source's number.
  static constexpr int kZeros = -1;

  struct Part {
    // The part of `box` that comes from `inner`, which lies in `from`.
    Box BoxOf(const Box& inner) const;
    // Of the source's dims, in a result that has these strides.
    Dims StridesIn(DimsView result) const;

    // Of the result.
    Box box;
    int source;
    // Of the source.
    Box from;
    // For each dim of the source, that of the result which it runs along, or -1. Sizes are equal
    // along such a pair, and 1 along every other dim.
    Dims dims;
    // The dtypes that its elements are cast to on their way, in order.
    std::vector<DType> casts = {};
  };

  // `length` indices of one dim of a source, from `first`.
  struct Stretch {
    int source;
    int64_t first;
    int64_t length;
  };

  // The source as it is.
  static BoxMap Identity(int source);
  // The stretches, end to end along `dim`. That is fuse, unfuse, pad and trim.
  static BoxMap Join(std::vector<Stretch> stretches, int dim);
  // Source i at index i of a new first dim.
  static BoxMap Stack();
  // One index of the first dim of source 0, without that dim.
  static BoxMap Index(int64_t index);
  // Source 0 with two dims swapped.
  static BoxMap Transpose(int dim_a, int dim_b);
  // Source 0 with each head's rows reordered: from rotary pairs (0,1), (2,3)... to halves 0,2...
  // 1,3..., or back. `head_dim` is even.
  static BoxMap Rope(int64_t head_dim, bool to_halves);
  // Source 0 in another dtype.
  static BoxMap Cast(DType dtype);

  // This map after others: its source i is the result of `sources[i]`.
  BoxMap Of(std::vector<BoxMap> sources) const;

  // Visits parts that tile `box`, which lies inside the result. None is empty.
  void ForEachPart(const Box& box, absl::FunctionRef<void(const Part&)> visit) const;

 private:
  struct Step;
  explicit BoxMap(Step step);

  std::shared_ptr<const Step> step_;
};

}  // namespace dtensor

#pragma GCC visibility pop
