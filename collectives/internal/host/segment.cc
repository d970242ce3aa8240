#include "dtensor/collectives/internal/host/segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "dtensor/base/status_util.h"
#include "dtensor/tensor/internal/pool_allocator.h"

namespace dtensor {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
#if defined(__SANITIZE_THREAD__)
constexpr int64_t kMostAddressSpace = int64_t{64} << 30;  // It keeps most for itself.
#else
constexpr int64_t kMostAddressSpace = int64_t{8} << 40;
#endif

absl::Status SystemError(std::string_view what) {
  return absl::ResourceExhaustedError(absl::StrCat("can't ", what, ": ", std::strerror(errno)));
}

absl::Status MappingError() { return SystemError("map shared memory (see ulimit -v and -f)"); }

int64_t LimitOf(decltype(RLIMIT_AS) resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, 2 * kMostAddressSpace));
}

// They shrink as the pairs of ranks grow in number.
int64_t InlineBytes(int64_t ranks) {
  constexpr int64_t kLargest = 16 << 10, kInAll = 16 << 20;
  return std::min(kLargest, kInAll / (2 * ranks * ranks)) / 128 * 128;
}

// A lock on one byte of the file stands for one rank. The kernel drops it when the process ends,
// however it ends, and a forked child doesn't inherit it.
struct flock LockOf(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

absl::StatusOr<std::shared_ptr<Segment>> Segment::Create(int ranks, int64_t most_arena_bytes) {
  if (ranks < 1 || ranks > kMaxLocalRanks) {
    return Invalid("can't run ", ranks, " ranks on one machine; use 1 to ", kMaxLocalRanks);
  }
  Descriptor file(memfd_create("dtensor", MFD_CLOEXEC));
  if (!file) return SystemError("create shared memory");
  fchmod(file.file(), S_IRUSR | S_IWUSR);
  // Any one rank may come to hold all the memory there is, with gaps. `ulimit -v` and `-f` count
  // it.
  const int64_t room =
      std::min(LimitOf(RLIMIT_AS) / 2, LimitOf(RLIMIT_FSIZE)) - ControlBytes(ranks);
  const int64_t most = most_arena_bytes > 0 ? std::max(most_arena_bytes, kHugePage) : room;
  errno = ENOMEM;
  for (int64_t wanted = std::min({2 * PhysicalMemoryBytes(), room / ranks, most});
       wanted >= kHugePage; wanted /= 2) {
    const int64_t arena_bytes = wanted / kHugePage * kHugePage;
    if (ftruncate(file.file(), ControlBytes(ranks) + ranks * arena_bytes) != 0) continue;
    if (std::shared_ptr<Segment> segment = Map(file, ranks, arena_bytes)) {
      for (int rank = 0; rank < ranks; ++rank) segment->state(rank).world_rank = rank;
      return segment;
    }
  }
  return MappingError();
}

absl::StatusOr<std::shared_ptr<Segment>> Segment::Attach(int received, int ranks) {
  Descriptor file(received);
  struct stat facts{};
  if (fstat(received, &facts) != 0) return MappingError();
  if (auto segment = Map(file, ranks, (facts.st_size - ControlBytes(ranks)) / ranks))
    return segment;
  return MappingError();
}

std::shared_ptr<Segment> Segment::Map(Descriptor& file, int ranks, int64_t arena_bytes) {
  const int64_t bytes = ControlBytes(ranks) + ranks * arena_bytes;
  void* base =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file.file(), 0);
  if (base == MAP_FAILED) return nullptr;
  madvise(base, bytes, MADV_DONTDUMP);  // A core dump would fill in every page.
  return std::shared_ptr<Segment>(
      new Segment(std::move(file), static_cast<std::byte*>(base), ranks, arena_bytes));
}

