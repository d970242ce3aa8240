#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dtensor/dtensor/distributed_tensor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Differentiable collectives on local tensors (see DTensor::Local), for models sharded by hand.
// Every member makes each call, and then Backward. In a group of one each is the identity.
//
// `sizes` has each member's length along the dim. Without it, a cut follows the split rule
// nonempty, and a gather needs equal lengths. Methods throw Error.
//
// Gathers and splits move float8 tensors and gradients as they are, and a gather fails if the
// members' scales differ. Sums refuse a float8 tensor, and cast a float8 gradient back first.
class MeshGroup {
 public:
  using Sizes = std::vector<int64_t>;
  // What a gather's gradient does.
  enum class Gradient : uint8_t {
    // For members that go on to do different work.
    kReduceScatter,
    // For members that go on to do the same work.
    kSplit,
  };

  // The ranks that differ from this one only along `axes`, the first outermost.
  MeshGroup(World& world, const DeviceMesh& mesh, const std::vector<std::string>& axes);

  World& world() const { return *world_; }
  const std::vector<int>& ranks() const { return ranks_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  // This rank's place in ranks().
  int index() const { return index_; }
  // How `length` is cut when no sizes are given.
  Sizes SizesOf(int64_t length) const;

  DTensor AllGather(const DTensor& x, int dim, const Sizes& sizes = {},
                    Gradient gradient = Gradient::kReduceScatter) const;
  // These two gather the gradient.
  DTensor ReduceScatter(const DTensor& x, int dim, const Sizes& sizes = {}) const;
  DTensor Split(const DTensor& x, int dim, const Sizes& sizes = {}) const;
  // The identity, whose gradient is summed over the group.
  DTensor AllReduceGradient(const DTensor& x) const;
  // The sum. The gradient passes unchanged.
  DTensor AllReduce(const DTensor& x) const;

  // Sends member i the next `sent[i]` rows, and joins the `received[i]` rows that come from member
  // i. Without `received`, it calls ReceivedSizes first. The gradient goes back the same way.
  DTensor AllToAllSingle(const DTensor& x, const Sizes& sent, const Sizes& received = {}) const;
  // Sends each member an equal share of `sent`, and joins what they send. With one size for each,
  // that gives the sizes that this rank will receive.
  Sizes ReceivedSizes(const Sizes& sent) const;

  // These two overwrite `x`, which must be contiguous and not a leaf. The mean's gradient passes
  // unchanged. The sum is for a loss that is averaged over ranks later, and its gradient is
  // multiplied by size(), so Backward refuses a later use of another copy of `x`.
  void AllReduceMeanInPlace(DTensor& x) const;
  void AllReduceSumInPlace(DTensor& x) const;

  // Joins dim 0. The gradient is this rank's rows of the sum of the members' gradients.
  DTensor ConcatRows(const DTensor& x, const Sizes& sizes = {}) const;
  // The same for any lengths, which it exchanges first. It has no gradient: if `x` requires one,
  // Backward refuses a loss that is computed from the result.
  DTensor ConcatUnevenRows(const DTensor& x) const;

  // Whether all members have the same dtype, shape and bits, by a 64-bit checksum.
  bool IsEqualOnAllRanks(const DTensor& x) const;

 private:
  struct LocalStep {
    // What it does with the members' values, which decides whether it takes float8.
    enum Kind : uint8_t { kKeeps, kJoins, kComputes };

    Kind kind;
    std::function<Tensor(const Tensor&)> run;
  };

  static LocalStep Unchanged();
  DTensor Take(const LocalStep& step, const DTensor& x) const;

  DTensor Run(const DTensor& x, const LocalStep& forward, LocalStep backward) const;
  void ReduceInPlace(DTensor& x, Reduction reduction, int gradient_factor) const;
  Sizes SizesToCut(const DTensor& x, int dim, const Sizes& given) const;
  void CheckSizes(const Sizes& sizes) const;
  LocalStep Gathering(int dim, const Sizes& sizes) const;
  LocalStep Scattering(int dim, const Sizes& sizes) const;
  LocalStep Splitting(int dim, const Sizes& sizes) const;
  LocalStep Swapping(const Sizes& sent, const Sizes& received) const;
  LocalStep Summing() const;

  World* world_;
  std::vector<int> ranks_;
  int index_;
};

}  // namespace dtensor

#pragma GCC visibility pop
