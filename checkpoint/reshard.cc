#include "dtensor/checkpoint/reshard.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/reshard_run.h"
#include "dtensor/checkpoint/internal/reshard_target.h"
#include "dtensor/checkpoint/internal/upload_folder.h"
#include "dtensor/version.h"

namespace dtensor {
namespace {

using namespace checkpoint;

// In the order of CheckpointFormat.
constexpr std::string_view kFormatNames[] = {"ranks", "hf", "dcp"};

absl::StatusOr<Duplicates> ChooseDuplicates(const Workers& workers, const std::string& destination,
                                            const ReshardOptions& options) {
  const bool can_clone = Staging::CanClone(destination);
  DT_ASSIGN_OR_RETURN(const bool all_agree, workers.AreEqual(can_clone));
  if (options.hard_links && s3::IsUrl(destination))
    return Invalid("S3 has no links; leave out --hard-links");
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
  if (s3::IsUrl(destination)) place.destination = place.staged;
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

// What a later run must have in common with this one to go on from it.
std::string NameOfJob(uint64_t fingerprint, uint64_t versions, const ReshardOptions& options) {
  return absl::StrCat(Hasher()
                          .AddBytes(DTENSOR_VERSION)
                          .Add(fingerprint)
                          .Add(versions)
                          .Add(Workers(options.world).size())
                          .AddBytes(options.source.from.value_or(""))
                          .AddBytes(options.source.config.value_or(""))
                          .Add(options.source.first_replica)
                          .value());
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
       {(s3::IsUrl(output.place().staged) ? UploadFolder::CheckDestination
                                          : Staging::CheckDestination)(
            output.place().destination, {!target.is_file, options.overwrite}),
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
  std::optional<PathScope> scope(std::in_place);
  absl::StatusOr<ReshardTarget> target = ReshardTarget::Decide(source, destination, options);
  if (!scope->status().ok()) target = scope->status();
  const uint64_t versions = scope->versions();
  absl::StatusOr<std::unique_ptr<Output>> output =
      target.ok() ? LayOut(*target, destination, options, duplicates) : target.status();
  DT_RETURN_IF_ERROR(workers.Agree(output.status()));
  const Contents& contents = target->contents;
  const uint64_t fingerprint = Fingerprint(contents, **output, options.dry_run);
  DT_ASSIGN_OR_RETURN(const bool is_same_job, workers.AreEqual(fingerprint));
  if (!is_same_job)
    return Invalid(
        "the ranks would write different checkpoints; give each the same source and options");

  OutputJob job(workers, *std::move(output), target->companions, options.sync);
  Describe(job, options, *target);
  scope.reset();
  ReshardReport& report = target->report;
  if (options.on_warning) std::ranges::for_each(report.warnings, options.on_warning);
  if (options.dry_run) return std::move(report);

  // Tensors that are in no files have no versions to compare.
  const bool is_of_files = std::holds_alternative<std::string>(source);
  DT_RETURN_IF_ERROR(RunReshard(
      contents, job, is_of_files ? NameOfJob(fingerprint, versions, options) : "", options));
  DT_ASSIGN_OR_RETURN(const auto counts,
                      workers.Gather(absl::StrCat(contents.store->bytes_read())));
  for (const std::string& count : counts) report.bytes_read += *ParseInteger(count, "a count");
  return std::move(report);
}

}  // namespace dtensor
