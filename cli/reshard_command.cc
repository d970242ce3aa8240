#include <algorithm>
#include <atomic>
#include <csignal>
#include <map>
#include <ostream>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/reshard.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/collectives/join.h"
#include "dtensor/collectives/launcher.h"
#include "dtensor/placement/layout_writer.h"
#include "dtensor/sync/save_published.h"

namespace dtensor::cli {
namespace {

// While it lives, a signal that would end the process is only noted, so that the unfinished result
// can be removed first. A second one acts at once.
class Interruption {
 public:
  Interruption() {
    struct sigaction action{};
    action.sa_handler = [](int signal) { received_ = signal; };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
      sigaction(signal, nullptr, &previous_[signal]);
      if (previous_[signal].sa_handler == SIG_DFL) sigaction(signal, &action, nullptr);
    }
    // A write past `ulimit -f` then fails like any other.
    action.sa_handler = SIG_IGN;
    action.sa_flags = 0;
    sigaction(SIGXFSZ, &action, &previous_[SIGXFSZ]);
  }
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption() {
    for (const auto& [signal, action] : previous_) sigaction(signal, &action, nullptr);
    if (received_ != 0) std::raise(received_);
  }

  // The result is in place, so the exit status must not say otherwise.
  static void Forget() { received_ = 0; }
  static absl::Status Check() {
    return received_ == 0 ? absl::OkStatus() : absl::CancelledError("interrupted");
  }

 private:
  static inline std::atomic<int> received_ = 0;
  std::map<int, struct sigaction> previous_;
};

absl::StatusOr<ReshardOptions> ReadOptions(const Arguments& arguments, ProgressBar& bar) {
  ReshardOptions options{.to = arguments.to,
                         .plan = arguments.plan,
                         .transforms = arguments.transforms,
                         .overwrite = arguments.overwrite,
                         .sync = !arguments.no_sync,
                         .dry_run = arguments.dry_run,
                         .source = ReadOpenOptions(arguments),
                         .hard_links = arguments.hard_links};
  if (arguments.format) {
    DT_ASSIGN_OR_RETURN(options.format, ParseCheckpointFormat(*arguments.format));
  }
  DT_RETURN_IF_ERROR(
      ReadOption("--max-file-size", arguments.max_file_size, ParseBytes, options.max_file_size));
  DT_ASSIGN_OR_RETURN(options.streaming, ReadStreamingOptions(arguments, bar));
  return options;
}

// Null unless a launcher has started several ranks.
absl::StatusOr<std::unique_ptr<World>> JoinLaunchedRanks() {
  DT_ASSIGN_OR_RETURN(const Launcher launcher, Launcher::Detect(EnvironmentVariable));
  if (launcher.size == 1) return nullptr;
  // The ranks only trade checksums, which needs no GPU.
  const Backend plain = launcher.local_size == launcher.size ? Backend::kShm : Backend::kUcx;
  return JoinWorld({.backend = launcher.starts_mpi ? Backend::kMpi : plain, .announce = false});
}

// Gives `step` that of a publisher's version.
absl::StatusOr<ReshardReport> ReshardOrPull(const Arguments& arguments,
                                            const ReshardOptions& options,
                                            std::optional<int64_t>& step) {
  if (arguments.command == "reshard")
    return Reshard(arguments.paths[0], arguments.paths[1], options);
  DT_ASSIGN_OR_RETURN(const auto timeout,
                      WithContext(ParseTimeout(arguments.timeout.value_or("60s")), "--timeout"));
  DT_ASSIGN_OR_RETURN(SavedVersion saved, SavePublished(arguments.name, arguments.meet.value_or(""),
                                                        arguments.paths[1], options, timeout));
  step = saved.step;
  return std::move(saved.report);
}

void WriteJson(const ReshardReport& report, std::optional<int64_t> step, bool dry_run,
               double seconds, std::ostream& out) {
  JsonWriter json(out);
  json.BeginObject(JsonWriter::kLinePerItem).Field("dry_run", dry_run);
  if (step) json.Field("step", *step);
  json.Field("source_format", report.source_format).Field("format", ToString(report.format));
  json.Field("bytes_needed", report.bytes_needed).Field("bytes_free", report.bytes_free);
  json.Field("bytes_read", report.bytes_read).Field("seconds", seconds);
  json.Field("warnings", report.warnings).Key("transforms").Verbatim(report.transforms);
  json.Field("left_out", report.left_out);
  json.Key("files").BeginList(JsonWriter::kLinePerItem);
  for (const ReshardReport::File& file : report.files) {
    json.BeginObject().Field("name", file.name).Field("bytes", file.bytes);
    if (!file.same_as.empty()) json.Field("same_as", file.same_as);
    json.End();
  }
  json.End().Key("tensors").BeginList(JsonWriter::kLinePerItem);
  for (const ReshardReport::Entry& entry : report.tensors) {
    json.BeginObject()
        .Field("name", entry.name)
        .Field("shape", entry.shape)
        .Field("dtype", entry.stored_type);
    if (entry.from) WriteLayout(*entry.from, json.Key("from"));
    if (entry.to) WriteLayout(*entry.to, json.Key("to"));
    json.End();
  }
  json.End().End().Finish();
}

void PrintPlan(const ReshardReport& report, std::ostream& out) {
  for (const std::string& step : report.transforms) PrintLine("transform", Escaped(step), out);
  std::vector<std::vector<std::string>> rows;
  std::map<std::string, std::pair<size_t, int64_t>> row_and_count;
  for (const ReshardReport::Entry& entry : report.tensors) {
    std::vector<std::string> row = {
        Escaped(entry.name), absl::StrCat(entry.stored_type, "[", ShapeToString(entry.shape), "]"),
        absl::StrCat(DescribeStorage(entry.from, entry.source_chunks), " -> ",
                     DescribeStorage(entry.to, 1))};
    const auto [known, is_new] = row_and_count.try_emplace(row[1] + row[2], rows.size(), 0);
    if (is_new) rows.push_back(std::move(row));
    ++known->second.second;
  }
  for (const auto& [kind, place] : row_and_count) {
    if (place.second > 1)
      absl::StrAppend(&rows[place.first][0], " and ", place.second - 1, " more");
  }
  PrintTable(rows, out);
  out << '\n';
}

void PrintSummary(const ReshardReport& report, const Arguments& arguments, double seconds,
                  std::ostream& out) {
  const int64_t links =
      std::ranges::count_if(report.files, [](auto& file) { return !file.same_as.empty(); });
  PrintLine(arguments.dry_run ? "would write" : "wrote",
            absl::StrCat(Escaped(arguments.paths[1]), " (", ToString(report.format), ", from ",
                         report.source_format, "): ", Counted(std::ssize(report.tensors), "tensor"),
                         " in ", Counted(std::ssize(report.files), "file"),
                         links > 0 ? absl::StrCat(", with ", Counted(links, "hard link")) : ""),
            out);
  if (!report.left_out.empty())
    PrintLine("left out", Escaped(absl::StrJoin(report.left_out, ", ")), out);
  if (arguments.dry_run) {
    PrintLine(
        "space needed",
        FormatBytes(report.bytes_needed) +
            (report.bytes_free == INT64_MAX ? ""
                                            : ", of " + FormatBytes(report.bytes_free) + " free"),
        out);
  } else {
    PrintLine(
        "speed",
        absl::StrCat(
            FormatBytes(report.bytes_needed), " in ", FormatSeconds(seconds), ", ",
            FormatBytes(static_cast<int64_t>(static_cast<double>(report.bytes_needed) / seconds)),
            "/s"),
        out);
  }
}

}  // namespace

