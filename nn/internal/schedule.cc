#include "dtensor/nn/internal/schedule.h"

#include <algorithm>
#include <map>

namespace dtensor::nn {
namespace {

std::vector<PipelineAction> PassesOf(int stages, int microbatches, int stage) {
  std::vector<PipelineAction> passes;
  const int ahead = stages - 1 - stage;
  for (int i = 0; i < microbatches + ahead; ++i) {
    if (i < microbatches) passes.push_back({.kind = PipelineAction::kForward, .forward = i});
    if (i >= ahead) passes.push_back({.kind = PipelineAction::kBackward, .backward = i - ahead});
  }
  return passes;
}

}  // namespace

std::vector<PipelineAction> OneForwardOneBackward(int stages, int microbatches, int stage) {
  struct Progress {
    std::vector<PipelineAction> passes;
    size_t done = 0;
    int64_t time = 0;
    // When each microbatch's pass has ended.
    std::vector<int64_t> forward_ends = {};
    std::vector<int64_t> backward_ends = {};
  };
  std::vector<Progress> all;
  all.reserve(stages);
  for (int i = 0; i < stages; ++i) all.push_back({PassesOf(stages, microbatches, i)});

  // By time and link. A pass comes after the hand-overs at its start.
  std::map<std::pair<int64_t, int>, PipelineAction> timetable;
  const auto advance = [&](int at) {
    Progress& own = all[at];
    if (own.done == own.passes.size()) return false;
    const PipelineAction pass = own.passes[own.done];
    const bool is_forward = pass.kind == PipelineAction::kForward;
    const auto ends = is_forward ? &Progress::forward_ends : &Progress::backward_ends;
    const size_t microbatch = (own.*ends).size();
    if (const int source = at + (is_forward ? -1 : 1); source >= 0 && source < stages) {
      if ((all[source].*ends).size() <= microbatch) return false;
      own.time = std::max(own.time, (all[source].*ends)[microbatch]);
    }
    if (at == stage) timetable.emplace(std::pair(own.time, stages), pass);
    (own.*ends).push_back(own.time += is_forward ? 1 : 2);
    ++own.done;
    const int link = is_forward ? at : at - 1;
    if (link < 0 || link + 1 == stages || (link != stage && link + 1 != stage)) return true;
    PipelineAction& hand_over = timetable[{own.time, link}];
    hand_over = {PipelineAction::kHandOver, std::max(hand_over.forward, pass.forward),
                 std::max(hand_over.backward, pass.backward), link};
    return true;
  };
  while (all[0].done < all[0].passes.size()) {
    for (int at = 0; at < stages; ++at) {
      while (advance(at)) {
      }
    }
  }
  std::vector<PipelineAction> actions;
  actions.reserve(timetable.size());
  for (const auto& [time, action] : timetable) actions.push_back(action);
  return actions;
}

}  // namespace dtensor::nn
