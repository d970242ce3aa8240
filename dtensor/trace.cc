#include "dtensor/dtensor/trace.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/redistribute/internal/redistribution.h"
#include "dtensor/redistribute/plan_report.h"

namespace dtensor {
namespace {

// Its `collective` is empty if no rank receives anything.
Trace::Record DescribeMoves(const World& world, const Redistribution& moves) {
  Trace::Record record;
  std::vector<std::string_view> steps;
  int moved = 0;
  for (const Redistribution::Item& item : moves.items) {
    const Plan plan = OrThrow(
        Plan::Create(item.dtype, item.from, item.to,
                     {.hosts = world.hosts(), .may_save_messages = moves.items.size() == 1}));
    const PlanReport report = OrThrow(PlanReport::Create({plan}));
    if (report.summary.bytes_received == 0) continue;
    for (const Step& step : report.steps[0]) {
      if (step.op != Step::Op::kLocal && std::ranges::count(steps, ToString(step.op)) == 0) {
        steps.push_back(ToString(step.op));
      }
    }
    if (moved++ > 0) continue;
    record.tensors = TypeToString(item.dtype, item.from.shape());
    record.from = item.from.layout().ToString();
    record.to = item.to.layout().ToString();
  }
  if (moved > 1) absl::StrAppend(&record.tensors, " and ", moved - 1, " more");
  record.collective = absl::StrJoin(steps, "+");
  return record;
}

Trace::Record DescribeClassic(const Exchange& exchange) {
  Trace::Record record;
  record.collective = exchange.description.substr(0, exchange.description.find(' '));
  if (const auto& slots = exchange.outputs.empty() ? exchange.inputs : exchange.outputs;
      !slots.empty()) {
    record.tensors = TypeToString(slots[0].dtype, slots[0].shape);
  }
  if (const size_t ranks = exchange.description.rfind("rank"); ranks != std::string::npos) {
    record.to = exchange.description.substr(ranks);
  }
  return record;
}

std::string CauseOf(const Trace::Record& record) {
  return absl::StrCat(record.module, record.module.empty() ? "" : ": ",
                      record.operation.empty() ? "the caller" : record.operation,
                      record.is_backward ? ", backward" : "");
}

absl::Status WriteEvents(const std::string& path, std::string_view events) {
  std::ofstream file(path);
  file << "{\"traceEvents\": [" << events.substr(1) << "\n]}\n";
  file.close();
  if (file) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("can't write ", Quoted(path), ": ", std::strerror(errno)));
}

}  // namespace

Trace::Trace(World& world)
    : world_(world),
      outer_(std::exchange(world.communicator().observer(), static_cast<CallObserver*>(this))) {}

Trace::~Trace() {
  // Traces on the heap may end in any order.
  CallObserver** link = &world_.communicator().observer();
  while (*link != this) link = &static_cast<Trace*>(*link)->outer_;
  *link = outer_;
}

void Trace::Observe(const Exchange& exchange, std::chrono::steady_clock::time_point began) {
  const std::chrono::nanoseconds duration = std::chrono::steady_clock::now() - began;
  if (outer_ != nullptr) outer_->Observe(exchange, began);
  const Cause& cause = Cause::Current();
  if (cause.redistribution != nullptr && !described_.contains(exchange.fingerprint)) {
    described_[exchange.fingerprint] = DescribeMoves(world_, *cause.redistribution);
  }
  Record record = cause.redistribution != nullptr ? described_[exchange.fingerprint]
                                                  : DescribeClassic(exchange);
  if (record.collective.empty()) return;
  record.operation = cause.operation;
  record.module = cause.module;
  record.is_backward = cause.is_backward;
  record.bytes_received = exchange.BytesReceived(world_.rank(), [](int) { return true; });
  record.began = began;
  record.duration = duration;
  records_.push_back(std::move(record));
}

std::string Trace::ToTable() const {
  struct Totals {
    void Add(const Record& record) {
      ++calls;
      bytes += record.bytes_received;
      time += record.duration;
    }

    int64_t calls = 0;
    int64_t bytes = 0;
    std::chrono::duration<double> time = {};
  };
  using Cells = std::vector<std::string>;
  std::vector<Cells> rows = {
      {"cause", "collective", "tensor", "from", "to", "calls", "received", "time"}};
  std::map<Cells, Totals> totals;
  const Cells all = {"total", "", "", "", ""};
  for (const Record& record : records_) {
    const Cells call = {CauseOf(record), record.collective, record.tensors, record.from, record.to};
    if (!totals.contains(call)) rows.push_back(call);
    totals[call].Add(record);
    totals[all].Add(record);
  }
  rows.push_back(all);
  std::vector<int> widths(rows[0].size());
  for (Cells& row : rows) {
    if (row.size() == all.size()) {
      const Totals total = totals[row];
      row.insert(row.end(), {absl::StrCat(total.calls), FormatBytes(total.bytes),
                             FormatSeconds(total.time.count())});
    }
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
  }
  std::string table;
  for (const Cells& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&table, "%*s%s", i < all.size() ? -widths[i] : widths[i], row[i],
                            i + 1 < row.size() ? "  " : "\n");
    }
  }
  return table;
}

// Each starts with a comma.
std::string Trace::Events() const {
  std::string events = absl::StrFormat(
      ",\n"
      R"({"name": "process_name", "ph": "M", "pid": %1$d, "args": {"name": "rank %2$d"}})",
      world_.rank() + 1, world_.rank());
  const auto microseconds = [](std::chrono::duration<double, std::micro> time) {
    return time.count();
  };
  for (const Record& record : records_) {
    JsonWriter details;
    details.BeginObject().Field("cause", CauseOf(record)).Field("tensor", record.tensors);
    details.Field("from", record.from).Field("to", record.to);
    details.Field("bytes_received", record.bytes_received).End();
    absl::StrAppendFormat(
        &events,
        ",\n"
        R"({"name": "%s", "cat": "%s", "ph": "X", "pid": %d, "tid": %d, "ts": %.3f, "dur": %.3f, "args": %s})",
        record.collective, record.is_backward ? "backward" : "forward", world_.rank() + 1,
        world_.rank() + 1, microseconds(record.began.time_since_epoch()),
        microseconds(record.duration), details.text());
  }
  return events;
}

absl::Status Trace::Write(const std::string& path) const { return WriteEvents(path, Events()); }

absl::Status Trace::WriteAllRanks(const std::string& path) try {
  const ScopedValue unobserved(world_.communicator().observer(), nullptr);
  const std::string own = Events();
  const Tensor length = Tensor::Full({1}, own.size(), DType::kI64);
  DT_ASSIGN_OR_RETURN(const Tensor lengths, AllGather(world_, world_.ranks(), length));
  std::vector<int64_t> sent(world_.size());
  sent[0] = std::ssize(own);
  const std::vector<int64_t> received =
      world_.rank() == 0 ? lengths.ToVector<int64_t>() : std::vector<int64_t>(world_.size());
  const Tensor text = Tensor::FromVector<uint8_t>({sent[0]}, {own.begin(), own.end()});
  DT_ASSIGN_OR_RETURN(const Tensor all,
                      AllToAllSingle(world_, world_.ranks(), text, sent, received));
  const std::vector<uint8_t> events = all.ToVector<uint8_t>();
  return world_.rank() == 0 ? WriteEvents(path, std::string(events.begin(), events.end()))
                            : absl::OkStatus();
} catch (const Error& error) {
  return world_.Poison(error.status());
}

}  // namespace dtensor
