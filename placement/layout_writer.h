#pragma once

#include "dtensor/base/json_writer.h"
#include "dtensor/placement/bound_layout.h"

#pragma GCC visibility push(default)

// Layouts as values inside a larger JSON document.
namespace dtensor {

void WriteLayout(const Layout& layout, JsonWriter& json);
// A list of each rank's local shape and pieces, in the order of ranks.
void WritePieces(const BoundLayout& layout, JsonWriter& json);

}  // namespace dtensor

#pragma GCC visibility pop
