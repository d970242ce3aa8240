#include "dtensor/checkpoint/internal/reshard_run.h"

#include <algorithm>
#include <chrono>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/disk_journal.h"
#include "dtensor/checkpoint/internal/reading.h"
#include "dtensor/checkpoint/internal/upload_job.h"

namespace dtensor::checkpoint {
namespace {

// Ranks meet this often, so that none waits long enough to take another for stalled, and a failure
// stops them all soon.
constexpr int64_t kBytesPerRound = int64_t{1} << 30;
// An interrupted run that is younger leaves nothing.
constexpr std::chrono::seconds kWorthResuming(10);

class ReshardRun {
 public:
  ReshardRun(const Contents& contents, OutputJob& job, const std::string& name,
             const ReshardOptions& options)
      : contents_(contents),
        job_(job),
        options_(options),
        workers_(options.world),
        staging_{.overwrite = options.overwrite, .replaces_config = true, .job = name} {
    int64_t total = 0;
    for (const Item& item : contents.items) total += item.bytes();
    share_ = EvenPart(total, workers_.size(), workers_.rank());
  }

  absl::Status Run() {
    if (!s3::IsUrl(job_.output().place().destination)) return KeptIfWorthIt(job_, ToDisk());
    UploadJob upload(workers_, job_.output(), contents_, options_.streaming);
    return KeptIfWorthIt(upload, ToS3(upload));
  }

 private:
  absl::Status ToDisk() {
    constexpr std::chrono::milliseconds kJournalInterval(20);
    DT_RETURN_IF_ERROR(workers_.Agree(Report(0)));
    DT_RETURN_IF_ERROR(job_.Begin(staging_, [&] { return Report(0); }));
    const Output& output = job_.output();
    DiskJournal on_disk(Staging::JournalPath(output.place().destination, workers_.rank()),
                        output.store().files(), options_.sync);
    Journal journal(
        staging_.job, *contents_.store, output.store(),
        [&](const std::string& text) { return on_disk.Save(text); }, kJournalInterval);
    on_disk.Restore(journal);
    DT_RETURN_IF_ERROR(Copy(journal));
    DT_RETURN_IF_ERROR(CheckSource(journal));
    job_.checksums().MergeOwn(journal.writes());
    DT_RETURN_IF_ERROR(workers_.Combine(job_.checksums()));
    return job_.Commit(
        job_.FinishFiles([&](int file) { return file % workers_.size() == workers_.rank(); }),
        [&] { return UnlessChanged(contents_, Report(share_.size())); });
  }

  absl::Status ToS3(UploadJob& upload) {
    DT_RETURN_IF_ERROR(workers_.Agree(Report(0)));
    DT_RETURN_IF_ERROR(upload.Begin(staging_, job_.companions(), [&] { return Report(0); }));
    DT_RETURN_IF_ERROR(UploadOwnFiles(upload));
    DT_RETURN_IF_ERROR(CheckSource(upload.journal()));
    return upload.Commit(absl::OkStatus(),
                         [&] { return UnlessChanged(contents_, Report(share_.size())); });
  }

  absl::Status Report(int64_t done) const {
    const auto& on_progress = options_.streaming.on_progress;
    return on_progress ? on_progress(done, share_.size()) : absl::OkStatus();
  }

  // Not if the same command would only fail again.
  template <typename Job>
  absl::Status KeptIfWorthIt(Job& job, absl::Status status) const {
    const bool may_pass = !status.ok() && !absl::IsDataLoss(status) &&
                          !absl::IsInvalidArgument(status) && !absl::IsResourceExhausted(status) &&
                          !absl::IsNotFound(status);
    if (may_pass && !staging_.job.empty() &&
        (job.has_resumed() || std::chrono::steady_clock::now() - began_ > kWorthResuming))
      job.Keep();
    return status;
  }

  absl::Status CheckSource(Journal& journal) const {
    DT_RETURN_IF_ERROR(workers_.Combine(journal.reads()));
    // Otherwise the commit looks for changes.
    const absl::Status checked = journal.reads().Check();
    return workers_.Agree(checked.ok() ? checked : UnlessChanged(contents_, checked));
  }

