#include "dtensor/testing/plan_checker.h"

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "dtensor/redistribute/internal/pattern.h"
#include "dtensor/redistribute/plan_report.h"
#include "dtensor/tensor/error.h"
#include "dtensor/testing/dense_reference.h"

namespace dtensor::testing {
namespace {

// One bit for each addend that a value includes. Meshes in tests have at most 64 ranks.
using Addends = uint64_t;
using Key = std::tuple<Stage, int, int, Place, Place, int64_t>;

template <typename... Parts>
void Require(bool holds, const Parts&... parts) {
  if (!holds) throw std::logic_error(absl::StrCat(parts...));
}

int64_t Largest(const std::map<int, int64_t>& by_rank) {
  int64_t largest = 0;
  for (const auto& [rank, amount] : by_rank) largest = std::max(largest, amount);
  return largest;
}

class Checker {
 public:
  Checker(const Move& move, DType dtype, const PlanOptions& options)
      : move_(move),
        hosts_(options.hosts),
        from_(move.from, move.shape),
        to_(move.to, move.shape),
        plan_(OrThrow(Plan::Create(move.shape, dtype, move.from, move.to, options))),
        report_(OrThrow(PlanReport::Create({plan_}))) {
    plan_.ForEachTransfer([&](const Transfer& transfer) { transfers_.push_back(transfer); });
  }

  void Check() {
    Play();
    CheckResult();
    CheckSummary();
    CheckShares();
    CheckHosts();
    for (const Step& step : report_.steps[0]) CheckStep(step);
  }

 private:
  std::vector<Addends>& At(int rank, Place place) {
    return state_.try_emplace({rank, place}, from_.num_elements).first->second;
  }
  // Whether the reduction of some addends may not fit the dtype, though that of all does.
  bool may_overflow() const {
    return plan_.dtype() == DType::kF16 && move_.from.reduction() != Reduction::kMax &&
           move_.from.reduction() != Reduction::kMin;
  }
  std::vector<int64_t> Elements(const Transfer& transfer) const {
    return ElementsOf(transfer.box, move_.shape);
  }

  void Play() {
    for (const auto& [rank, shard] : from_.by_rank) {
      for (const int64_t element : shard.elements) {
        At(rank, Place::kSource)[element] = Addends{1} << shard.addend;
      }
    }
    std::set<Stage> stages;
    for (const Transfer& transfer : transfers_) stages.insert(transfer.stage);
    for (const Stage stage : stages) {
      const auto before = state_;
      for (const Transfer& transfer : transfers_) {
        if (transfer.stage != stage) continue;
        const auto source = before.find({transfer.from_rank, transfer.from_place});
        for (const int64_t element : Elements(transfer)) {
          Require(source != before.end() && source->second[element] != 0, "rank ",
                  transfer.from_rank, " sends what it lacks");
          Require(!may_overflow() || !transfer.reduces() || transfer.from_place == Place::kSource,
                  "a partial result is stored in f16");
          Addends& value = At(transfer.to_rank, transfer.to_place)[element];
          Require((transfer.reduces() ? value & source->second[element] : value) == 0, "rank ",
                  transfer.to_rank, " gets something twice");
          value |= source->second[element];
        }
      }
    }
  }

  void CheckResult() {
    const Addends all = ~Addends{0} >> (64 - from_.addends);
    std::vector<std::map<int, Addends>> by_target_addend(from_.num_elements);
    for (const auto& [rank, shard] : to_.by_rank) {
      const std::vector<Addends>& values = At(rank, Place::kTarget);
      for (const int64_t element : shard.elements) {
        Require(
            by_target_addend[element].try_emplace(shard.addend, values[element]).first->second ==
                values[element],
            "replicas differ");
        Require(values[element] != 0 || plan_.identity_fill().has_value(), "rank ", rank,
                " has a hole");
      }
      Require(std::ranges::count_if(values, [](Addends value) { return value != 0; }) <=
                  std::ssize(shard.elements),
              "rank ", rank, " gets too much");
    }
    const Reduction reduction = move_.to.reduction().value_or(Reduction::kSum);
    for (const auto& addends : by_target_addend) {
      Addends total = 0;
      for (const auto& [addend, value] : addends) {
        Require(
            (total & value) == 0 || (reduction != Reduction::kSum && reduction != Reduction::kProd),
            "an addend counts twice");
        Require(value == 0 || value == all || reduction == move_.from.reduction(),
                "addends are kept under another reduction");
        total |= value;
      }
      Require(total == all, "an addend is lost");
    }
  }

