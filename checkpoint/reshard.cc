#include "dtensor/checkpoint/reshard.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/output_job.h"
#include "dtensor/checkpoint/internal/reading.h"
#include "dtensor/checkpoint/internal/reshard_target.h"

namespace dtensor {
namespace {

using namespace checkpoint;

// In the order of CheckpointFormat.
constexpr std::string_view kFormatNames[] = {"ranks", "hf", "dcp"};
// Ranks meet this often, so that none waits long enough to take another for stalled, and a failure
// stops them all soon.
constexpr int64_t kBytesPerRound = int64_t{1} << 30;

absl::StatusOr<Duplicates> ChooseDuplicates(const Workers& workers, const std::string& destination,
                                            const ReshardOptions& options) {
  const bool can_clone = Staging::CanClone(destination);
  DT_ASSIGN_OR_RETURN(const bool all_agree, workers.AreEqual(can_clone));
  if (options.hard_links) return Duplicates::kLinked;
  return can_clone && all_agree ? Duplicates::kCloned : Duplicates::kWritten;
}

absl::StatusOr<std::unique_ptr<Output>> LayOut(const ReshardTarget& target,
                                               const std::string& destination,
                                               const ReshardOptions& options,
                                               Duplicates duplicates) {
  int64_t total = 0;
  for (const Item& item : target.contents.items) {
    // Padding, or a saved tensor that was expanded, can be of any size. This keeps all sums in
    // range.
    if (item.bytes() > (int64_t{1} << 50) - total)
      return Invalid("with tensor ", Quoted(item.name), " the result is over 1 PiB");
    total += item.bytes();
  }
  OutputPlace place{Staging::PathFor(destination), destination, target.is_file,
                    Workers(options.world).SpansHosts()};
  while (place.destination.size() > 1 && place.destination.ends_with('/'))
    place.destination.pop_back();
  switch (target.report.format) {
    case CheckpointFormat::kRanks:
      return LayOutRanks(target.contents, std::move(place), duplicates);
    case CheckpointFormat::kHf:
      return LayOutHf(target.contents, std::move(place), options.max_file_size);
    default:
      return LayOutDcp(target.contents, std::move(place), options.max_file_size);
  }
}

uint64_t Fingerprint(const Contents& contents, const Output& output, bool dry_run) {
  Hasher hasher;
  hasher.AddBytes(output.place().staged).Add(contents.store->extent_count()).Add(dry_run);
  for (const std::string& step : contents.transforms) hasher.AddBytes(step);
  for (const Item& item : contents.items) {
    hasher.AddBytes(item.name)
        .Add(item.shape)
        .AddBytes(item.type->name)
        .Add(item.layout ? item.layout->hash() : 0);
  }
  for (const Output::DataFile& file : output.files())
    hasher.AddBytes(file.name).Add(file.bytes).Add(file.same_as);
  return hasher.value();
}

// Each rank takes an equal run of the tensors' bytes. Each slab is read once, and written to every
// part that holds any of it.
absl::Status Copy(const Contents& contents, OutputJob& job, const Workers& workers,
                  const StreamingOptions& options) {
  const std::vector<Destination>& destinations = job.output().destinations();
  std::vector<Stream> streams;
  for (size_t index = 0; index < contents.items.size(); ++index) {
    const Item& item = contents.items[index];
    Stream& stream = streams.emplace_back(StreamOf(item, Box::Whole(item.shape), 2));
    stream.hints.runs = std::max(stream.hints.runs, destinations[index].map->columns);
  }
  const Streamer streamer(std::move(streams), options);
  Checksums read(*contents.store);
  const SlabWriter writer = job.writer();
  const auto copy_slab = [&](int index, const Box& slab, Workspace& workspace) {
    const Item& item = contents.items[index];
    const Workspace::Buffer buffer(workspace, slab.volume() * item.type->size());
    const View values = View::Packed(buffer.data(), slab, item.type->size());
    DT_RETURN_IF_ERROR(item.values->Read(slab, values, {workspace, &read}));
    return writer.Write(destinations[index], slab, values, workspace);
  };

  const Range share = EvenPart(streamer.total_bytes(), workers.size(), workers.rank());
  const int64_t rounds =
      workers.size() == 1 ? 1 : streamer.total_bytes() / workers.size() / kBytesPerRound + 1;
  for (int64_t round = 0; round < rounds; ++round) {
    const Range part = EvenPart(share.size(), rounds, round);
    DT_RETURN_IF_ERROR(workers.Agree(UnlessChanged(
        contents,
        streamer.Run({share.begin + part.begin, share.begin + part.end}, share, copy_slab))));
  }
  DT_RETURN_IF_ERROR(workers.Combine(read));
  DT_RETURN_IF_ERROR(workers.Agree(UnlessChanged(contents, read.Check())));
  return workers.Combine(job.checksums());
}

void Describe(const OutputJob& job, const ReshardOptions& options, ReshardTarget& target) {
  ReshardReport& report = target.report;
  const Output& output = job.output();
  for (const Output::DataFile& file : output.files()) {
    report.files.push_back({target.is_file ? output.place().destination : file.name, file.bytes,
                            file.is_link ? output.files()[file.same_as].name : ""});
  }
  report.transforms = target.contents.transforms;
  report.bytes_needed = job.BytesNeeded();
  report.bytes_free = Staging::FreeBytes(output.place().destination);
  for (const std::string& warning : target.contents.warnings) {
    if (std::ranges::count(report.warnings, warning) == 0) report.warnings.push_back(warning);
  }
  if (!options.dry_run) return;
  for (const absl::Status& status :
       {Staging::CheckDestination(output.place().destination, {!target.is_file, options.overwrite}),
        job.CheckSpace()}) {
    if (!status.ok())
      report.warnings.push_back(absl::StrCat("this would fail: ", status.message()));
  }
}

}  // namespace

std::string_view ToString(CheckpointFormat format) {
  return kFormatNames[static_cast<int>(format)];
}

absl::StatusOr<CheckpointFormat> ParseCheckpointFormat(std::string_view name) {
  for (size_t index = 0; index < std::size(kFormatNames); ++index) {
    if (absl::EqualsIgnoreCase(name, kFormatNames[index]))
      return static_cast<CheckpointFormat>(index);
  }
  return Invalid("unknown format ", Quoted(name), "; use ranks, hf or dcp");
}

absl::StatusOr<ReshardReport> Reshard(const std::string& source, const std::string& destination,
                                      const ReshardOptions& options) {
  return ReshardFrom(source, destination, options);
}

absl::StatusOr<ReshardReport> checkpoint::ReshardFrom(const ReshardSource& source,
                                                      const std::string& destination,
                                                      const ReshardOptions& options) {
  const Workers workers(options.world);
  DT_ASSIGN_OR_RETURN(const Duplicates duplicates, ChooseDuplicates(workers, destination, options));
  absl::StatusOr<ReshardTarget> target = ReshardTarget::Decide(source, destination, options);
  absl::StatusOr<std::unique_ptr<Output>> output =
      target.ok() ? LayOut(*target, destination, options, duplicates) : target.status();
  DT_RETURN_IF_ERROR(workers.Agree(output.status()));
  const Contents& contents = target->contents;
  DT_ASSIGN_OR_RETURN(const bool is_same_job,
                      workers.AreEqual(Fingerprint(contents, **output, options.dry_run)));
  if (!is_same_job)
    return Invalid(
        "the ranks would write different checkpoints; give each the same source and options");

  OutputJob job(workers, *std::move(output), target->companions, options.sync);
  Describe(job, options, *target);
  ReshardReport& report = target->report;
  if (options.on_warning) std::ranges::for_each(report.warnings, options.on_warning);
  if (options.dry_run) return std::move(report);

  int64_t total = 0;
  for (const Item& item : contents.items) total += item.bytes();
  const int64_t share = EvenPart(total, workers.size(), workers.rank()).size();
  const auto report_progress = [&](int64_t done) {
    const auto& on_progress = options.streaming.on_progress;
    return on_progress ? on_progress(done, share) : absl::OkStatus();
  };
  DT_RETURN_IF_ERROR(workers.Agree(report_progress(0)));
  DT_RETURN_IF_ERROR(job.Begin({.overwrite = options.overwrite, .replaces_config = true},
                               [&] { return report_progress(0); }));
  DT_RETURN_IF_ERROR(Copy(contents, job, workers, options.streaming));
  DT_ASSIGN_OR_RETURN(const auto counts,
                      workers.Gather(absl::StrCat(contents.store->bytes_read())));
  for (const std::string& count : counts) report.bytes_read += *ParseInteger(count, "a count");
  DT_RETURN_IF_ERROR(
      job.Commit(job.FinishFiles([&](int file) { return file % workers.size() == workers.rank(); }),
                 [&] { return UnlessChanged(contents, report_progress(share)); }));
  return std::move(report);
}

}  // namespace dtensor