  // Each rank takes an equal run of the tensors' bytes. Each slab is read once, and written to
  // every part that holds any of it.
  absl::Status Copy(Journal& journal) const {
    const std::vector<Destination>& destinations = job_.output().destinations();
    std::vector<Stream> streams;
    for (size_t index = 0; index < contents_.items.size(); ++index) {
      const Item& item = contents_.items[index];
      Stream& stream = streams.emplace_back(StreamOf(item, Box::Whole(item.shape), 2));
      stream.hints.runs = std::max(stream.hints.runs, destinations[index].map->columns);
    }
    const Streamer streamer(std::move(streams), options_.streaming, contents_.store->costs());
    const auto copy_slab = [&](int index, const Box& slab, Workspace& workspace) {
      const Item& item = contents_.items[index];
      const Workspace::Buffer buffer(workspace, slab.volume() * item.type->size());
      const View values = View::Packed(buffer.data(), slab, item.type->size());
      Checksums reads(*contents_.store), writes(job_.output().store());
      DT_RETURN_IF_ERROR(item.values->Read(slab, values, {workspace, &reads}));
      DT_RETURN_IF_ERROR(job_.writer(writes).Write(destinations[index], slab, values, workspace));
      return journal.Add(streamer.BytesOf(index, slab), reads, writes);
    };
    const int64_t rounds =
        workers_.size() == 1 ? 1 : streamer.total_bytes() / workers_.size() / kBytesPerRound + 1;
    for (int64_t round = 0; round < rounds; ++round) {
      const Range part = EvenPart(share_.size(), rounds, round);
      const absl::Status copied =
          streamer.Run(journal.GapsIn({share_.begin + part.begin, share_.begin + part.end}),
                       part.end, share_.size(), copy_slab);
      DT_RETURN_IF_ERROR(workers_.Agree(
          round + 1 < rounds || !copied.ok() ? UnlessChanged(contents_, copied) : copied));
    }
    return absl::OkStatus();
  }

  // The largest file goes to the rank with the least so far.
  std::vector<int> OwnFiles() const {
    const std::vector<Output::DataFile>& files = job_.output().files();
    std::vector<int> order = Indices(files.size()), own;
    std::ranges::stable_sort(order, std::greater(), [&](int file) { return files[file].bytes; });
    std::vector<int64_t> bytes(workers_.size());
    for (const int file : order) {
      const auto least = std::ranges::min_element(bytes);
      *least += files[file].bytes;
      if (least - bytes.begin() == workers_.rank()) own.push_back(file);
    }
    return own;
  }

  // Ranks meet while they work, so that one with few files doesn't take the others for stalled.
  absl::Status UploadOwnFiles(UploadJob& upload) const {
    absl::Status failure;
    const auto meet = [&](const absl::Status& own, bool is_done) -> bool {
      failure = workers_.Agree(own);
      const absl::StatusOr<bool> are_alike = failure.ok() ? workers_.AreEqual(is_done) : true;
      failure.Update(are_alike.status());
      return !failure.ok() || (is_done && *are_alike);
    };
    StreamingOptions streaming = options_.streaming;
    streaming.on_progress = [&](int64_t done, int64_t total) {
      meet(Report(static_cast<int64_t>(static_cast<double>(done) / static_cast<double>(total) *
                                       static_cast<double>(share_.size()))),
           false);
      return failure;
    };
    const absl::Status own = upload.Upload(OwnFiles(), streaming);
    while (failure.ok() && !meet(own.ok() ? own : UnlessChanged(contents_, own), true)) {
    }
    return failure;
  }

  const Contents& contents_;
  OutputJob& job_;
  const ReshardOptions& options_;
  const Workers workers_;
  const Staging::Options staging_;
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  // This rank's bytes, of all the tensors laid end to end.
  Range share_;
};

}  // namespace

absl::Status RunReshard(const Contents& contents, OutputJob& job, const std::string& name,
                        const ReshardOptions& options) {
  return ReshardRun(contents, job, name, options).Run();
}

}  // namespace dtensor::checkpoint
