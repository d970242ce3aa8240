#pragma once

#include <map>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {

// A transfer as a plan file gives it.
struct ListedTransfer {
  int from_rank;
  int to_rank;
  Box box;
  bool reduces;

  friend bool operator==(const ListedTransfer&, const ListedTransfer&) = default;
};

// Plays transfers through without any data, tracking which addends each rank has of each box.
class PlanValidator {
 public:
  // Starts from the plan's source layout.
  explicit PlanValidator(const Plan& plan);

  // Later transfers read the state as it is now.
  void BeginWave() { before_ = now_; }
  // Fails if the sender lacks the box, or if the receiver would get an element or an addend twice.
  absl::Status Apply(const ListedTransfer& transfer);
  // Fails unless `rank` has the final value of all of `box`.
  absl::Status CheckFinished(int rank, const Box& box) const;

 private:
  struct Holding {
    Box box;
    // Sorted.
    std::vector<int> addends;
  };
  // Each rank's holdings, which are disjoint.
  using State = std::map<int, std::vector<Holding>>;

  absl::Status Deliver(const Holding& arriving, const ListedTransfer& transfer);
  // The addends that make up the final value on `rank`: all of them, or those of its lane.
  const std::vector<int>& FinalAddendsOf(int rank) const;

  const Plan& plan_;
  std::vector<std::vector<int>> addends_by_lane_;
  State before_;
  State now_;
};

}  // namespace dtensor
