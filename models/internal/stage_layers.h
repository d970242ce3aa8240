#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/models/internal/layout_chooser.h"

namespace dtensor::models {

// Gives the layers of pipeline stages that each count from 0 their numbers in the whole model.
class StageLayers {
 public:
  // It does nothing unless `chooser`, which may be null, is a preset with a pp axis.
  explicit StageLayers(const LayoutChooser* chooser);

  int64_t StageOf(int rank) const;
  // For the entries of one rank's file. Earlier stages must come first.
  absl::Status Renumber(int rank, const std::vector<Item*>& items);

 private:
  const LayoutChooser* chooser_;
  std::optional<int> pp_;
  // One past the last layer of each stage.
  std::map<int64_t, int64_t> ends_;
};

}  // namespace dtensor::models
