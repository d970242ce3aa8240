#include "dtensor/cli/checkpoint_options.h"

#include <algorithm>
#include <ostream>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::cli {

absl::StatusOr<StreamingOptions> ReadStreamingOptions(const Arguments& arguments,
                                                      ProgressBar& bar) {
  constexpr int64_t kMostThreads = 256;
  StreamingOptions options;
  if (arguments.memory) {
    DT_ASSIGN_OR_RETURN(options.memory_budget,
                        WithContext(ParseBytes(*arguments.memory), "--memory"));
  }
  if (arguments.threads) {
    DT_ASSIGN_OR_RETURN(const int64_t threads, ParseInteger(*arguments.threads, "--threads"));
    if (threads < 1 || threads > kMostThreads) {
      return Invalid("--threads ", threads, " is out of range; use 1 to ", kMostThreads);
    }
    options.threads = static_cast<int>(threads);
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
