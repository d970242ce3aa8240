#include "dtensor/redistribute/internal/listed_plan.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/placement/internal/layout_json.h"
#include "dtensor/redistribute/internal/plan_validator.h"
#include "dtensor/redistribute/internal/problem.h"
#include "dtensor/redistribute/plan_report.h"

namespace dtensor {
namespace {

absl::StatusOr<int> ReadRank(const JsonValue& json, const Plan& plan) {
  DT_ASSIGN_OR_RETURN(const int rank, json.AsInt());
  if (plan.from().layout().mesh().Contains(rank) || plan.to().layout().mesh().Contains(rank)) {
    return rank;
  }
  return json.Fail(
      absl::StrCat("rank ", rank, " is out of range; use a rank of the source or target layout"));
}

absl::StatusOr<Box> ReadBoxOf(const JsonValue& json, const Plan& plan) {
  DT_ASSIGN_OR_RETURN(Box box, ReadBox(json));
  if (box.FitsIn(plan.from().shape())) return box;
  return json.Fail("the box is out of range; keep its offsets and sizes inside shape " +
                   ShapeToString(plan.from().shape()));
}

absl::Status CheckPieces(const JsonValue& json, const BoundLayout& layout, const Plan& plan) {
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> ranks, json.AsList());
  std::vector<int> listed;
  for (const JsonValue& entry : ranks) {
    DT_RETURN_IF_ERROR(entry.CheckKeys({"rank", "local_shape", "addend", "pieces"}));
    DT_ASSIGN_OR_RETURN(const int rank, ReadRank(entry["rank"], plan));
    DT_ASSIGN_OR_RETURN(const Shape local_shape, ReadShape(entry["local_shape"]));
    DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, entry["pieces"].AsList());
    std::vector<Piece> pieces;
    for (const JsonValue& item : items) {
      DT_RETURN_IF_ERROR(item.CheckKeys({"offsets", "sizes", "local_offsets"}));
      DT_ASSIGN_OR_RETURN(Box box, ReadBox(item));
      DT_ASSIGN_OR_RETURN(Dims local_offsets, ReadDims(item["local_offsets"]));
      pieces.push_back({std::move(box), std::move(local_offsets)});
    }
    if (pieces != layout.Pieces(rank) || local_shape != layout.LocalShape(rank)) {
      return entry.Fail(absl::StrCat("these are not the pieces that the layout gives rank ", rank,
                                     "; plan again"));
    }
    listed.push_back(rank);
  }
  std::vector<int> expected = layout.layout().ranks();
  std::ranges::sort(listed);
  std::ranges::sort(expected);
  return listed == expected ? absl::OkStatus()
                            : json.Fail("it doesn't list each rank of the layout once; plan again");
}

absl::StatusOr<Step::Op> ReadOp(const JsonValue& json) {
  DT_ASSIGN_OR_RETURN(const std::string name, json.AsString());
  for (int op = 0; op <= static_cast<int>(Step::Op::kAllToAllSingle); ++op) {
    if (ToString(static_cast<Step::Op>(op)) == name) return static_cast<Step::Op>(op);
  }
  return json.Fail("unknown op " + Quoted(name) +
                   "; use local, all_gather, reduce_scatter, all_reduce or all_to_all_single");
}

absl::StatusOr<ListedTransfer> ReadTransfer(const JsonValue& json, const Plan& plan) {
  DT_RETURN_IF_ERROR(json.CheckKeys({"from_rank", "to_rank", "offsets", "sizes", "reduce"}));
  ListedTransfer transfer{};
  DT_ASSIGN_OR_RETURN(transfer.from_rank, ReadRank(json["from_rank"], plan));
  DT_ASSIGN_OR_RETURN(transfer.to_rank, ReadRank(json["to_rank"], plan));
  DT_ASSIGN_OR_RETURN(transfer.box, ReadBoxOf(json, plan));
  if (const auto reduce = json.Find("reduce")) {
    DT_ASSIGN_OR_RETURN(const std::string name, reduce->AsString());
    DT_ASSIGN_OR_RETURN(const Reduction reduction, reduce->Locate(ParseReduction(name)));
    if (reduction != plan.from().layout().reduction()) {
      return reduce->Fail("the source layout has no such Partial; plan again");
    }
    transfer.reduces = true;
  }
  return transfer;
}

// The transfers that read one state: those of a step, or either half of an all-reduce.
struct Wave {
  std::vector<ListedTransfer> transfers;
  std::vector<JsonValue> sources;
};

