#include "dtensor/cli/checkpoint_options.h"

#include <algorithm>
#include <ostream>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::cli {

absl::StatusOr<StreamingOptions> ReadStreamingOptions(const Arguments& arguments,
                                                      ProgressBar& bar) {
  constexpr int kMostThreads = 256;
  StreamingOptions options;
  DT_RETURN_IF_ERROR(ReadOption("--memory", arguments.memory, ParseBytes, options.memory_budget));
  if (arguments.threads) {
    DT_ASSIGN_OR_RETURN(options.threads,
                        ParseInRange("--threads", *arguments.threads, 1, kMostThreads));
  }
  options.on_progress = [&bar](int64_t done, int64_t total) {
    bar.Show(done, total);
    return absl::OkStatus();
  };
  return options;
}

absl::Status DamageIsBadInput(const absl::Status& status) {
  return absl::IsDataLoss(status) ? Invalid(status.message()) : status;
}

void PrintWarning(const std::string& warning, std::ostream& err) {
  err << "dtensor: warning: " + Escaped(warning) + "\n";
}

void PrintTable(const std::vector<std::vector<std::string>>& rows, std::ostream& out) {
  // One very long name shouldn't push all the rows aside.
  constexpr size_t kWidest = 80;
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::clamp(row[i].size(), widths[i], kWidest);
  }
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      out << "  " << row[i];
      if (i + 1 < row.size())
        out << std::string(widths[i] - std::min(widths[i], row[i].size()), ' ');
    }
    out << '\n';
  }
}

}  // namespace dtensor::cli
