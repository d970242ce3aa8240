#include "dtensor/redistribute/internal/plan_validator.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/redistribute/internal/problem.h"

namespace dtensor {
namespace {

// Covers what `box` has beyond `inner`, which lies inside it.
std::vector<Box> Remainder(Box box, const Box& inner) {
  std::vector<Box> rest;
  for (int dim = 0; dim < box.ndim(); ++dim) {
    for (const Range side :
         {Range{box.offsets[dim], inner.offsets[dim]}, Range{inner.end(dim), box.end(dim)}}) {
      if (side.empty()) continue;
      rest.push_back(box);
      rest.back().offsets[dim] = side.begin;
      rest.back().sizes[dim] = side.size();
    }
    box.offsets[dim] = inner.offsets[dim];
    box.sizes[dim] = inner.sizes[dim];
  }
  return rest;
}

template <typename Holdings>
std::optional<Dims> FindHole(const Holdings& holdings, const Box& box) {
  Tiling held;
  for (const auto& holding : holdings) held.Add(holding.box, {}, 0);
  return held.FindHole(box);
}

}  // namespace

PlanValidator::PlanValidator(const Plan& plan) : plan_(plan) {
  const Side& source = plan.problem().source;
  std::vector<std::set<int>> addends(source.lanes());
  for (const int rank : plan.from().layout().ranks()) {
    const int addend = plan.from().layout().AddendOf(rank);
    addends[source.LaneOf(rank)].insert(addend);
    for (const Piece& piece : plan.from().Pieces(rank)) now_[rank].push_back({piece.box, {addend}});
  }
  for (const std::set<int>& lane : addends) addends_by_lane_.emplace_back(lane.begin(), lane.end());
}

absl::Status PlanValidator::Apply(const ListedTransfer& transfer) {
  std::vector<Holding> arriving;
  for (const Holding& held : before_[transfer.from_rank]) {
    if (OverlapVolume(held.box, transfer.box) > 0) {
      arriving.push_back({Intersect(held.box, transfer.box), held.addends});
    }
  }
  if (const std::optional<Dims> hole = FindHole(arriving, transfer.box)) {
    return Invalid("rank ", transfer.from_rank, " sends index [", absl::StrJoin(*hole, ", "),
                   "], which it doesn't hold at this step; plan again");
  }
  for (const Holding& part : arriving) DT_RETURN_IF_ERROR(Deliver(part, transfer));
  return absl::OkStatus();
}

absl::Status PlanValidator::Deliver(const Holding& arriving, const ListedTransfer& transfer) {
  std::vector<Holding> after;
  int64_t met = 0;
  for (Holding& held : now_[transfer.to_rank]) {
    if (OverlapVolume(held.box, arriving.box) == 0) {
      after.push_back(std::move(held));
      continue;
    }
    Holding both{Intersect(held.box, arriving.box), {}};
    met += both.box.volume();
    std::ranges::merge(held.addends, arriving.addends, std::back_inserter(both.addends));
    if (transfer.reduces ? std::ranges::adjacent_find(both.addends) != both.addends.end()
                         : held.addends == arriving.addends) {
      return Invalid("an overlap: rank ", transfer.to_rank, " already has ",
                     transfer.reduces ? "this addend of " : "", both.box.ToString(),
                     "; plan again");
    }
    for (Box& rest : Remainder(held.box, both.box)) {
      after.push_back({std::move(rest), held.addends});
    }
    if (transfer.reduces) after.push_back(std::move(both));
  }
  if (transfer.reduces && met < arriving.box.volume()) {
    return Invalid("rank ", transfer.to_rank, " has nothing to add ", arriving.box.ToString(),
                   " to; plan again");
  }
  if (!transfer.reduces) after.push_back(arriving);
  now_[transfer.to_rank] = std::move(after);
  return absl::OkStatus();
}

absl::Status PlanValidator::CheckFinished(int rank, const Box& box) const {
  std::vector<Holding> finished;
  if (const auto held = now_.find(rank); held != now_.end()) {
    std::ranges::copy_if(held->second, std::back_inserter(finished), [&](const Holding& holding) {
      return holding.addends == FinalAddendsOf(rank);
    });
  }
  const std::optional<Dims> hole = FindHole(finished, box);
  if (!hole) return absl::OkStatus();
  return Invalid("the transfers leave a hole: rank ", rank, " never gets ",
                 plan_.addend_count() > 1 ? "every addend of " : "", "index [",
                 absl::StrJoin(*hole, ", "), "]; plan again");
}

const std::vector<int>& PlanValidator::FinalAddendsOf(int rank) const {
  return addends_by_lane_[addends_by_lane_.size() > 1 ? plan_.problem().source.LaneOf(rank) : 0];
}

}  // namespace dtensor