absl::Status ReshardCommand(const Arguments& arguments, const Streams& streams) {
  const auto start = ProgressBar::Clock::now();
  DT_ASSIGN_OR_RETURN(const std::unique_ptr<World> world, JoinLaunchedRanks());
  std::ostream nowhere(nullptr);
  const Streams own = world == nullptr || world->rank() == 0 ? streams : Streams{nowhere, nowhere};
  ProgressBar bar(own.err, own.err_is_terminal);
  DT_ASSIGN_OR_RETURN(ReshardOptions options, ReadOptions(arguments, bar));
  options.world = world.get();
  options.on_warning = [&](const std::string& warning) { PrintWarning(warning, own.err); };
  // Until the first progress there is nothing to remove, and a signal acts at once.
  std::optional<Interruption> interruption;
  // The ranks' shares are equal, so rank 0's stands for them all.
  options.streaming.on_progress = [&, ranks = world != nullptr ? world->size() : 1](int64_t done,
                                                                                    int64_t total) {
    if (!interruption) interruption.emplace();
    bar.Show(done * ranks, total * ranks);
    return Interruption::Check();
  };

  std::optional<int64_t> step;
  const absl::StatusOr<ReshardReport> report = ReshardOrPull(arguments, options, step);
  bar.Clear();
  DT_RETURN_IF_ERROR(DamageIsBadInput(report.status()));
  const double seconds = std::chrono::duration<double>(ProgressBar::Clock::now() - start).count();
  if (arguments.json) {
    WriteJson(*report, step, arguments.dry_run, seconds, own.out);
  } else {
    if (arguments.dry_run) PrintPlan(*report, own.out);
    if (step) PrintLine("step", absl::StrCat(*step), own.out);
    PrintSummary(*report, arguments, seconds, own.out);
  }
  own.out.flush();
  Interruption::Forget();
  return absl::OkStatus();
}

}  // namespace dtensor::cli