// Nothing if no step lists its transfers.
absl::StatusOr<std::optional<std::vector<Wave>>> ReadWaves(const JsonValue& json, const Plan& plan,
                                                           int world_size) {
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> steps, json.AsList());
  std::optional<std::vector<Wave>> waves;
  for (const JsonValue& step : steps) {
    DT_RETURN_IF_ERROR(step.CheckKeys({"op", "axes", "bytes_received", "cross_host_bytes",
                                       "input_split_sizes", "output_split_sizes", "transfers"}));
    DT_ASSIGN_OR_RETURN(const Step::Op op, ReadOp(step["op"]));
    for (const char* key : {"input_split_sizes", "output_split_sizes"}) {
      if (!step.Find(key)) continue;
      DT_ASSIGN_OR_RETURN(const Dims sizes, ReadDims(step[key]));
      if (std::ssize(sizes) != world_size || std::ranges::min(sizes) < 0) {
        return step[key].Fail(absl::StrCat("this is not one count for each of the ", world_size,
                                           " ranks; plan again"));
      }
    }
    if (!step.Find("transfers")) continue;
    DT_ASSIGN_OR_RETURN(std::vector<JsonValue> items, step["transfers"].AsList());
    Wave halves[2];
    for (JsonValue& item : items) {
      DT_ASSIGN_OR_RETURN(ListedTransfer transfer, ReadTransfer(item, plan));
      if (op == Step::Op::kLocal ||
          (op != Step::Op::kAllReduce && transfer.reduces != (op == Step::Op::kReduceScatter))) {
        return item.Fail(
            absl::StrCat("a ", ToString(op), " step has no such transfer; plan again"));
      }
      Wave& wave = halves[op == Step::Op::kAllReduce && !transfer.reduces ? 1 : 0];
      wave.transfers.push_back(std::move(transfer));
      wave.sources.push_back(std::move(item));
    }
    if (!waves) waves.emplace();
    for (Wave& wave : halves) {
      if (!wave.transfers.empty()) waves->push_back(std::move(wave));
    }
  }
  return waves;
}

bool AreThePlansOwn(const std::vector<Wave>& waves, const Plan& plan) {
  std::map<Stage, std::vector<ListedTransfer>> stages;
  plan.ForEachTransfer([&](const Transfer& transfer) {
    if (transfer.from_rank == transfer.to_rank) return;
    stages[transfer.stage].push_back(
        {transfer.from_rank, transfer.to_rank, transfer.box, transfer.reduces()});
  });
  return std::ranges::equal(waves, std::views::values(stages), {}, &Wave::transfers);
}

absl::Status CheckValueRegions(const JsonValue& tensor, const Plan& plan,
                               const PlanValidator* validator) {
  const Reduction reduction = *plan.identity_fill();
  DT_ASSIGN_OR_RETURN(const std::string name, tensor["identity_of"].AsString());
  if (name != ToString(reduction))
    return tensor["identity_of"].Fail(
        absl::StrCat("the target's reduction is ", ToString(reduction), "; plan again"));
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, tensor["to_values"].AsList());
  // One addend of the target has each value. For max and min, more may.
  int64_t missing = 0;
  for (const int rank : plan.to().layout().ranks())
    missing += NumElements(plan.to().LocalShape(rank));
  missing /= plan.problem().target.addend_count();
  for (const JsonValue& item : items) {
    DT_RETURN_IF_ERROR(item.CheckKeys({"rank", "offsets", "sizes"}));
    DT_ASSIGN_OR_RETURN(const int rank, ReadRank(item["rank"], plan));
    DT_ASSIGN_OR_RETURN(const Box box, ReadBoxOf(item, plan));
    if (validator != nullptr) DT_RETURN_IF_ERROR(item.Locate(validator->CheckFinished(rank, box)));
    missing = std::max<int64_t>(missing - box.volume(), -1);
  }
  if (missing == 0 ||
      (missing < 0 && (reduction == Reduction::kMax || reduction == Reduction::kMin)))
    return absl::OkStatus();
  return tensor["to_values"].Fail(missing > 0 ? "the boxes leave a hole; plan again"
                                              : "the boxes overlap; plan again");
}

}  // namespace

absl::StatusOr<bool> CheckListedPlan(const JsonValue& tensor, const Plan& plan, int world_size) {
  if (const auto addends = tensor.Find("addends");
      addends && addends->AsInt().value_or(0) != plan.addend_count()) {
    return addends->Fail(absl::StrCat("the layouts reduce ", Counted(plan.addend_count(), "addend"),
                                      "; plan again"));
  }
  if (const auto pieces = tensor.Find("from_pieces")) {
    DT_RETURN_IF_ERROR(CheckPieces(*pieces, plan.from(), plan));
  }
  if (const auto pieces = tensor.Find("to_pieces")) {
    DT_RETURN_IF_ERROR(CheckPieces(*pieces, plan.to(), plan));
  }
  // Pieces promise transfers.
  const bool is_detailed = tensor.Find("from_pieces") || tensor.Find("to_pieces");
  if (!tensor.Find("steps") && !is_detailed) return true;
  DT_ASSIGN_OR_RETURN(auto waves, ReadWaves(tensor["steps"], plan, world_size));
  if (!waves && !is_detailed) return true;
  if (!waves) waves.emplace();
  // The validator is quadratic in a rank's transfers, so it is kept for files that need it.
  if (AreThePlansOwn(*waves, plan)) {
    if (plan.identity_fill()) {
      DT_RETURN_IF_ERROR(CheckValueRegions(tensor, plan, nullptr));
    }
    return true;
  }
  PlanValidator validator(plan);
  for (const Wave& wave : *waves) {
    validator.BeginWave();
    for (size_t i = 0; i < wave.transfers.size(); ++i) {
      DT_RETURN_IF_ERROR(wave.sources[i].Locate(validator.Apply(wave.transfers[i])));
    }
  }
  if (plan.identity_fill()) {
    DT_RETURN_IF_ERROR(CheckValueRegions(tensor, plan, &validator));
    return false;
  }
  for (const int rank : plan.to().layout().ranks()) {
    for (const Piece& piece : plan.to().Pieces(rank)) {
      DT_RETURN_IF_ERROR(tensor.Locate(validator.CheckFinished(rank, piece.box)));
    }
  }
  return false;
}

}  // namespace dtensor
