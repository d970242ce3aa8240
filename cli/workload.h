#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/cli/arguments.h"
#include "dtensor/placement/layout_rules.h"
#include "dtensor/redistribute/plan_file.h"

namespace dtensor::cli {

// The tensors that a command line names.
struct TensorList {
  struct Entry {
    std::string name;
    Shape shape;
    DType dtype;
  };

  static absl::StatusOr<TensorList> Load(const Arguments& arguments);

  // The layout of each tensor, from the LAYOUT argument `text` that `option` names in messages.
  // Adds a note if tensors are replicated for lack of a dim.
  absl::StatusOr<std::vector<Layout>> ChooseLayouts(std::string_view option,
                                                    const std::string& text,
                                                    std::vector<std::string>& notes) const;

  std::vector<Entry> entries;
  // False for --shape.
  bool is_state_dict = false;
  // Where their values are, if they have any.
  std::optional<SafetensorsFile> file;
};

// What `plan` and `run` work on.
struct Workload {
  static absl::StatusOr<Workload> Load(const Arguments& arguments);

  PlanFile moves;
  std::optional<SafetensorsFile> file;
  std::vector<std::string> notes;
};

// Notes are part of the result as text, and go to standard error beside JSON.
void PrintNotes(const std::vector<std::string>& notes, std::ostream& out);

}  // namespace dtensor::cli
