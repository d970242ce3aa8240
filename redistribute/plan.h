#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "dtensor/mesh/hosts.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/redistribute/transfer.h"

namespace dtensor {

struct Pattern;
struct Problem;

#pragma GCC visibility push(default)

struct PlanOptions {
  static constexpr int64_t kSmallestMemoryBudget = 1 << 10;

  Hosts hosts = {};
  // What a rank may use beyond its source and its result. Half is for the plan's scratch memory,
  // and half for the backend's buffers.
  int64_t memory_budget = int64_t{256} << 20;
  // Whether a small collective between hosts may take a route with fewer messages. The tensors of a
  // batch share their messages, so it doesn't pay there.
  bool may_save_messages = true;
  // Internal. Past about this many overlaps of a source piece with a target piece, each travels
  // whole.
  int64_t most_sliced_overlaps = int64_t{1} << 19;
  // Internal. A reduction's result overwrites its addend, so each element has only one owner.
  bool is_in_place = false;
};

// How to turn one layout of a tensor into another. A pure function of its arguments: it needs no
// device and no running rank, and every rank computes the same one. Immutable and cheap to copy.
//
// On one host, with no Partial in the target, no plan receives fewer bytes. With several hosts,
// the bytes between hosts come first, unless it saves_messages.
class Plan {
 public:
  // Takes time and memory at most in proportion to the ranks.
  static absl::StatusOr<Plan> Create(DType dtype, BoundLayout from, BoundLayout to,
                                     const PlanOptions& options = {});
  // The same, for layouts that are not yet bound to the shape.
  static absl::StatusOr<Plan> Create(DimsView shape, DType dtype, const Layout& from,
                                     const Layout& to, const PlanOptions& options = {});

  const BoundLayout& from() const { return from_; }
  const BoundLayout& to() const { return to_; }
  DType dtype() const { return dtype_; }
  const PlanOptions& options() const { return options_; }
  // One more than the highest rank in either layout.
  int world_size() const;

  // Whether every rank keeps its local tensor as it is.
  bool is_identity() const;
  // Whether it takes such a route. An all-reduce then moves more than the fewest bytes.
  bool saves_messages() const;
  // How many addends each reduction combines; 1 if there is none.
  int addend_count() const;
  // If set, the elements of a result that no transfer writes hold this reduction's identity.
  std::optional<Reduction> identity_fill() const;

  // The plan runs in this many rounds, each with a part of every reduction, to fit the budget.
  int64_t rounds() const { return rounds_; }
  // An upper bound on a rank's scratch memory in one round.
  int64_t scratch_bytes_per_round() const;

  // The transfers that `rank` takes part in, those within it included, without visiting anyone
  // else's. Two ranks list the transfers between them in the same order.
  std::vector<Transfer> TransfersOf(int rank) const;
  std::vector<Transfer> TransfersOf(int rank, int64_t round) const;
  // The same, one at a time, which is quicker than a list of them.
  void ForEachTransferOf(int rank, int64_t round,
                         absl::FunctionRef<void(const Transfer&)> visit) const;
  // Every rank's, as if in one round. There may be as many as the ranks squared.
  void ForEachTransfer(absl::FunctionRef<void(const Transfer&)> visit) const;

  // Internal.
  const Pattern& pattern() const;
  const Problem& problem() const;
  bool takes_grid() const;

 private:
  struct Shared;

  Plan(BoundLayout from, BoundLayout to, DType dtype, const PlanOptions& options);

  // Of every reduction, and of its way onward, it lists only the part for this round.
  void VisitShare(int rank, int64_t round, int64_t rounds,
                  absl::FunctionRef<void(const Transfer&)> visit) const;
  void RouteShare(int rank, int64_t round, int64_t rounds,
                  absl::FunctionRef<void(const Transfer&)> visit) const;
  int64_t scratch_bound() const;

  BoundLayout from_;
  BoundLayout to_;
  DType dtype_;
  PlanOptions options_;
  std::shared_ptr<Shared> shared_;
  int64_t rounds_;
};

// Internal. Checks what depends on the dtype: that the size doesn't overflow, and that a Partial is
// defined.
absl::Status CheckDType(const BoundLayout& layout, DType dtype);

#pragma GCC visibility pop

}  // namespace dtensor