  void CheckSummary() const {
    std::map<int, int64_t> sent;
    std::map<int, int64_t> received;
    std::map<int, int64_t> scratch;
    int64_t total = 0;
    int64_t crossing = 0;
    for (const Transfer& transfer : transfers_) {
      const int64_t bytes = transfer.box.volume() * SizeOf(plan_.dtype());
      const bool stays = transfer.from_rank == transfer.to_rank;
      if (transfer.to_place == Place::kScratch && (stays || !transfer.reduces()))
        scratch[transfer.to_rank] += bytes;
      if (stays) continue;
      sent[transfer.from_rank] += bytes;
      received[transfer.to_rank] += bytes;
      total += bytes;
      if (hosts_.HostOf(transfer.from_rank) != hosts_.HostOf(transfer.to_rank)) crossing += bytes;
    }
    const PlanSummary& summary = report_.summary;
    Require(summary.bytes_received == total && summary.cross_host_bytes == crossing,
            "the summary's totals are wrong");
    Require(summary.max_rank_bytes_sent == Largest(sent) &&
                summary.max_rank_bytes_received == Largest(received),
            "the summary's busiest ranks are wrong");
    Require(summary.staging_bytes == (Largest(scratch) + plan_.rounds() - 1) / plan_.rounds(),
            "staging_bytes is wrong");
    Require(summary.staging_bytes <= plan_.scratch_bytes_per_round(),
            "scratch memory passes its bound");
    Require(summary.lower_bound.has_value() == !move_.to.reduction().has_value(),
            "only a Partial target has no bound");
    if (!summary.lower_bound) return;
    Require(*summary.lower_bound == BruteForceBound(from_, to_) * SizeOf(plan_.dtype()),
            "the bound is wrong");
    const bool has_hosts = hosts_.ranks_per_host() > 1 || !hosts_.list().empty();
    if (plan_.saves_messages() && plan_.pattern().is_all_to_all) {
      return Require(total >= *summary.lower_bound && total <= 2 * *summary.lower_bound,
                     "an element takes more than two steps");
    }
    Require(plan_.saves_messages() && !plan_.pattern().all_reduced.empty()
                ? total > *summary.lower_bound && crossing > 0
                : total == *summary.lower_bound || (has_hosts && from_.addends > 1),
            "it receives ", total, ", and the bound is ", *summary.lower_bound);
  }

  void CheckShares() const {
    const auto add = [&](std::vector<Key>& keys, const Transfer& transfer) {
      for (const int64_t element : Elements(transfer)) {
        keys.emplace_back(transfer.stage, transfer.from_rank, transfer.to_rank, transfer.from_place,
                          transfer.to_place, element);
      }
    };
    std::map<int, std::vector<Key>> expected;
    for (const Transfer& transfer : transfers_) {
      add(expected[transfer.from_rank], transfer);
      if (transfer.to_rank != transfer.from_rank) add(expected[transfer.to_rank], transfer);
    }
    for (int rank = 0; rank <= plan_.world_size(); ++rank) {
      if (!hosts_.Covers(rank)) continue;
      std::vector<Key> share;
      for (const Transfer& transfer : plan_.TransfersOf(rank)) add(share, transfer);
      Require(share == expected[rank], "the share of rank ", rank, " differs from the whole plan");
      if (plan_.rounds() == 1) continue;
      std::vector<Key> in_rounds;
      for (int64_t round = 0; round < plan_.rounds(); ++round) {
        for (const Transfer& transfer : plan_.TransfersOf(rank, round)) add(in_rounds, transfer);
      }
      std::ranges::sort(share);
      std::ranges::sort(in_rounds);
      Require(share == in_rounds, "the rounds of rank ", rank, " differ from its share");
    }
  }

