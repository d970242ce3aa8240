#pragma once

#include <iosfwd>

#include "dtensor/placement/bound_layout.h"

namespace dtensor::cli {

// Draws the tensor as a grid whose cells name the ranks that hold them. It is not to scale, and a
// large grid shows only its first rows and columns.
void DrawInTerminal(const BoundLayout& layout, bool colour, std::ostream& out);

}  // namespace dtensor::cli
