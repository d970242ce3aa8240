#include "dtensor/cli/plan_text.h"

#include <map>
#include <ostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/text.h"

namespace dtensor::cli {
namespace {

std::string Exactly(int64_t bytes) {
  return bytes < 1024 ? FormatBytes(bytes) : absl::StrCat(FormatBytes(bytes), " (", bytes, ")");
}

void PrintDetails(const Plan& plan, const Step& step, const PlanFile::WriteOptions& options,
                  int world_size, std::ostream& out) {
  if (options.rank && step.op == Step::Op::kAllToAllSingle) {
    const SplitSizes sizes =
        SplitSizesOf(plan.TransfersOf(*options.rank), step, *options.rank, world_size);
    out << "     rank " << *options.rank << " sends     "
        << absl::StrJoin(sizes.input_split_sizes, ",") << " elements\n";
    out << "     rank " << *options.rank << " receives  "
        << absl::StrJoin(sizes.output_split_sizes, ",") << " elements\n";
  }
  if (!options.transfers) return;
  ForEachTransferOfStep(plan, step, [&](const Transfer& transfer) {
    out << "     rank " << transfer.from_rank << " -> rank " << transfer.to_rank << "  "
        << transfer.box.ToString();
    if (transfer.reduces()) out << "  " << ToString(*plan.from().layout().reduction());
    out << '\n';
  });
}

}  // namespace

std::string DescribeTensors(std::string_view first_name, int64_t count, DimsView shape,
                            DType dtype) {
  return absl::StrCat(Escaped(first_name),
                      count > 1 ? absl::StrCat(" and ", count - 1, " more") : "", ": ",
                      TypeToString(dtype, shape), ", ",
                      FormatBytes(NumElements(shape) * SizeOf(dtype)), count > 1 ? " each" : "");
}

std::string Abridged(std::string text) {
  constexpr size_t kLongest = 200;
  if (text.size() > kLongest) text.replace(kLongest * 3 / 4, text.size() - kLongest, " ... ");
  return Escaped(text);
}

std::string DescribeStorage(const std::optional<Layout>& layout, int64_t chunks) {
  return layout ? Abridged(layout->ToString()) : chunks > 1 ? Counted(chunks, "chunk") : "whole";
}

std::vector<std::vector<size_t>> GroupEqualPlans(const std::vector<Plan>& plans) {
  std::map<const Problem*, size_t> group_of;
  std::vector<std::vector<size_t>> groups;
  for (size_t i = 0; i < plans.size(); ++i) {
    const auto [entry, is_new] = group_of.try_emplace(&plans[i].problem(), groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(i);
  }
  return groups;
}

std::string DescribeStep(const Step& step) {
  if (step.op == Step::Op::kLocal) return "local: nothing moves between ranks";
  return absl::StrCat(
      ToString(step.op), step.axes.empty() ? "" : " over ", absl::StrJoin(step.axes, ","), ": ",
      FormatBytes(step.bytes_received),
      step.cross_host_bytes > 0
          ? absl::StrCat(", ", FormatBytes(step.cross_host_bytes), " of it between hosts")
          : "");
}

void PrintSteps(const PlanFile& moves, const PlanReport& report,
                const PlanFile::WriteOptions& options, std::ostream& out) {
  const int world_size = options.rank ? moves.world_size() : 0;
  bool has_shares = false;
  for (const std::vector<size_t>& group : GroupEqualPlans(moves.plans)) {
    const Plan& plan = moves.plans[group.front()];
    out << DescribeTensors(moves.names[group.front()], std::ssize(group), plan.from().shape(),
                           plan.dtype());
    if (plan.rounds() > 1) out << ", in " << plan.rounds() << " rounds";
    out << '\n';
    int number = 0;
    for (const Step& step : report.steps[group.front()]) {
      out << "  " << ++number << ". " << DescribeStep(step) << "\n     " << Abridged(step.before)
          << "  ->  " << Abridged(step.after) << '\n';
      has_shares |= step.after.find("S(*)") != std::string::npos;
      PrintDetails(plan, step, options, world_size, out);
    }
    if (plan.saves_messages())
      out << "     chosen for time, not bytes: a tensor this small is quicker in fewer messages\n";
  }
  if (has_shares) {
    out << "S(*): each element is reduced on just one rank of the axis, which the planner picks.\n";
  }
}

void PrintLine(std::string_view label, std::string_view value, std::ostream& out) {
  out << absl::StrFormat("%-16s%s\n", label, value);
}

std::string BesideBound(int64_t bytes, const PlanSummary& summary) {
  return absl::StrCat(
      Exactly(bytes), ", lower bound ",
      summary.lower_bound ? Exactly(*summary.lower_bound) : "not defined for a Partial target");
}

}  // namespace dtensor::cli
