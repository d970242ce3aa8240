#include "dtensor/sync/save_published.h"

#include <mutex>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/reshard_target.h"
#include "dtensor/sync/internal/connection.h"
#include "dtensor/sync/internal/finder.h"
#include "dtensor/sync/internal/job.h"

namespace dtensor {
namespace {

absl::StatusOr<SavedVersion> SaveLatest(const std::string& manifest, const std::string& destination,
                                        ReshardOptions options, const Deadline& deadline) {
  sync::Catalog catalog(sync::Manifest::Decode(manifest), options.source.config);
  sync::Connection connection(catalog.manifest(), /*shares_memory=*/true);
  sync::Grant grant;
  do {
    DT_ASSIGN_OR_RETURN(grant, connection.Acquire(0, std::min(deadline.left(), sync::kTurn)));
  } while (grant.sequence == 0 && !deadline.has_passed());
  if (grant.sequence == 0) return absl::UnavailableError("it has published nothing yet");

  std::mutex mutex;
  Deadline renewal(sync::kTurn);
  catalog.read_source = [&](int source, const Box& box, const sync::View& to) {
    const std::scoped_lock lock(mutex);
    return sync::Caught([&] {
      if (renewal.has_passed()) {
        connection.Renew();
        renewal = Deadline(sync::kTurn);
      }
      return connection.ReadBox(catalog, grant, source, box, to, deadline);
    });
  };
  checkpoint::Contents contents{catalog.model(), "a publisher"};
  options.source = {};
  DT_ASSIGN_OR_RETURN(ReshardReport report, ReshardFrom(std::move(contents), destination, options));
  connection.Release(grant.sequence, /*wants_changes=*/false);
  report.bytes_read = connection.bytes_read();
  return SavedVersion{grant.step, std::move(report)};
}

}  // namespace

absl::StatusOr<SavedVersion> SavePublished(const std::string& name, const std::string& meet,
                                           const std::string& destination,
                                           const ReshardOptions& options,
                                           std::chrono::milliseconds timeout) try {
  if (options.world != nullptr)
    return Invalid("one process saves what a publisher has; give no world");
  DT_ASSIGN_OR_RETURN(sync::MeetingPlace place, sync::MeetingPlace::Create(name, meet));
  sync::Finder finder(std::move(place), /*shares_memory=*/true);
  for (const Deadline deadline(timeout);;) {
    const absl::StatusOr<std::string> manifest = finder.Find(deadline);
    absl::StatusOr<SavedVersion> saved =
        manifest.ok() ? SaveLatest(*manifest, destination, options, deadline) : manifest.status();
    if (!sync::IsPassing(saved.status())) return saved;
    if (!deadline.has_passed()) continue;
    return absl::DeadlineExceededError(
        absl::StrCat("no version of ", finder.place().ToString(), " came in ",
                     FormatSeconds(std::chrono::duration<double>(timeout).count()), ": ",
                     saved.status().message()));
  }
} catch (const Error& error) {
  return error.status();
}

}  // namespace dtensor
