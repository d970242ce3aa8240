#include "dtensor/cli/link_plan.h"

#include <ostream>

#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/cli/workload.h"
#include "dtensor/sync/link_summary.h"

namespace dtensor::cli {
namespace {

absl::StatusOr<LinkAssumptions> ReadAssumptions(const Arguments& arguments,
                                                const CostModel& costs) {
  LinkAssumptions assumptions{.costs = costs};
  if (arguments.ranks_per_host) {
    DT_ASSIGN_OR_RETURN(assumptions.ranks_per_host,
                        ParseInteger(*arguments.ranks_per_host, "--ranks-per-host"));
  }
  if (arguments.rank) {
    DT_ASSIGN_OR_RETURN(assumptions.rank,
                        ParseInRange("--rank", *arguments.rank, 0, kMaxRanks - 1));
  }
  return assumptions;
}

void WriteLinkJson(const LinkSummary& summary, std::ostream& out) {
  JsonWriter json(out);
  json.BeginObject(JsonWriter::kLinePerItem);
  json.Field("snapshot_bytes", summary.snapshot_bytes);
  json.Field("bytes_held", summary.bytes_held);
  json.Field("bytes_from_publisher", summary.bytes_from_publisher);
  json.Field("bytes_relayed", summary.bytes_relayed);
  json.Field("max_rank_bytes_sent", summary.max_rank_bytes_sent);
  json.Field("max_rank_bytes_received", summary.max_rank_bytes_received);
  json.Field("publish_seconds", summary.publish_seconds);
  json.Field("pull_seconds", summary.pull_seconds);
  json.End().Finish();
}

void PrintLink(const LinkSummary& summary, std::ostream& out) {
  PrintLine("snapshot", FormatBytes(summary.snapshot_bytes) + " on the trainer's fullest rank",
            out);
  PrintLine("server holds", FormatBytes(summary.bytes_held), out);
  PrintLine("from trainer", FormatBytes(summary.bytes_from_publisher), out);
  if (summary.bytes_relayed > 0)
    PrintLine("from replicas", FormatBytes(summary.bytes_relayed), out);
  PrintLine("busiest rank",
            absl::StrCat("sends ", FormatBytes(summary.max_rank_bytes_sent), ", receives ",
                         FormatBytes(summary.max_rank_bytes_received)),
            out);
  PrintLine("estimated time",
            absl::StrCat(FormatSeconds(summary.publish_seconds), " to publish, ",
                         FormatSeconds(summary.pull_seconds), " to pull"),
            out);
}

}  // namespace

absl::Status PlanLink(const Arguments& arguments, const CostModel& costs, const Streams& streams) {
  if (!arguments.from || !arguments.to)
    return Invalid("--sync needs the trainer's layout as --from, and the server's as --to");
  if (arguments.svg || arguments.transfers || arguments.memory)
    return Invalid("--sync gives only a summary; leave out --svg, --transfers and --memory");
  DT_ASSIGN_OR_RETURN(const LinkAssumptions assumptions, ReadAssumptions(arguments, costs));
  DT_ASSIGN_OR_RETURN(TensorList list, ReadTensors(arguments));
  DT_ASSIGN_OR_RETURN(const std::vector<BoundLayout> layouts,
                      list.LayOut(*arguments.from, "--from"));
  DT_ASSIGN_OR_RETURN(const LinkSummary summary, SummariseLink(list.Tensors(), layouts,
                                                               {.layout = arguments.to,
                                                                .transforms = arguments.transforms,
                                                                .config = list.config_path()},
                                                               assumptions));
  PrintNotes(summary.warnings, arguments.json ? streams.err : streams.out);
  arguments.json ? WriteLinkJson(summary, streams.out) : PrintLink(summary, streams.out);
  return absl::OkStatus();
}

}  // namespace dtensor::cli
