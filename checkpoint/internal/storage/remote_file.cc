#include "dtensor/checkpoint/internal/storage/remote_file.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <thread>

#include "dtensor/base/status_util.h"
#include "dtensor/tensor/error.h"

namespace dtensor::checkpoint {
namespace {

constexpr int64_t kShortReadBytes = 64 << 10;
constexpr int64_t kLeastWindowBytes = 4 << 10;
constexpr int64_t kMostWindowBytes = 256 << 10;

// The windows that were fetched last.
class WindowCache {
 public:
  static WindowCache& Get() {
    static auto* cache = new WindowCache;
    return *cache;
  }

  bool Read(const s3::Object& object, int64_t offset, absl::Span<char> into) {
    const std::scoped_lock lock(mutex_);
    const Key key = KeyOf(object, offset);
    auto window = windows_.upper_bound(key);
    if (window == windows_.begin() || (--window)->first.first != key.first) return false;
    const size_t start = offset - window->first.second;
    return start + into.size() <= window->second.size() &&
           window->second.copy(into.data(), into.size(), start) > 0;
  }

  void Add(const s3::Object& object, int64_t offset, std::string bytes) {
    constexpr int64_t kMostBytes = 8 << 20;
    const std::scoped_lock lock(mutex_);
    const auto [window, is_new] = windows_.try_emplace(KeyOf(object, offset));
    if (is_new) oldest_first_.push_back(window);
    bytes_ += std::ssize(bytes) - std::ssize(window->second);
    window->second = std::move(bytes);
    for (; bytes_ > kMostBytes; oldest_first_.pop_front()) {
      bytes_ -= std::ssize(oldest_first_.front()->second);
      windows_.erase(oldest_first_.front());
    }
  }

 private:
  using Key = std::pair<std::string, int64_t>;
  static Key KeyOf(const s3::Object& object, int64_t offset) {
    return {object.url + object.etag, offset};
  }

  std::mutex mutex_;
  std::map<Key, std::string> windows_;
  std::deque<std::map<Key, std::string>::iterator> oldest_first_;
  int64_t bytes_ = 0;
};

}  // namespace

absl::Status InParallel(int64_t count, absl::FunctionRef<absl::Status(int64_t)> run, int threads) {
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  absl::Status failure;
  const auto work = [&] {
    for (int64_t task = next++; task < count; task = next++) {
      absl::Status status;
      try {
        status = run(task);
      } catch (const Error& error) {
        status = error.status();
      }
      if (status.ok()) continue;
      next = count;
      const std::scoped_lock lock(mutex);
      failure.Update(status);
    }
  };
  {
    std::vector<std::jthread> helpers;
    while (std::ssize(helpers) + 1 < std::min<int64_t>(count, threads)) helpers.emplace_back(work);
    work();
  }
  return failure;
}

void RemoteFile::ExpectReadsAround(const std::vector<int64_t>& offsets) const {
  const std::scoped_lock lock(mutex_);
  expected_.insert(offsets.begin(), offsets.end());
}

// The first holds `wanted`. It doubles while reads follow each other, as those of small tensors do.
std::vector<Range> RemoteFile::WindowsFor(Range wanted) const {
  const std::scoped_lock lock(mutex_);
  const bool follows = wanted.begin >= last_window_.begin && wanted.begin <= last_window_.end;
  const int64_t size =
      std::clamp(follows ? 2 * last_window_.size() : 0, kLeastWindowBytes, kMostWindowBytes);
  const auto within = [&](int64_t begin, int64_t end) {
    return Range{std::max<int64_t>(begin, 0), std::min(end, object_.size)};
  };
  constexpr int64_t kReach = kLeastWindowBytes / 2;
  last_window_ = within(wanted.begin - kReach, std::max(wanted.end, wanted.begin + size));
  std::vector<Range> windows = {last_window_};
  auto next = expected_.lower_bound(wanted.begin - kReach);
  // Only a read that was expected shows that the others are about to come.
  if (next == expected_.end() || *next > wanted.end + kReach) return windows;
  for (; next != expected_.end(); next = expected_.erase(next)) {
    const Range window = within(*next - kReach, *next + kReach);
    if (window.begin <= windows.back().end && windows.back().size() < kMostWindowBytes) {
      windows.back().end = std::max(windows.back().end, window.end);
    } else if (std::ssize(windows) == kRequestsAtOnce) {
      break;
    } else if (!window.empty()) {
      windows.push_back(window);
    }
  }
  return windows;
}

absl::Status RemoteFile::Read(int64_t offset, absl::Span<char> into) const {
  const int64_t bytes = std::ssize(into);
  if (bytes > object_.size - offset) return Damaged("a read goes past the end of ", object_.url);
  if (bytes == 0 || WindowCache::Get().Read(object_, offset, into)) return absl::OkStatus();
  if (bytes >= kShortReadBytes) return s3::Get(object_, offset, into);
  const std::vector<Range> windows = WindowsFor({offset, offset + bytes});
  return InParallel(std::ssize(windows), [&](int64_t i) {
    std::string fetched(windows[i].size(), '\0');
    DT_RETURN_IF_ERROR(s3::Get(object_, windows[i].begin, absl::MakeSpan(fetched)));
    if (i == 0) fetched.copy(into.data(), bytes, offset - windows[0].begin);
    WindowCache::Get().Add(object_, windows[i].begin, std::move(fetched));
    return absl::OkStatus();
  });
}

}  // namespace dtensor::checkpoint
