#include "dtensor/checkpoint/internal/journal.h"

#include <sstream>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "dtensor/base/hash.h"

namespace dtensor::checkpoint {
namespace {

std::string SealOf(std::string_view job, std::string_view body) {
  return absl::StrFormat("%016x\n", Hasher().AddBytes(job).AddBytes(body).value());
}

// One word, even for no bytes.
std::string AsWord(std::string_view bytes) { return ":" + absl::Base64Escape(bytes); }

std::string ReadWord(std::istream& in) {
  std::string word, bytes;
  in >> word;
  absl::Base64Unescape(std::string_view(word).substr(1), &bytes);
  return bytes;
}

}  // namespace

Journal::Journal(std::string job, const ExtentStore& source, const ExtentStore& output, Save save,
                 std::chrono::milliseconds least_interval)
    : job_(std::move(job)),
      save_(std::move(save)),
      least_interval_(least_interval),
      next_save_(Clock::now() + least_interval),
      reads_(source),
      writes_(output) {}

bool Journal::Resume(std::string_view text) {
  const std::string_view body = text.substr(text.find('\n') + 1);
  if (!text.starts_with(SealOf(job_, body))) return false;
  std::istringstream in{std::string(body)};
  reads_.MergeOwn(ReadWord(in));
  writes_.MergeOwn(ReadWord(in));
  char kind = 0;
  for (int64_t start = 0; in >> kind >> start;) {
    if (kind == 'd') in >> done_[start];
    if (kind == 'n') notes_[start] = ReadWord(in);
  }
  return true;
}

absl::Status Journal::Add(Range done, const Checksums& its_reads, const Checksums& its_writes,
                          std::string note) {
  std::unique_lock lock(mutex_);
  reads_.MergeOwn(its_reads);
  writes_.MergeOwn(its_writes);
  if (!note.empty()) notes_[done.begin] = std::move(note);
  if (const auto after = done_.find(done.end); after != done_.end())
    done.end = done_.extract(after).mapped();
  const auto next = done_.lower_bound(done.begin);
  (next != done_.begin() && std::prev(next)->second == done.begin ? std::prev(next)->second
                                                                  : done_[done.begin]) = done.end;
  return Clock::now() < next_save_ ? absl::OkStatus() : SaveAndRelock(lock);
}

absl::Status Journal::SaveNow() {
  std::unique_lock lock(mutex_);
  return SaveAndRelock(lock);
}

absl::Status Journal::SaveAndRelock(std::unique_lock<std::mutex>& lock) {
  // The other threads wait while it is encoded, so a long one is saved less often. A clock would
  // also count the time for which a busy machine stops this thread.
  constexpr std::chrono::microseconds kPausePerByte(1);
  if (!save_) return absl::OkStatus();
  std::string body = absl::StrCat(AsWord(reads_.Encode()), "\n", AsWord(writes_.Encode()), "\n");
  for (const auto& [begin, end] : done_) absl::StrAppend(&body, "d ", begin, " ", end, "\n");
  for (const auto& [start, note] : notes_)
    absl::StrAppend(&body, "n ", start, " ", AsWord(note), "\n");
  const Clock::duration pause =
      std::max<Clock::duration>(least_interval_, kPausePerByte * std::ssize(body));
  next_save_ = Clock::time_point::max();
  lock.unlock();
  absl::Status saved = save_(SealOf(job_, body) + body);
  lock.lock();
  next_save_ = Clock::now() + pause;
  return saved;
}

std::vector<Range> Journal::GapsIn(Range all) const {
  std::vector<Range> gaps;
  for (const auto& [begin, end] : done_) {
    if (const Range gap{all.begin, std::min(begin, all.end)}; gap.begin < gap.end)
      gaps.push_back(gap);
    all.begin = std::max(all.begin, end);
  }
  if (all.begin < all.end) gaps.push_back(all);
  return gaps;
}

}  // namespace dtensor::checkpoint
