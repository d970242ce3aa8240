#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/base/internal/deadline.h"
#include "dtensor/sync/internal/meeting_place.h"

namespace dtensor::sync {

// Looks for a publisher that answers.
class Finder {
 public:
  Finder(MeetingPlace place, bool shares_memory)
      : place_(std::move(place)), shares_memory_(shares_memory) {}

  const MeetingPlace& place() const { return place_; }

  // Looks once, for its manifest. If that is Unavailable it pauses, but not past the deadline.
  absl::StatusOr<std::string> Find(const Deadline& deadline);
  // Whether a later publisher than that one is there, and answers.
  bool HasSuccessorOf(const std::string& id);
  // Leaves that publisher alone for a while, since a folder keeps the manifest of a dead one.
  void NoteFailure(std::string_view id, const absl::Status& cause);

 private:
  absl::StatusOr<std::string> LookOnce();

  const MeetingPlace place_;
  const bool shares_memory_;
  std::string failed_id_;
  absl::Status failure_;
  Deadline pause_{{}};
};

}  // namespace dtensor::sync
