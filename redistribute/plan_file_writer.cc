#include <algorithm>

#include "dtensor/placement/internal/layout_json.h"
#include "dtensor/redistribute/plan_file.h"

namespace dtensor {
namespace {

void WriteSummary(const PlanSummary& summary, JsonWriter& json) {
  json.BeginObject(JsonWriter::kLinePerItem).Field("bytes_received", summary.bytes_received);
  json.Key("lower_bound");
  summary.lower_bound ? json.Integer(*summary.lower_bound) : json.Null();
  json.Field("cross_host_bytes", summary.cross_host_bytes);
  json.Field("max_rank_bytes_sent", summary.max_rank_bytes_sent);
  json.Field("max_rank_bytes_received", summary.max_rank_bytes_received);
  json.Field("staging_bytes", summary.staging_bytes);
  json.Field("estimated_seconds", summary.estimated_seconds).End();
}

void WriteOptionsOf(const PlanOptions& options, JsonWriter& json) {
  json.BeginObject().Field("memory", options.memory_budget);
  if (options.hosts.ranks_per_host() > 0) {
    json.Field("ranks_per_host", options.hosts.ranks_per_host());
  }
  if (!options.hosts.list().empty()) json.Field("hosts", options.hosts.list());
  json.End();
}

void WriteTransfers(const Plan& plan, const Step& step, JsonWriter& json) {
  json.BeginList(JsonWriter::kLinePerItem);
  ForEachTransferOfStep(plan, step, [&](const Transfer& transfer) {
    json.BeginObject().Field("from_rank", transfer.from_rank).Field("to_rank", transfer.to_rank);
    WriteBox(transfer.box, json);
    if (transfer.reduces()) json.Field("reduce", ToString(*plan.from().layout().reduction()));
    json.End();
  });
  json.End();
}

// The parts of a Partial target that get a value. The rest holds the reduction's identity.
void WriteValueRegions(const Plan& plan, JsonWriter& json) {
  json.BeginList(JsonWriter::kLinePerItem);
  plan.ForEachTransfer([&](const Transfer& transfer) {
    // A reduction is listed once, by its owner's own addend.
    if (transfer.to_place != Place::kTarget ||
        (transfer.reduces() && transfer.from_rank != transfer.to_rank)) {
      return;
    }
    WriteBox(transfer.box, json.BeginObject().Field("rank", transfer.to_rank));
    json.End();
  });
  json.End();
}

void WriteSteps(const Plan& plan, const std::vector<Step>& steps,
                const PlanFile::WriteOptions& options, int world_size, JsonWriter& json) {
  const std::vector<Transfer> share =
      options.rank ? plan.TransfersOf(*options.rank) : std::vector<Transfer>();
  json.BeginList(JsonWriter::kLinePerItem);
  for (const Step& step : steps) {
    json.BeginObject().Field("op", ToString(step.op));
    if (!step.axes.empty()) json.Field("axes", step.axes);
    json.Field("bytes_received", step.bytes_received)
        .Field("cross_host_bytes", step.cross_host_bytes);
    if (options.rank && step.op == Step::Op::kAllToAllSingle) {
      const SplitSizes sizes = SplitSizesOf(share, step, *options.rank, world_size);
      json.Field("input_split_sizes", sizes.input_split_sizes)
          .Field("output_split_sizes", sizes.output_split_sizes);
    }
    if (options.transfers) WriteTransfers(plan, step, json.Key("transfers"));
    json.End();
  }
  json.End();
}

}  // namespace

void PlanFile::Write(const PlanReport& report, const WriteOptions& write_options,
                     std::ostream& out) const {
  const int ranks = write_options.rank ? world_size() : 0;
  JsonWriter json(out);
  json.BeginObject(JsonWriter::kLinePerItem).Field("version", kVersion);
  WriteSummary(report.summary, json.Key("summary"));
  WriteOptionsOf(options, json.Key("options"));
  if (write_options.rank) json.Field("rank", *write_options.rank);
  if (!transforms.empty()) json.Key("transforms").Verbatim(transforms);
  json.Key("tensors").BeginList(JsonWriter::kLinePerItem);
  for (size_t i = 0; i < plans.size(); ++i) {
    const Plan& plan = plans[i];
    json.BeginObject(JsonWriter::kLinePerItem).Field("name", names[i]);
    json.Field("shape", plan.from().shape()).Field("dtype", ToString(plan.dtype()));
    WriteLayout(plan.from().layout(), json.Key("from"));
    WriteLayout(plan.to().layout(), json.Key("to"));
    if (plan.addend_count() > 1) json.Field("addends", plan.addend_count());
    if (plan.saves_messages()) json.Field("saves_messages", true);
    if (plan.rounds() > 1) json.Field("rounds", plan.rounds());
    if (write_options.transfers) {
      WritePieces(plan.from(), json.Key("from_pieces"));
      WritePieces(plan.to(), json.Key("to_pieces"));
      if (plan.identity_fill()) {
        WriteValueRegions(
            plan, json.Field("identity_of", ToString(*plan.identity_fill())).Key("to_values"));
      }
    }
    WriteSteps(plan, report.steps[i], write_options, ranks, json.Key("steps"));
    json.End();
  }
  json.End().End().Finish();
}

int PlanFile::world_size() const {
  int size = 1;
  for (const Plan& plan : plans) size = std::max(size, plan.world_size());
  return size;
}

}  // namespace dtensor
