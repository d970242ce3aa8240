#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "dtensor/checkpoint/internal/storage/checksums.h"

namespace dtensor::checkpoint {

// What one rank has finished of a checkpoint, with all that a later run needs to go on from there
// without reading it again. Thread-safe.
class Journal {
 public:
  using Save = std::function<absl::Status(const std::string& text)>;

  // `job` names the work. `save` may be null; otherwise it is called now and then, by Add.
  Journal(std::string job, const ExtentStore& source, const ExtentStore& output, Save save,
          std::chrono::milliseconds least_interval);

  // Takes over what `save` was once given. Text that is damaged, or of another job, counts for
  // nothing.
  bool Resume(std::string_view text);

  // `done` is in any unit, such as bytes or parts. The sums are of just that work.
  absl::Status Add(Range done, const Checksums& its_reads, const Checksums& its_writes,
                   std::string note = {});
  absl::Status SaveNow();

  // These are for when nothing is being added.
  std::vector<Range> GapsIn(Range all) const;
  // By the start of their work.
  const std::map<int64_t, std::string>& notes() const { return notes_; }
  Checksums& reads() { return reads_; }
  Checksums& writes() { return writes_; }

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status SaveAndRelock(std::unique_lock<std::mutex>& lock);

  const std::string job_;
  const Save save_;
  const Clock::duration least_interval_;
  std::mutex mutex_;
  Clock::time_point next_save_;
  // From the start of each run to its end.
  std::map<int64_t, int64_t> done_;
  std::map<int64_t, std::string> notes_;
  Checksums reads_;
  Checksums writes_;
};

}  // namespace dtensor::checkpoint