  void CheckHosts() const {
    // (host, element): addends that the host has, and finished values that entered it.
    std::map<std::pair<int, int64_t>, Addends> has;
    for (const auto& [rank, shard] : from_.by_rank) {
      for (const int64_t element : shard.elements) {
        has[{hosts_.HostOf(rank), element}] |= Addends{1} << shard.addend;
      }
    }
    if (plan_.addend_count() != from_.addends || plan_.identity_fill()) {
      return;
    }  // Lanes and addends are served apart.
    std::set<std::pair<int, int64_t>> entered;
    std::set<std::pair<int, int64_t>> left_unfinished;
    for (const Transfer& transfer : transfers_) {
      const int from_host = hosts_.HostOf(transfer.from_rank);
      const int to_host = hosts_.HostOf(transfer.to_rank);
      if (from_host == to_host) continue;
      for (const int64_t element : Elements(transfer)) {
        Require(has[{to_host, element}] != ~Addends{0} >> (64 - from_.addends),
                "an element enters host ", to_host, ", which has it");
        if (!transfer.reduces()) {
          Require(entered.insert({to_host, element}).second, "an element enters host ", to_host,
                  " twice");
        }
        if (transfer.reduces() && from_.addends > 2 && !may_overflow() && !plan_.saves_messages()) {
          Require(left_unfinished.insert({from_host, element}).second,
                  "addends leave a host unreduced");
        }
      }
    }
  }

  // The step stays within its axes, and a named collective has every member send the same to all.
  void CheckStep(const Step& step) const {
    int64_t bytes = 0;
    std::map<std::pair<int, int>, std::vector<int64_t>> between;
    ForEachTransferOfStep(plan_, step, [&](const Transfer& transfer) {
      bytes += transfer.box.volume() * SizeOf(plan_.dtype());
      for (const int64_t element : Elements(transfer)) {
        between[{transfer.from_rank, transfer.to_rank}].push_back(element);
      }
    });
    Require(bytes == step.bytes_received && (bytes == 0) == (step.op == Step::Op::kLocal),
            "a step's bytes are wrong");
    if (step.axes.empty() || !hosts_.list().empty()) return;
    const bool names_source_axes =
        move_.from.mesh().SameArrangement(move_.to.mesh()) || step.op != Step::Op::kAllToAllSingle;
    // An addend on this host is taken before its replica in this row of the mesh.
    const bool may_change_rows =
        step.first_stage < Stage::kFirstCopy && hosts_.ranks_per_host() > 1;
    for (const auto& [pair, elements] : between) {
      const absl::StatusOr<std::vector<int>> group = move_.from.mesh().Group(step.axes, pair.first);
      if (!names_source_axes || may_change_rows) continue;
      Require(group.ok() && std::ranges::count(*group, pair.second) == 1, ToString(step.op),
              " leaves axes ", absl::StrJoin(step.axes, ","));
      for (const int member : *group) {
        if (step.op != Step::Op::kAllGather || member == pair.first) continue;
        const auto other = between.find({pair.first, member});
        Require(other != between.end() && other->second == elements,
                "a step named all_gather is none");
      }
    }
  }

  const Move& move_;
  const Hosts hosts_;
  const DenseLayout from_;
  const DenseLayout to_;
  const Plan plan_;
  const PlanReport report_;
  std::vector<Transfer> transfers_;
  std::map<std::pair<int, Place>, std::vector<Addends>> state_;
};

}  // namespace

::testing::AssertionResult PlansCorrectly(const Move& move, const PlanOptions& options) {
  DType dtype = DType::kBF16;
  try {
    Checker(move, dtype, options).Check();
    const bool has_hosts = options.hosts.ranks_per_host() > 1 || !options.hosts.list().empty();
    if (has_hosts && move.from.addend_count() > 2) {
      dtype = DType::kF16;
      Checker(move, dtype, options).Check();
    }
    // Only wide types are reduced on a grid of hosts.
    if (options.hosts.ranks_per_host() == 1 && move.from.addend_count() > 3) {
      dtype = DType::kF32;
      Checker(move, dtype, options).Check();
    }
    return ::testing::AssertionSuccess();
  } catch (const std::exception& error) {
    return ::testing::AssertionFailure()
           << error.what() << ": " << move.ToString() << " --dtype " << ToString(dtype)
           << " --ranks-per-host " << options.hosts.ranks_per_host() << " hosts ["
           << absl::StrJoin(options.hosts.list(), ",") << "]";
  }
}

}  // namespace dtensor::testing
