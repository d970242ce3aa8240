#include <algorithm>

#include "dtensor/placement/internal/layout_json.h"
#include "dtensor/redistribute/plan_file.h"

namespace dtensor {
namespace {

void WriteSummary(const PlanSummary& summary, JsonWriter& json) {
  json.BeginObject(JsonWriter::kLinePerItem).Key("bytes_received").Integer(summary.bytes_received);
  json.Key("lower_bound");
  summary.lower_bound ? json.Integer(*summary.lower_bound) : json.Null();
  json.Key("cross_host_bytes").Integer(summary.cross_host_bytes);
  json.Key("max_rank_bytes_sent").Integer(summary.max_rank_bytes_sent);
  json.Key("max_rank_bytes_received").Integer(summary.max_rank_bytes_received);
  json.Key("staging_bytes").Integer(summary.staging_bytes);
  json.Key("estimated_seconds").Number(summary.estimated_seconds).End();
}

void WriteOptionsOf(const PlanOptions& options, JsonWriter& json) {
  json.BeginObject().Key("memory").Integer(options.memory_budget);
  if (options.hosts.ranks_per_host() > 0) {
    json.Key("ranks_per_host").Integer(options.hosts.ranks_per_host());
  }
  if (!options.hosts.list().empty()) json.Key("hosts").Integers(options.hosts.list());
  json.End();
}

void WriteTransfers(const Plan& plan, const Step& step, JsonWriter& json) {
  json.BeginList(JsonWriter::kLinePerItem);
  ForEachTransferOfStep(plan, step, [&](const Transfer& transfer) {
    json.BeginObject()
        .Key("from_rank")
        .Integer(transfer.from_rank)
        .Key("to_rank")
        .Integer(transfer.to_rank);
    WriteBox(transfer.box, json);
    if (transfer.reduces()) json.Key("reduce").String(ToString(*plan.from().layout().reduction()));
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
    WriteBox(transfer.box, json.BeginObject().Key("rank").Integer(transfer.to_rank));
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
    json.BeginObject().Key("op").String(ToString(step.op));
    if (!step.axes.empty()) json.Key("axes").Strings(step.axes);
    json.Key("bytes_received")
        .Integer(step.bytes_received)
        .Key("cross_host_bytes")
        .Integer(step.cross_host_bytes);
    if (options.rank && step.op == Step::Op::kAllToAllSingle) {
      const SplitSizes sizes = SplitSizesOf(share, step, *options.rank, world_size);
      json.Key("input_split_sizes")
          .Integers(sizes.input_split_sizes)
          .Key("output_split_sizes")
          .Integers(sizes.output_split_sizes);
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
  json.BeginObject(JsonWriter::kLinePerItem).Key("version").Integer(kVersion);
  WriteSummary(report.summary, json.Key("summary"));
  WriteOptionsOf(options, json.Key("options"));
  if (write_options.rank) json.Key("rank").Integer(*write_options.rank);
  if (!transforms.empty()) json.Key("transforms").Verbatim(transforms);
  json.Key("tensors").BeginList(JsonWriter::kLinePerItem);
  for (size_t i = 0; i < plans.size(); ++i) {
    const Plan& plan = plans[i];
    json.BeginObject(JsonWriter::kLinePerItem).Key("name").String(names[i]);
    json.Key("shape").Integers(plan.from().shape()).Key("dtype").String(ToString(plan.dtype()));
    WriteLayout(plan.from().layout(), json.Key("from"));
    WriteLayout(plan.to().layout(), json.Key("to"));
    if (plan.addend_count() > 1) json.Key("addends").Integer(plan.addend_count());
    if (plan.rounds() > 1) json.Key("rounds").Integer(plan.rounds());
    if (write_options.transfers) {
      WritePieces(plan.from(), json.Key("from_pieces"));
      WritePieces(plan.to(), json.Key("to_pieces"));
      if (plan.identity_fill()) {
        WriteValueRegions(
            plan, json.Key("identity_of").String(ToString(*plan.identity_fill())).Key("to_values"));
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
