#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "dtensor/dtensor/internal/graph.h"

namespace dtensor::autograd {

// While it lives, this thread's leaves leave here the gradients that would have to move.
class HeldGradients {
 public:
  HeldGradients();
  HeldGradients(const HeldGradients&) = delete;
  HeldGradients& operator=(const HeldGradients&) = delete;
  ~HeldGradients();

  // Null if there is none.
  static HeldGradients* Current() { return current_; }

  // Returns false if Backward must give `gradient` to the leaf itself. In the last pass that is the
  // sum so far, so that its reduction overlaps with the rest of the pass.
  bool Hold(const std::shared_ptr<Node>& leaf, DTensor& gradient);
  void ExpectLastPass() { is_last_pass_ = true; }
  // Collective. Gives the leaves what is left.
  void Finish();

  // Keeps `object` alive for as long as this is.
  void Keep(std::shared_ptr<const void> object) { kept_.push_back(std::move(object)); }

 private:
  static inline thread_local HeldGradients* current_ = nullptr;

  // In the order of their first gradients, which is the same on all ranks.
  std::vector<std::shared_ptr<Node>> leaves_;
  // One for each layout.
  std::unordered_map<const Node*, std::vector<DTensor>> sums_;
  bool is_last_pass_ = false;
  std::vector<std::shared_ptr<const void>> kept_;
};

}  // namespace dtensor::autograd
