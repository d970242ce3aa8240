#include "dtensor/checkpoint/internal/upload_parts.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <ranges>
#include <thread>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/storage/remote_file.h"
#include "dtensor/checkpoint/internal/storage/streamer.h"

namespace dtensor::checkpoint {
namespace {

// A part is read in runs of this much, which stay in the cache.
constexpr int64_t kRunBytes = 512 << 10;
// The two parts that a frame may lie in wait for the rest of its extent, which a third thread must
// make.
constexpr int kLeastUploadThreads = 3;

// How many elements of a box, which lies in a part as `spot` says, come before the part's element
// `place`.
int64_t ElementsBefore(const Box& box, const PartMap::Spot& spot, int64_t place) {
  const Box from_zero = Box::Whole(box.sizes);
  const auto is_before = [&](int64_t element) {
    const Dims index = from_zero.IndexAt(element);
    return std::inner_product(index.begin(), index.end(), spot.strides.begin(), spot.start) < place;
  };
  const auto all = std::views::iota(int64_t{0}, box.volume());
  return std::ranges::partition_point(all, is_before) - all.begin();
}

}  // namespace

int64_t PartBytesFor(int64_t object_bytes) {
  constexpr int64_t kMebibyte = 1 << 20;
  return std::max<int64_t>(8, CeilDiv(object_bytes, s3::kMostParts * kMebibyte)) * kMebibyte;
}

UploadParts::UploadParts(const Output& output, const std::vector<Item>& items)
    : output_(output),
      items_(items),
      held_(output.store().extent_count()),
      extents_of_files_(output.files().size()),
      filled_(output.store()) {
  for (const Output::DataFile& file : output.files())
    first_parts_.push_back(first_parts_.back() + CeilDiv(file.bytes, PartBytesFor(file.bytes)));
  for (size_t item = 0; item < items.size(); ++item) {
    for (int part = 0; const int extent : output.destinations()[item].extents) {
      if (extent >= 0) held_[extent] = {item, part};
      if (extent >= 0 && output.store().extent(extent).length > 0)
        extents_of_files_[output.store().extent(extent).file].push_back(extent);
      ++part;
    }
  }
  for (std::vector<int>& extents : extents_of_files_)
    std::ranges::sort(extents, {},
                      [&](int extent) { return output.store().extent(extent).offset; });
}

Range UploadParts::BytesOf(int file, int64_t number) const {
  const int64_t size = output_.files()[file].bytes,
                begin = (number - first_parts_[file]) * PartBytesFor(size);
  return {begin, std::min(begin + PartBytesFor(size), size)};
}

absl::StatusOr<int> UploadParts::ThreadsFor(const StreamingOptions& given,
                                            SourceCosts source) const {
  DT_ASSIGN_OR_RETURN(const StreamingOptions options, LeftForBuffers(given, source));
  int64_t largest = 0;
  for (const Output::DataFile& file : output_.files()) largest = std::max(largest, file.bytes);
  if (PartBytesFor(largest) > s3::kLargestPart)
    return Invalid("a file of ", FormatBytes(largest),
                   " is too large for S3; cut it with --to or --max-file-size");
  const int64_t each = std::min(PartBytesFor(largest), largest) +
                       (source.is_remote ? 5 * kRemoteRunBytes : 4 * kRunBytes);
  if (options.memory_budget < kLeastUploadThreads * each) {
    return Invalid("writing this to S3 needs ",
                   FormatBytes(kLeastUploadThreads * each + source.expanded_bytes),
                   " for its parts; give that much with --memory");
  }
  const int wanted =
      std::max(options.threads > 0 ? options.threads : kRequestsAtOnce, kLeastUploadThreads);
  return static_cast<int>(std::min<int64_t>(options.memory_budget / each, wanted));
}

absl::Status UploadParts::ReadElements(int extent, Range elements, std::byte* to,
                                       Reading reading) const {
  const auto [item, part] = held_[extent];
  const PartMap& map = *output_.destinations()[item].map;
  const int64_t size = items_[item].type->size();
  const bool counts = reading.counts;
  absl::Status status;
  for (int tile = 0; tile < map.tiles.size(); ++tile) {
    for (const int replica : map.tiles.replicas(tile)) {
      const PartMap::Spot& spot = map.spots[replica];
      if (spot.part != part) continue;
      const Box box = map.tiles.box(tile);
      reading.counts = reading.compares_replicas =
          counts && replica == map.tiles.replicas(tile).front();
      const Range within{ElementsBefore(box, spot, elements.begin),
                         ElementsBefore(box, spot, elements.end)};
      if (within.empty()) continue;
      ForEachBoxOfRange(box, within, [&](const Box& slab) {
        const int64_t first =
            spot.start + models::DistanceTo(slab, box, spot.strides) - elements.begin;
        if (status.ok())
          status =
              items_[item].values->Read(slab, {to + first * size, spot.strides, size}, reading);
      });
    }
  }
  return status;
}

absl::Status UploadParts::Fill(const Task& task, char* buffer, Workspace& workspace,
                               Checksums& reads, Checksums& writes) const {
  const ExtentStore& store = output_.store();
  const std::vector<int>& extents = extents_of_files_[task.file];
  const auto end_of = [&](int index) {
    return store.extent(index).offset + store.extent(index).length;
  };
  for (auto index = std::ranges::upper_bound(extents, task.bytes.begin, {}, end_of);
       index != extents.end() && store.extent(*index).offset < task.bytes.end; ++index) {
    const Extent& extent = store.extent(*index);
    const Item& item = items_[held_[*index].item];
    const int64_t size = item.type->size(),
                  end = std::min(task.bytes.end, end_of(*index)) - extent.offset;
    const int64_t run =
        std::max<int64_t>(run_bytes_ * 2 / (2 * size + item.values->hints().scratch_bytes), 1);
    for (int64_t at = std::max<int64_t>(task.bytes.begin - extent.offset, 0); at < end;) {
      // An element that two parts share counts in the first.
      const bool is_shared = at % size != 0;
      const Range elements{at / size,
                           std::min(at / size + (is_shared ? 1 : run), CeilDiv(end, size))};
      const Workspace::Buffer values(workspace, elements.size() * size);
      DT_RETURN_IF_ERROR(
          ReadElements(*index, elements, values.data(), {workspace, &reads, !is_shared}));
      const int64_t bytes = std::min(elements.end * size, end) - at;
      const std::byte* own = values.data() + at % size;
      std::memcpy(buffer + extent.offset + at - task.bytes.begin, own, bytes);
      if (output_.has_checksums()) writes.Add(*index, at, own, bytes, bytes);
      at += bytes;
    }
  }
  return absl::OkStatus();
}

absl::Status UploadParts::Frame(const Task& task, char* buffer) {
  const int64_t part_bytes = PartBytesFor(output_.files()[task.file].bytes),
                first = first_parts_[task.file];
  for (const int index : output_.ExtentsFramedIn(task.file, task.bytes)) {
    const Extent& extent = output_.store().extent(index);
    std::unique_lock lock(mutex_);
    for (int64_t part = extent.offset / part_bytes;
         part * part_bytes < extent.offset + extent.length; ++part)
      changed_.wait(lock, [&] { return has_failed_ || is_filled_[first + part]; });
    if (has_failed_) return absl::AbortedError("another part has failed");
  }
  return output_.ForEachFrame(
      task.file, task.bytes, filled_, [&](int64_t offset, std::string_view text) {
        const int64_t begin = std::max(offset, task.bytes.begin),
                      end = std::min(offset + std::ssize(text), task.bytes.end);
        if (begin < end) text.copy(buffer + begin - task.bytes.begin, end - begin, begin - offset);
        return absl::OkStatus();
      });
}

absl::Status UploadParts::Run(const std::vector<int>& files, const std::vector<s3::Upload>& uploads,
                              const ExtentStore& source, Journal& journal,
                              const StreamingOptions& options) {
  DT_ASSIGN_OR_RETURN(const int threads, ThreadsFor(options, source.costs()));
  run_bytes_ = source.files().is_remote() ? kRemoteRunBytes : kRunBytes;
  is_filled_.assign(first_parts_.back(), true);
  filled_.MergeOwn(journal.writes());
  std::vector<Task> tasks;
  int64_t total = 0, largest = 0;
  std::atomic<int64_t> left = 0;
  for (const int file : files) {
    total += output_.files()[file].bytes;
    for (const Range& gap : journal.GapsIn(PartsOf(file))) {
      for (int64_t number = gap.begin; number < gap.end; ++number) {
        is_filled_[number] = false;
        left += tasks.emplace_back(file, number, BytesOf(file, number)).bytes.size();
        largest = std::max(largest, tasks.back().bytes.size());
      }
    }
  }
  const auto send = [&](const Task& task, char* buffer, Workspace& workspace) {
    Checksums reads(source), writes(output_.store());
    DT_RETURN_IF_ERROR(Fill(task, buffer, workspace, reads, writes));
    filled_.MergeOwn(writes);
    Signal([&] { is_filled_[task.number] = true; });
    DT_RETURN_IF_ERROR(Frame(task, buffer));
    DT_ASSIGN_OR_RETURN(std::string etag, uploads[task.file].PutPart(
                                              task.number - first_parts_[task.file],
                                              {buffer, static_cast<size_t>(task.bytes.size())}));
    left -= task.bytes.size();
    return journal.Add({task.number, task.number + 1}, reads, writes, std::move(etag));
  };
  std::atomic<int64_t> next = 0;
  std::atomic<bool> is_stopping = false;
  absl::Status failure;
  int running = static_cast<int>(std::min<int64_t>(threads, std::ssize(tasks)));
  const auto fail = [&](const absl::Status& status) {
    if (!status.ok()) Signal([&] { failure.Update(status), is_stopping = has_failed_ = true; });
  };
  const auto work = [&] {
    try {
      const auto buffer = std::make_unique_for_overwrite<char[]>(largest);
      Workspace workspace(2 * run_bytes_ + run_bytes_ / 2);
      for (int64_t i = next++; i < std::ssize(tasks) && !is_stopping; i = next++)
        fail(send(tasks[i], buffer.get(), workspace));
    } catch (const Error& error) {
      fail(error.status());
    } catch (const std::bad_alloc&) {
      fail(absl::ResourceExhaustedError("out of memory; allow less of it for buffers"));
    }
    Signal([&] { --running; });
  };
  std::vector<std::jthread> workers(running);
  for (std::jthread& worker : workers) worker = std::jthread(work);
  // This thread only reports, since a report may wait for other ranks.
  for (std::unique_lock lock(mutex_);
       !changed_.wait_for(lock, std::chrono::milliseconds(50), [&] { return running == 0; });) {
    lock.unlock();
    if (options.on_progress && !is_stopping) fail(options.on_progress(total - left, total));
    lock.lock();
  }
  return failure;
}

}  // namespace dtensor::checkpoint
