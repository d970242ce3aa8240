#pragma once

#include <cstdint>
#include <vector>

namespace dtensor::nn {

// One thing that a stage does in a step.
struct PipelineAction {
  enum Kind : uint8_t { kForward, kBackward, kHandOver };

  Kind kind;
  // The microbatch of a pass. A hand-over may have one of each, and has -1 for the other.
  int forward = -1;
  int backward = -1;
  // For a hand-over: the earlier of its two stages.
  int link = -1;
};

// One forward, one backward: a stage holds the activations of at most as many microbatches as there
// are stages from it to the end.
//
// A rank's calls run in one order, so all stages must agree on one for their hand-overs. They take
// it from a timetable in which a backward pass takes twice as long as a forward one. Each stage's
// actions follow that timetable, so whatever the real times, the earliest action that is left can
// always run.
std::vector<PipelineAction> OneForwardOneBackward(int stages, int microbatches, int stage);

}  // namespace dtensor::nn
