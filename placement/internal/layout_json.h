#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "dtensor/base/internal/json_reader.h"
#include "dtensor/placement/layout_writer.h"

namespace dtensor {

inline constexpr int kLayoutVersion = 1;

// The keys that describe one layout. A rule for many tensors takes those that it lacks from the top
// level, so they are read first and put together later.
struct LayoutKeys {
  // Reads the layout's keys from an object, and ignores any others.
  static absl::StatusOr<LayoutKeys> Read(const JsonValue& object);

  // These keys, with those that they lack taken from `defaults`.
  LayoutKeys Over(const LayoutKeys& defaults) const;
  absl::StatusOr<Layout> Assemble() const;

  std::optional<DeviceMesh> mesh;
  std::optional<std::vector<Placement>> placements;
  std::optional<std::vector<std::string>> order;
  std::optional<Layout> sharding_spec;
};

// Reads an object that describes one layout, or a string of short text.
absl::StatusOr<Layout> ReadLayout(const JsonValue& json);
absl::StatusOr<DeviceMesh> ReadMesh(const JsonValue& json);
absl::StatusOr<Dims> ReadDims(const JsonValue& json);
// Reads a list of sizes, or text like "8x6".
absl::StatusOr<Shape> ReadShape(const JsonValue& json);
absl::StatusOr<DType> ReadDType(const JsonValue& json);
// Reads the "offsets" and "sizes" of an object.
absl::StatusOr<Box> ReadBox(const JsonValue& object);

void WritePlacement(const Placement& placement, JsonWriter& json);
// Adds "offsets" and "sizes" to the open object.
void WriteBox(const Box& box, JsonWriter& json);

}  // namespace dtensor
