#include "dtensor/checkpoint/internal/formats/zstd_chunks.h"

#include <unistd.h>
#include <zstd.h>

#include <algorithm>
#include <list>
#include <thread>

#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/formats/chunks.h"
#include "dtensor/checkpoint/internal/formats/torch_file.h"

namespace dtensor::checkpoint {
namespace {

// For what torch.save puts around a tensor's elements.
constexpr int64_t kMostFrameBytes = 1 << 20;
constexpr int64_t kMostEntryBytes = 1 << 30;

// Returns the part of `room` that it has filled.
absl::StatusOr<Range> Decompress(const ExtentStore& store, int extent, const File& to, Range room) {
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(),
                                                                   ZSTD_freeDCtx);
  if (context == nullptr) return absl::ResourceExhaustedError("out of memory");
  const auto damaged = [&](std::string_view why) {
    return Damaged(store.TensorOf(extent), " is damaged in ", store.FileOf(extent), ": ", why,
                   "; copy the file again");
  };
  const int64_t length = store.extent(extent).length;
  std::string input(std::min<int64_t>(length, store.files().is_remote() ? s3::kBytesPerRequest
                                                                        : ZSTD_DStreamInSize()),
                    '\0');
  std::string output(ZSTD_DStreamOutSize(), '\0');
  Range filled{room.begin, room.begin};
  for (int64_t done = 0; done < length; done += std::ssize(input)) {
    input.resize(std::min<int64_t>(std::ssize(input), length - done));
    DT_RETURN_IF_ERROR(store.Read(extent, done, std::ssize(input), input.data()));
    ZSTD_inBuffer in{input.data(), input.size(), 0};
    for (bool has_more = true; has_more;) {
      ZSTD_outBuffer out{output.data(), output.size(), 0};
      const size_t result = ZSTD_decompressStream(context.get(), &out, &in);
      if (ZSTD_isError(result) != 0) return damaged(ZSTD_getErrorName(result));
      const auto bytes = static_cast<int64_t>(out.pos);
      if (bytes > room.end - filled.end) return damaged("it expands to more than it can hold");
      DT_RETURN_IF_ERROR(WithContext(to.Write(filled.end, bytes, output.data()),
                                     store.files().is_remote()
                                         ? "expanding a compressed chunk"
                                         : "expanding a compressed chunk in TMPDIR"));
      filled.end += bytes;
      has_more = in.pos < in.size || out.pos == out.size;
    }
  }
  return filled;
}

absl::StatusOr<std::shared_ptr<File>> CreateScratchFile(const ExtentStore& source) {
  DT_ASSIGN_OR_RETURN(
      File file, source.files().is_remote() ? File::CreateInMemory() : File::CreateTemporary());
  return std::make_shared<File>(std::move(file));
}

// A chunk that has been expanded.
struct Copy {
  Copy(std::shared_ptr<File> scratch, Range bytes) : file(std::move(scratch)), room(bytes) {}
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  ~Copy() {
    if (owner == getpid()) file->Discard(room);
  }

  const pid_t owner = getpid();
  const std::shared_ptr<File> file;
  const Range room;
  ExtentStore store{FileSet::Mode::kRead};
  SharedValues values;
};

}  // namespace

// One sparse file for each process, since ranks are forked with a checkpoint open.
class ZstdChunks::Scratch {
 public:
  // Room for `bytes` of elements, which is kept until Drop, or until a limit needs it. It may wait
  // for other threads to finish reading, so the caller must hold no copy.
  absl::StatusOr<std::shared_ptr<Copy>> Reserve(const ExtentStore& source, int64_t bytes) {
    std::unique_lock lock(mutex_);
    if (owner_ != getpid() || end_ > kLongestFile) {
      DT_ASSIGN_OR_RETURN(file_, CreateScratchFile(source));
      if (std::exchange(owner_, getpid()) != getpid()) {
        while (!oldest_first_.empty()) Erase(oldest_first_.begin());
      }
      end_ = 0;
    }
    bytes = std::min(bytes, kLongestFile);
    while (source.expanded_bytes > 0 && !oldest_first_.empty() &&
           kept_bytes_ + PagesFor(bytes) > source.expanded_bytes) {
      const auto idle = std::ranges::find(oldest_first_, 1, &std::shared_ptr<Copy>::use_count);
      if (idle != oldest_first_.end()) {
        Erase(idle);
        continue;
      }
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      lock.lock();
    }
    const int64_t begin = std::exchange(end_, end_ + PagesFor(bytes) + kMostFrameBytes);
    kept_bytes_ += PagesFor(bytes);
    return oldest_first_.emplace_back(std::make_shared<Copy>(file_, Range{begin, end_}));
  }

