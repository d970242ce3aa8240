#include "dtensor/redistribute/plan.h"

#include <algorithm>
#include <mutex>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/redistribute/internal/native_share.h"
#include "dtensor/redistribute/internal/problem.h"

namespace dtensor {

struct Plan::Shared {
  Shared(const BoundLayout& from, const BoundLayout& to, DType dtype, const PlanOptions& options)
      : pattern(Pattern::Of(from, to)),
        hosts(from, to, options.hosts),
        native(NativeShare::Of(from, to, pattern, hosts, dtype, options)) {}

  const Pattern pattern;
  const RoutedHosts hosts;
  const std::optional<NativeShare> native;
  // A native collective seldom needs it.
  std::once_flag has_problem;
  std::optional<Problem> problem;
};

absl::Status CheckDType(const BoundLayout& layout, DType dtype) {
  DT_RETURN_IF_ERROR(CheckShape(layout.shape(), dtype));
  return CheckReduction(layout.layout().reduction().value_or(Reduction::kSum), dtype);
}

absl::StatusOr<Plan> Plan::Create(DType dtype, BoundLayout from, BoundLayout to,
                                  const PlanOptions& options) {
  if (from.shape() != to.shape()) {
    return Invalid("the source has shape ", ShapeToString(from.shape()), " and the target ",
                   ShapeToString(to.shape()), "; they must be equal");
  }
  DT_RETURN_IF_ERROR(CheckDType(from, dtype));
  DT_RETURN_IF_ERROR(CheckDType(to, dtype));
  if (options.memory_budget < PlanOptions::kSmallestMemoryBudget) {
    return Invalid("a memory budget of ", FormatBytes(options.memory_budget),
                   " is too small; give at least ",
                   FormatBytes(PlanOptions::kSmallestMemoryBudget));
  }
  const int ranks = from.layout().mesh().size() + to.layout().mesh().size();
  if (int64_t bytes = 0;
      __builtin_mul_overflow(NumElements(from.shape()) * SizeOf(dtype), 2 * ranks, &bytes)) {
    return Invalid("moving shape ", ShapeToString(from.shape()),
                   " among these ranks overflows a 64-bit count of bytes; use smaller sizes");
  }
  for (const BoundLayout* layout : {&from, &to}) {
    if (const int highest = std::ranges::max(layout->layout().ranks());
        !options.hosts.Covers(highest)) {
      return Invalid("rank ", highest, " is on no host; list a host for every rank");
    }
  }
  Plan plan(std::move(from), std::move(to), dtype, options);
  // A rank keeps a description of every round, which must not outgrow the budget itself.
  constexpr int64_t kBudgetBytesPerRound = 8 << 10;
  if (plan.rounds() > std::max<int64_t>(4096, options.memory_budget / kBudgetBytesPerRound)) {
    return Invalid("a memory budget of ", FormatBytes(options.memory_budget), " would take ",
                   plan.rounds(), " rounds for shape ", ShapeToString(plan.from().shape()),
                   "; give a larger one");
  }
  return plan;
}

absl::StatusOr<Plan> Plan::Create(DimsView shape, DType dtype, const Layout& from, const Layout& to,
                                  const PlanOptions& options) {
  DT_RETURN_IF_ERROR(CheckShape(shape, dtype));
  DT_ASSIGN_OR_RETURN(BoundLayout bound_from,
                      WithContext(BoundLayout::Create(from, shape), "the source layout"));
  DT_ASSIGN_OR_RETURN(BoundLayout bound_to,
                      WithContext(BoundLayout::Create(to, shape), "the target layout"));
  return Create(dtype, std::move(bound_from), std::move(bound_to), options);
}

Plan::Plan(BoundLayout from, BoundLayout to, DType dtype, const PlanOptions& options)
    : from_(std::move(from)),
      to_(std::move(to)),
      dtype_(dtype),
      options_(options),
      shared_(std::make_shared<Shared>(from_, to_, dtype, options)),
      rounds_(std::max<int64_t>(
          1, CeilDiv(scratch_bound() * SizeOf(dtype), options.memory_budget / 2))) {}

const Pattern& Plan::pattern() const { return shared_->pattern; }

const Problem& Plan::problem() const {
  std::call_once(shared_->has_problem, [&] {
    shared_->problem.emplace(from_, to_, pattern(), shared_->hosts, dtype_, options_);
  });
  return *shared_->problem;
}

int Plan::world_size() const {
  return 1 +
         std::max(std::ranges::max(from_.layout().ranks()), std::ranges::max(to_.layout().ranks()));
}

bool Plan::is_identity() const { return pattern().is_identity; }

bool Plan::saves_messages() const {
  return !shared_->native && problem().short_route.kind != ShortRoute::kNone;
}

bool Plan::takes_grid() const {
  return !shared_->native && problem().short_route.kind == ShortRoute::kGrid;
}

int Plan::addend_count() const {
  return shared_->native ? shared_->native->addend_count : problem().source.addend_count();
}

std::optional<Reduction> Plan::identity_fill() const {
  return shared_->native ? std::nullopt : problem().identity_fill;
}

int64_t Plan::scratch_bound() const {
  return shared_->native ? shared_->native->scratch_bound : problem().scratch_bound;
}

int64_t Plan::scratch_bytes_per_round() const {
  return CeilDiv(scratch_bound(), rounds_) * SizeOf(dtype_);
}

void Plan::VisitShare(int rank, int64_t round, int64_t rounds,
                      absl::FunctionRef<void(const Transfer&)> visit) const {
  if (rounds == 1 && shared_->native && shared_->native->Visit(*this, rank, visit)) return;
  RouteShare(rank, round, rounds, visit);
}

std::vector<Transfer> Plan::TransfersOf(int rank) const {
  std::vector<Transfer> transfers;
  VisitShare(rank, 0, 1, [&](const Transfer& transfer) { transfers.push_back(transfer); });
  return transfers;
}

std::vector<Transfer> Plan::TransfersOf(int rank, int64_t round) const {
  std::vector<Transfer> transfers;
  ForEachTransferOf(rank, round, [&](const Transfer& transfer) { transfers.push_back(transfer); });
  return transfers;
}

void Plan::ForEachTransferOf(int rank, int64_t round,
                             absl::FunctionRef<void(const Transfer&)> visit) const {
  VisitShare(rank, round, rounds_, visit);
}

}  // namespace dtensor
