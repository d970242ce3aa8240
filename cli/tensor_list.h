#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/models/contents.h"
#include "dtensor/cli/arguments.h"

namespace dtensor::cli {

// The tensors that a command line names.
struct TensorList {
  static absl::StatusOr<TensorList> Load(const Arguments& arguments);

  const std::vector<checkpoint::Item>& items() const { return contents.items; }

  // Indices of the items: as a JSON list has them, and otherwise by name.
  std::vector<size_t> Order() const;

  // The layout of each tensor, from the LAYOUT argument `text` that `option` names in messages.
  absl::StatusOr<std::vector<Layout>> ChooseLayouts(const std::string& option,
                                                    const std::string& text);
  // Afterwards, `transforms` has the steps that matched. With `are_planned`, each text is one
  // step of a plan.
  absl::Status Transform(const std::vector<std::string>& texts, bool are_planned = false);

  // Only tensors. Its warnings are the command's notes.
  checkpoint::Contents contents;
  // A checkpoint's entries that aren't tensors, which a step may name too.
  std::vector<checkpoint::Item> other_entries;
  // False for --shape.
  bool is_state_dict = false;
  bool has_values = false;
  std::vector<std::string> transforms;
  // The place of each name in a JSON list.
  std::map<std::string, size_t> places;
};

}  // namespace dtensor::cli
