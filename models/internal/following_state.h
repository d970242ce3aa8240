#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "dtensor/models/internal/reshaping.h"

// Keeps an optimiser's state and parameter groups with their parameters through a step.
namespace dtensor::models {

// The tensors that a rename, a fuse or an unfuse took, and the names of those that it made of them.
struct Regrouping {
  std::vector<const Item*> from;
  std::vector<std::string> to;
};

// What a step has done so far.
struct StepResult {
  std::set<std::string> taken;
  std::vector<Item> made;
};

// Does to tensors of state what the step did to their parameters.
using RegroupTensors = absl::FunctionRef<absl::Status(const Regrouping&, int dim)>;

// Handles the state that the step's own patterns didn't take. `dim` is the step's. Returns the old
// and new names of that state. An entry that is not a tensor, and can't follow, gets a problem.
absl::StatusOr<std::multimap<std::string, std::string>> RegroupState(
    const std::vector<Item>& items, const std::vector<Regrouping>& regroupings, int dim,
    RegroupTensors regroup_tensors, StepResult& result);

// A plain optimiser knows its parameters by number, so its state can't follow one whose elements
// move. State that has the shape of one of `moved` gets a problem.
void RefuseNumberedState(const std::vector<Item>& items, const std::vector<const Item*>& moved,
                         StepResult& result);

}  // namespace dtensor::models