  // Null unless this process still has it.
  std::shared_ptr<Copy> Hold(const std::weak_ptr<Copy>& earlier) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Copy> copy = earlier.lock();
    return copy != nullptr && copy->owner == getpid() ? copy : nullptr;
  }

  // Unless another thread holds it too.
  void Drop(std::shared_ptr<Copy> copy) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(oldest_first_, copy);
    copy.reset();
    if (found->use_count() == 1) Erase(found);
  }

 private:
  static constexpr int64_t kLongestFile = int64_t{1} << 42;

  // With one for the frame.
  static int64_t PagesFor(int64_t bytes) { return (bytes / 4096 + 2) * 4096; }

  void Erase(std::list<std::shared_ptr<Copy>>::iterator copy) {
    kept_bytes_ -= (*copy)->room.size() - kMostFrameBytes;
    oldest_first_.erase(copy);
  }

  std::mutex mutex_;
  pid_t owner_ = 0;
  std::shared_ptr<File> file_;
  int64_t end_ = 0;
  std::list<std::shared_ptr<Copy>> oldest_first_;
  int64_t kept_bytes_ = 0;
};

class ZstdChunks::Chunk final : public Values {
 public:
  Chunk(const ExtentStore& store, std::shared_ptr<Scratch> scratch, int extent, Item described)
      : store_(store), scratch_(std::move(scratch)), extent_(extent), item_(std::move(described)) {}

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    DT_ASSIGN_OR_RETURN(std::shared_ptr<Copy> copy, Take());
    const absl::Status status = copy->values->Read(box, to, {reading.workspace});
    const std::scoped_lock lock(mutex_);
    unread_ -= box.volume();
    unread_ > 0 ? copy.reset() : scratch_->Drop(std::move(copy));
    return status;
  }

  Hints hints() const override { return {}; }

 private:
  absl::StatusOr<std::shared_ptr<Copy>> Take() const {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Copy> copy = scratch_->Hold(copy_);
    if (copy != nullptr) return copy;
    DT_ASSIGN_OR_RETURN(copy, scratch_->Reserve(store_, item_.bytes()));
    if (absl::Status expanded = Expand(*copy); !expanded.ok()) {
      scratch_->Drop(std::move(copy));
      return expanded;
    }
    copy_ = copy;
    unread_ = NumElements(item_.shape);
    return copy;
  }

  absl::Status Expand(Copy& copy) const {
    DT_ASSIGN_OR_RETURN(const Range bytes, Decompress(store_, extent_, *copy.file, copy.room));
    const int file =
        copy.store.files().Adopt(copy.file, store_.files().path(store_.extent(extent_).file));
    const std::string context = store_.TensorOf(extent_) + ": " + store_.FileOf(extent_);
    DT_ASSIGN_OR_RETURN(const std::vector<FileEntry> found,
                        WithContext(ListTorchFile(file, bytes, item_.name, copy.store), context));
    DT_ASSIGN_OR_RETURN(const Part part,
                        WithContext(PartOfChunk(found, *item_.type, item_.shape), context));
    Checksums checksums(copy.store);
    checksums.Include(part.extent);
    DT_RETURN_IF_ERROR(checksums.Check());
    copy.values =
        MakeStoredValues(copy.store, *item_.type, PartMaps().ForWhole(item_.shape), {part});
    return absl::OkStatus();
  }

  const ExtentStore& store_;
  const std::shared_ptr<Scratch> scratch_;
  const int extent_;
  const Item item_;
  mutable std::mutex mutex_;
  mutable std::weak_ptr<Copy> copy_;
  mutable int64_t unread_ = 0;
};

ZstdChunks::ZstdChunks(ExtentStore& store) : store_(store), scratch_(std::make_shared<Scratch>()) {}

SharedValues ZstdChunks::ValuesOf(int extent, const Item& tensor, const Shape& sizes) {
  // Two tensors, since the parts of an upload that are filled at once may lie on either side of an
  // end. A slab may meet all of a tensor's chunks.
  if (store_.files().is_remote()) {
    const int64_t bytes = std::min(tensor.bytes(), int64_t{1} << 60);
    store_.expanded_bytes =
        std::max(store_.expanded_bytes, entries_end_ + 2 * bytes + kMostFrameBytes);
  }
  return std::make_shared<Chunk>(store_, scratch_, extent,
                                 Item{.name = tensor.name, .type = tensor.type, .shape = sizes});
}

absl::StatusOr<ZstdChunks::Expanded> ZstdChunks::ExpandEntry(int extent) {
  if (entries_file_ < 0) {
    DT_ASSIGN_OR_RETURN(auto file, CreateScratchFile(store_));
    entries_file_ =
        store_.files().Adopt(std::move(file), store_.files().path(store_.extent(extent).file));
  }
  DT_ASSIGN_OR_RETURN(const auto file, store_.files().Open(entries_file_));
  // In memory, the limit is for all of them together.
  const bool is_remote = store_.files().is_remote();
  DT_ASSIGN_OR_RETURN(const Range bytes,
                      Decompress(store_, extent, *file,
                                 {entries_end_, (is_remote ? 0 : entries_end_) + kMostEntryBytes}));
  if (is_remote) store_.expanded_bytes += bytes.size();
  entries_end_ = bytes.end;
  return Expanded{entries_file_, bytes};
}

}  // namespace dtensor::checkpoint