// A new file reads as zeros, which is every control word's starting value.
Segment::Segment(Descriptor file, std::byte* base, int ranks, int64_t arena_bytes)
    : file_(std::move(file)),
      base_(base),
      ranks_(ranks),
      arena_bytes_(arena_bytes),
      bytes_(ControlBytes(ranks) + ranks * arena_bytes),
      header_(reinterpret_cast<Header*>(base)),
      states_(reinterpret_cast<RankState*>(header_ + 1)),
      channels_(reinterpret_cast<Channel*>(states_ + ranks)),
      inline_bytes_(InlineBytes(ranks)),
      inline_messages_(reinterpret_cast<std::byte*>(&channel(ranks, 0))) {}

Segment::~Segment() { munmap(base_, bytes_); }

int64_t Segment::ControlBytes(int ranks) {
  const auto bytes = static_cast<int64_t>(
      sizeof(Header) +
      ranks * (sizeof(RankState) + ranks * (sizeof(Channel) + 2 * InlineBytes(ranks))));
  return (bytes / kHugePage + 1) * kHugePage;
}

std::vector<int> Segment::LocalRanks(int world_size) const {
  std::vector<int> local(world_size, -1);
  for (int rank = 0; rank < ranks_; ++rank) local[WorldRank(rank)] = rank;
  return local;
}

Range Segment::ArenaOf(int rank) const {
  const int64_t begin = ControlBytes(ranks_) + rank * arena_bytes_;
  return {begin, begin + arena_bytes_};
}

void Segment::Discard(Range range) const {
  static const int64_t page = sysconf(_SC_PAGESIZE);
  const Range pages{(range.begin + page - 1) / page * page, range.end / page * page};
  if (!pages.empty()) {
    fallocate(file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, pages.begin, pages.size());
  }
}

void Segment::Join(int rank) {
  if (state(rank).presence != RankState::kAbsent) return;
  struct flock lock = LockOf(rank);
  // Without the lock, others can't tell that this rank is alive, so they must never ask.
  state(rank).pid = fcntl(file(), F_SETLK, &lock) == 0 ? getpid() : 0;
  state(rank).presence = RankState::kJoined;
}

void Segment::Leave(int rank) {
  state(rank).presence = RankState::kLeft;
  for (int peer = 0; peer < ranks_; ++peer) Wake(peer);
}

bool Segment::HasDied(int rank) const {
  const RankState& peer = state(rank);
  if (peer.presence != RankState::kJoined || peer.pid == 0 || peer.pid == getpid()) return false;
  struct flock lock = LockOf(rank);
  return fcntl(file(), F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK && !HasLeft(rank);
}

std::optional<int> Segment::FindDead() const {
  for (int rank = 0; rank < ranks_; ++rank) {
    if (HasDied(rank)) return WorldRank(rank);
  }
  return std::nullopt;
}

void Segment::Ring(int rank) const {
  RankState& sleeper = state(rank);
  if (sleeper.sleeping.exchange(0) == 0) return;
  ++sleeper.doorbell;
  syscall(SYS_futex, &sleeper.doorbell, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void Segment::Sleep(int rank, uint32_t doorbell, std::chrono::milliseconds longest) const {
  const timespec timeout{longest.count() / 1000, longest.count() % 1000 * 1000000};
  syscall(SYS_futex, &state(rank).doorbell, FUTEX_WAIT, doorbell, &timeout, nullptr, 0);
}

void Segment::Poison(const absl::Status& cause) {
  if (is_poisoned()) return;
  const uint32_t index = header_->records_taken++ % Header::kRecords;
  header_->records[index].code = cause.code();
  CopyText(cause.message(), absl::MakeSpan(header_->records[index].message));
  uint32_t none = 0;
  header_->first_failure.compare_exchange_strong(none, index + 1);
  for (int rank = 0; rank < ranks_; ++rank) Wake(rank);
}

absl::Status Segment::FirstFailure() const {
  const Failure& failure = header_->records[header_->first_failure - 1];
  return absl::Status(failure.code, failure.message);
}

void CopyText(std::string_view text, absl::Span<char> buffer) {
  const size_t length = text.copy(buffer.data(), buffer.size() - 1);
  buffer[length] = '\0';
  if (length < text.size()) std::fill_n(&buffer[length - 3], 3, '.');
}

}  // namespace dtensor
