#include <ostream>

#include "absl/strings/str_format.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/files.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/link_plan.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/cli/quantities.h"
#include "dtensor/cli/svg_pictures.h"
#include "dtensor/cli/workload.h"

namespace dtensor::cli {
namespace {

absl::StatusOr<CostModel> ReadCosts(const Arguments& arguments) {
  CostModel costs;
  DT_RETURN_IF_ERROR(ReadOption("--intra-host-latency", arguments.intra_host_latency, ParseSeconds,
                                costs.intra_host_latency_seconds));
  DT_RETURN_IF_ERROR(ReadOption("--intra-host-bandwidth", arguments.intra_host_bandwidth, ParseRate,
                                costs.intra_host_bytes_per_second));
  DT_RETURN_IF_ERROR(ReadOption("--inter-host-latency", arguments.inter_host_latency, ParseSeconds,
                                costs.inter_host_latency_seconds));
  DT_RETURN_IF_ERROR(ReadOption("--inter-host-bandwidth", arguments.inter_host_bandwidth, ParseRate,
                                costs.inter_host_bytes_per_second));
  return costs;
}

void PrintSummary(const PlanSummary& summary, const CostModel& costs, bool has_hosts,
                  std::ostream& out) {
  const auto link = [](double latency, double rate) {
    return absl::StrFormat("%s and %g GB/s", FormatSeconds(latency), rate / 1e9);
  };
  PrintLine("bytes received", BesideBound(summary.bytes_received, summary), out);
  if (has_hosts) PrintLine("between hosts", FormatBytes(summary.cross_host_bytes), out);
  PrintLine("busiest rank",
            absl::StrCat("sends ", FormatBytes(summary.max_rank_bytes_sent), ", receives ",
                         FormatBytes(summary.max_rank_bytes_received), ", stages ",
                         FormatBytes(summary.staging_bytes)),
            out);
  PrintLine("estimated time",
            absl::StrCat(FormatSeconds(summary.estimated_seconds), ", at ",
                         link(costs.intra_host_latency_seconds, costs.intra_host_bytes_per_second),
                         " inside a host",
                         has_hosts ? ", " +
                                         link(costs.inter_host_latency_seconds,
                                              costs.inter_host_bytes_per_second) +
                                         " between hosts"
                                   : ""),
            out);
}

}  // namespace

absl::Status PlanCommand(const Arguments& arguments, const Streams& streams) {
  DT_ASSIGN_OR_RETURN(const CostModel costs, ReadCosts(arguments));
  if (arguments.is_link) return PlanLink(arguments, costs, streams);
  DT_ASSIGN_OR_RETURN(const Workload workload, Workload::Load(arguments));
  const PlanFile& moves = workload.moves;
  PlanFile::WriteOptions options{.transfers = arguments.transfers};
  if (arguments.rank) {
    DT_ASSIGN_OR_RETURN(options.rank,
                        ParseInRange("--rank", *arguments.rank, 0, moves.world_size() - 1));
  }
  DT_ASSIGN_OR_RETURN(const PlanReport report, PlanReport::Create(moves.plans, costs));
  if (arguments.svg) {
    DT_ASSIGN_OR_RETURN(const std::string picture, PlanAsSvg(moves, report));
    DT_RETURN_IF_ERROR(WithContext(WriteFile(*arguments.svg, picture), "--svg"));
  }

  if (arguments.json) {
    PrintNotes(workload.notes, streams.err);
    moves.Write(report, options, streams.out);
    return absl::OkStatus();
  }
  PrintSteps(moves, report, options, streams.out);
  PrintNotes(workload.notes, streams.out);
  streams.out << '\n';
  PrintSummary(report.summary, costs, arguments.ranks_per_host.has_value(), streams.out);
  return absl::OkStatus();
}

}  // namespace dtensor::cli
