#include "dtensor/sync/internal/finder.h"

#include "dtensor/base/status_util.h"
#include "dtensor/sync/internal/connection.h"
#include "dtensor/sync/internal/job.h"

namespace dtensor::sync {

void Finder::NoteFailure(std::string_view id, const absl::Status& cause) {
  failed_id_ = id;
  failure_ = cause;
  pause_ = Deadline(std::chrono::milliseconds(500));
}

absl::StatusOr<std::string> Finder::LookOnce() {
  DT_ASSIGN_OR_RETURN(std::string bytes, place_.Look());
  if (Manifest::IdIn(bytes) == failed_id_ && !pause_.has_passed()) return failure_;
  const Manifest manifest = Manifest::Decode(bytes);
  absl::Status answer =
      Connection(manifest, shares_memory_).Call(0, Request::kPing, {}, kLease).status();
  if (answer.ok()) return bytes;
  NoteFailure(manifest.id, answer);
  return answer;
}

bool Finder::HasSuccessorOf(const std::string& id) {
  if (!place_.HasOtherThan(id)) return false;
  const absl::StatusOr<std::string> manifest = LookOnce();
  return manifest.ok() && Manifest::IdIn(*manifest) != id;
}

absl::StatusOr<std::string> Finder::Find(const Deadline& deadline) {
  absl::StatusOr<std::string> found = LookOnce();
  if (IsPassing(found.status())) std::this_thread::sleep_for(std::min(deadline.left(), kTurn / 2));
  return found;
}

}  // namespace dtensor::sync
