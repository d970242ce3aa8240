#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/storage/elements.h"
#include "dtensor/checkpoint/internal/storage/file.h"
#include "dtensor/tensor/box.h"

namespace dtensor::checkpoint {

// A safetensors file is a little-endian u64 length, a JSON header of that length, and then
// row-major data.
struct SafetensorsHeader {
  struct Entry {
    std::string name;
    // Null if the dtype, which is then given as the file has it, can't even be carried.
    const StoredType* type;
    Shape shape;
    // In the file.
    Range bytes = {};
    std::string dtype = {};
  };

  std::vector<Entry> entries;
  std::map<std::string, std::string> metadata;
};

// Checks that the entries tile the file, and sorts them by name. Errors name the file.
absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const File& file);

// Gives each entry its bytes, and returns all that comes before the data. The metadata gains
// "format": "pt" unless it has a format, as transformers expects one.
absl::StatusOr<std::string> LayOutSafetensors(SafetensorsHeader& header);

}  // namespace dtensor::checkpoint
