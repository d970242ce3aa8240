#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/models/internal/model.h"
#include "dtensor/placement/bound_layout.h"

// Tensors that have one element for each block of a weight: its float8 scales above all, but also
// an optimiser's row and column statistics.
namespace dtensor::models {

// What a float8 weight's name gains to name its scales.
inline constexpr std::string_view kScaleSuffixes[] = {"_scale_inv", "_scale"};

// The name of the weight that `name` would be the scales of.
std::optional<std::string_view> ScaledWeightName(std::string_view name);

// How many of a weight's indices share an element, along each of the weight's dims.
using Blocks = Dims;

// The last may be short.
inline int64_t BlockCount(int64_t length, int64_t block) {
  return length / block + (length % block != 0 ? 1 : 0);
}

// The blocks that a box of a weight meets, as a box of its scales.
Box BlocksOf(const Box& box, const Blocks& blocks);
// And the elements of those scales' blocks.
Box ElementsOf(const Box& scales, const Blocks& blocks, DimsView weight);
// Cuts the row-major elements of `box` into runs that lie in one block, which it gives by its
// row-major position in BlocksOf(box).
void ForEachRunInBlock(const Box& box, const Blocks& blocks,
                       absl::FunctionRef<void(Range run, int64_t block)> visit);

// The blocks that a weight's scales are likely to have, likeliest first.
std::vector<Blocks> LikelyBlocks(DimsView weight, const ModelConfig* config);
// The shape of scales with `ndim` dims, if there is one: they may lack trailing dims of size 1.
std::optional<Shape> ShapeOfScales(DimsView weight, const Blocks& blocks, size_t ndim);
// The blocks that the scales were made with, or else that give them their shape.
std::optional<Blocks> FindBlocks(DimsView weight, const Item& scales, const ModelConfig* config);

// The layout in which each rank has the scales of exactly its part of the weight. Fails if the
// weight is cut inside a block, unless that block spans the whole dim.
absl::StatusOr<BoundLayout> LayoutOfScales(const BoundLayout& weight, const Blocks& blocks,
                                           DimsView scales);

}  // namespace dtensor::models
