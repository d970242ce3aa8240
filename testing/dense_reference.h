#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "dtensor/placement/layout.h"

// Layouts worked out element by element, from the rules in docs/layouts.md. This shares no code
// with the library: it reads a layout's description and nothing else.
namespace dtensor::testing {

struct DenseShard {
  std::vector<int64_t> local_shape;
  // The row-major position in the global tensor of each local element, in local order.
  std::vector<int64_t> elements;
  int addend = 0;
};

struct DenseLayout {
  DenseLayout(const Layout& layout, DimsView shape);

  std::map<int, DenseShard> by_rank;
  int64_t num_elements = 1;
  int addends = 1;
};

// The fewest elements that ranks can receive, for a target without Partial.
int64_t BruteForceBound(const DenseLayout& from, const DenseLayout& to);

// The row-major positions of a box's elements.
std::vector<int64_t> ElementsOf(const Box& box, DimsView shape);

double ReduceDense(const std::vector<double>& addends, Reduction reduction);

}  // namespace dtensor::testing
