#include "dtensor/tensor/box.h"

#include "absl/strings/str_cat.h"

namespace dtensor {

bool Box::Contains(const Box& inner) const {
  for (int dim = 0; dim < ndim(); ++dim) {
    if (inner.offsets[dim] < offsets[dim] || inner.end(dim) > end(dim)) return false;
  }
  return true;
}

bool Box::FitsIn(DimsView shape) const {
  if (offsets.size() != shape.size() || sizes.size() != shape.size()) return false;
  for (int dim = 0; dim < ndim(); ++dim) {
    if (offsets[dim] < 0 || sizes[dim] < 0 || offsets[dim] > shape[dim] - sizes[dim]) return false;
  }
  return true;
}

Dims Box::IndexAt(int64_t position) const {
  Dims index = offsets;
  for (int dim = ndim() - 1; dim >= 0; position /= sizes[dim--])
    index[dim] += position % sizes[dim];
  return index;
}

std::string Box::ToString() const {
  std::string text = "[";
  for (int dim = 0; dim < ndim(); ++dim) {
    absl::StrAppend(&text, dim > 0 ? ", " : "", offsets[dim], ":", end(dim));
  }
  return text + "]";
}

Box Intersect(const Box& a, const Box& b) {
  Box both = a;
  for (int dim = 0; dim < a.ndim(); ++dim) {
    both.offsets[dim] = std::max(a.offsets[dim], b.offsets[dim]);
    both.sizes[dim] = std::max<int64_t>(0, std::min(a.end(dim), b.end(dim)) - both.offsets[dim]);
  }
  return both;
}

// As many whole slabs as it can take, of the outermost dim at which it can take one.
int64_t FirstBoxOfRange(const Box& box, int64_t volume, Range range, Box& part) {
  const int ndim = box.ndim();
  const int64_t *const offsets = box.offsets.data(), *const sizes = box.sizes.data();
  int64_t *const part_offsets = part.offsets.data(), *const part_sizes = part.sizes.data();
  int64_t position = range.begin, taken = range.size() == volume ? volume : 0;
  for (int dim = 0; dim < ndim; ++dim) {
    part_offsets[dim] = offsets[dim];
    part_sizes[dim] = sizes[dim];
    if (taken > 0 || sizes[dim] == 1) continue;
    const int64_t slab = volume = dim + 1 == ndim ? 1 : volume / sizes[dim];
    // Most of a call's time goes on dividing.
    const auto in_slabs = [&](int64_t elements) {
      return dim + 1 == ndim ? elements : elements / slab;
    };
    const int64_t index = in_slabs(position);
    position -= index * slab;
    part_offsets[dim] += index;
    part_sizes[dim] = 1;
    if (position != 0 || range.size() < slab) continue;
    part_sizes[dim] = std::min(in_slabs(range.size()), sizes[dim] - index);
    taken = part_sizes[dim] * slab;
  }
  return taken;
}

void ForEachBoxOfRange(const Box& box, Range range, absl::FunctionRef<void(const Box&)> visit) {
  if (range.empty()) return;
  const int64_t volume = box.volume();
  if (range.size() == volume) return visit(box);
  for (Box part = box; !range.empty();) {
    range.begin += FirstBoxOfRange(box, volume, range, part);
    visit(part);
  }
}

void ForEachBlockOf(const Box& box, int64_t most, absl::FunctionRef<void(const Box&)> visit) {
  for (int64_t begin = 0; begin < box.volume(); begin += most)
    ForEachBoxOfRange(box, {begin, std::min(begin + most, box.volume())}, visit);
}

}  // namespace dtensor
