#include "dtensor/checkpoint/internal/storage/streamer.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <system_error>
#include <thread>

#include "dtensor/base/internal/thread_pool.h"
#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/storage/remote_file.h"
#include "dtensor/checkpoint/internal/storage/strided_read.h"
#include "dtensor/tensor/error.h"

namespace dtensor::checkpoint {
namespace {

// A slab is small enough to stay in the cache between its read and its write, unless that would
// make the runs in its files too short.
constexpr int64_t kSmallestSlabBytes = 512 << 10;
constexpr int64_t kBytesPerRun = 128 << 10;
constexpr int64_t kMostBytesPerThread = 256 << 20;
constexpr int64_t kLeastBytesPerThread = 1 << 20;
// More than this rarely helps one disk.
constexpr int kMostDefaultThreads = 8;

int ChooseThreads(const StreamingOptions& options, bool is_remote) {
  const int usual = is_remote ? kRequestsAtOnce : std::min(AvailableCores(), kMostDefaultThreads);
  // Room for a whole request and a packed copy of it, and for a strided read.
  const int64_t least =
      is_remote ? 2 * s3::kBytesPerRequest + kRemoteRunBytes : kLeastBytesPerThread;
  return static_cast<int>(std::clamp<int64_t>(options.memory_budget / least, 1,
                                              options.threads > 0 ? options.threads : usual));
}

// The slabs of one stream that a run visits. They lie on a grid from the stream's first element.
struct Batch {
  int stream;
  Range elements;
  int64_t step;
  int64_t first_slab;
};

// A thread starts on its own lane of slabs, far from the others and so usually in other files,
// whose locks it then doesn't wait for. When that ends, it helps with the others.
struct Lane {
  std::atomic<int64_t> next;
  int64_t end;
};

}  // namespace

int64_t LeastBudgetFor(SourceCosts source) {
  constexpr int64_t kLeastLeft = 64 << 20;
  return source.expanded_bytes > 0 ? source.expanded_bytes + kLeastLeft : 0;
}

absl::StatusOr<StreamingOptions> LeftForBuffers(StreamingOptions options, SourceCosts source) {
  if (source.expanded_bytes == 0) return options;
  if (options.memory_budget < LeastBudgetFor(source)) {
    return Invalid("this checkpoint is compressed, and reading it from S3 needs ",
                   CeilDiv(LeastBudgetFor(source), 1 << 20),
                   " MiB to expand its largest tensor; give that much with --memory");
  }
  options.memory_budget -= source.expanded_bytes;
  // Each thread would work on another tensor.
  options.threads = 1;
  return options;
}

Streamer::Streamer(std::vector<Stream> streams, StreamingOptions options, SourceCosts source)
    : streams_(std::move(streams)),
      options_(LeftForBuffers(std::move(options), source)),
      is_remote_(source.is_remote) {
  if (options_.ok()) {
    threads_ = ChooseThreads(*options_, is_remote_);
    bytes_per_thread_ = std::min(options_->memory_budget / threads_, kMostBytesPerThread);
  }
  for (const Stream& stream : streams_) {
    starts_.push_back(starts_.back() + stream.box.volume() * stream.element_bytes);
  }
}

int64_t Streamer::SlabElements(const Stream& stream) const {
  const int64_t wanted =
      (is_remote_ ? std::max(s3::kBytesPerRequest, stream.hints.runs * kRemoteRunBytes)
                  : std::max(kSmallestSlabBytes, stream.hints.runs * kBytesPerRun)) /
      stream.element_bytes;
  const int64_t usable = std::max(
      bytes_per_thread_ - (is_remote_ ? kRemoteRunBytes : kReadBufferBytes), bytes_per_thread_ / 2);
  const int64_t fitting =
      std::max<int64_t>(usable / std::max<int64_t>(stream.hints.scratch_bytes, 1), 1);
  Dims units = ContiguousStrides(stream.box.sizes);
  if (units.empty()) return 1;
  units.insert(units.begin(), units.front() * stream.hints.row_unit);
  // Whole rows, even if that is more than is wanted; failing that, whole rows of the next dim.
  const int64_t unit = *std::ranges::find_if(
      units, [&](int64_t elements) { return elements <= std::min(fitting, 8 * wanted); });
  return std::max(std::min(wanted, fitting) / unit * unit, unit);
}

Range Streamer::BytesOf(int stream, const Box& slab) const {
  const auto& [box, element_bytes, hints] = streams_[stream];
  const int64_t begin =
      starts_[stream] + models::DistanceTo(slab, box, ContiguousStrides(box.sizes)) * element_bytes;
  return {begin, begin + slab.volume() * element_bytes};
}

absl::Status Streamer::Run(const std::vector<Range>& runs, int64_t done_after, int64_t total,
                           Visit visit) const {
  DT_RETURN_IF_ERROR(options_.status());
  std::vector<Batch> batches;
  int64_t slabs = 0;
  int64_t scratch_bytes = 0;
  std::atomic<int64_t> done = done_after;
  for (const Range& bytes : runs) {
    done -= bytes.size();
    for (auto index =
             static_cast<int>(std::ranges::upper_bound(starts_, bytes.begin) - starts_.begin()) - 1;
         index < std::ssize(streams_) && starts_[index] < bytes.end; ++index) {
      const Stream& stream = streams_[index];
      const auto element_at = [&](int64_t byte) {
        return CeilDiv(std::clamp(byte, starts_[index], starts_[index + 1]) - starts_[index],
                       stream.element_bytes);
      };
      const Range elements{element_at(bytes.begin), element_at(bytes.end)};
      if (elements.empty()) continue;
      const int64_t step = SlabElements(stream);
      batches.push_back({index, elements, step, slabs});
      scratch_bytes =
          std::max(scratch_bytes, std::min(step, elements.size()) * stream.hints.scratch_bytes);
      slabs += CeilDiv(elements.end, step) - elements.begin / step;
    }
  }

  std::vector<Lane> lanes(std::clamp<int64_t>(slabs, 1, threads_));
  for (int64_t lane = 0; lane < std::ssize(lanes); ++lane) {
    const Range part = EvenPart(slabs, std::ssize(lanes), lane);
    lanes[lane].next = part.begin;
    lanes[lane].end = part.end;
  }
  std::atomic<bool> failed = false;
  std::mutex mutex;
  absl::Status failure;

  const auto visit_slab = [&](int64_t slab, Workspace& workspace) {
    const Batch& batch =
        *std::prev(std::ranges::upper_bound(batches, slab, {}, &Batch::first_slab));
    const Stream& stream = streams_[batch.stream];
    const int64_t begin =
        (batch.elements.begin / batch.step + slab - batch.first_slab) * batch.step;
    const Range elements{std::max(begin, batch.elements.begin),
                         std::min(begin + batch.step, batch.elements.end)};
    absl::Status status;
    ForEachBoxOfRange(stream.box, elements, [&](const Box& box) {
      if (status.ok()) status = visit(batch.stream, box, workspace);
    });
    done += elements.size() * stream.element_bytes;
    return status;
  };
  const auto drain_lanes = [&](size_t own) {
    Workspace workspace(scratch_bytes + kReadBufferBytes +
                        (is_remote_ ? kRemoteRunBytes : kReadBufferBytes));
    if (is_remote_) workspace.PreferHugePages();
    for (size_t turn = 0; turn < lanes.size(); ++turn) {
      Lane& lane = lanes[(own + turn) % lanes.size()];
      for (int64_t slab = lane.next++; slab < lane.end && !failed; slab = lane.next++) {
        DT_RETURN_IF_ERROR(visit_slab(slab, workspace));
        if (own == 0 && options_->on_progress) {
          DT_RETURN_IF_ERROR(options_->on_progress(std::min<int64_t>(done, total), total));
        }
      }
    }
    return absl::OkStatus();
  };
  const auto work = [&](size_t own) {
    absl::Status status;
    try {
      status = drain_lanes(own);
    } catch (const Error& error) {
      status = error.status();
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("out of memory; allow less of it for buffers");
    }
    const std::scoped_lock lock(mutex);
    failure.Update(status);
    failed = !failure.ok();
  };

  {
    std::vector<std::jthread> helpers;
    try {
      while (helpers.size() + 1 < lanes.size()) helpers.emplace_back(work, helpers.size() + 1);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the others take its lane.
    }
    work(0);
  }
  return failure;
}

}  // namespace dtensor::checkpoint
