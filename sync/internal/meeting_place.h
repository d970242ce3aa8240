#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/collectives/store.h"
#include "dtensor/sync/internal/manifest.h"

namespace dtensor::sync {

// Where a publisher leaves its manifest: a store on this host, in a folder, or at a TCP port.
class MeetingPlace {
 public:
  static absl::StatusOr<MeetingPlace> Create(const std::string& name, const std::string& meet);

  bool is_on_this_host() const { return meet_.empty(); }
  // "'policy' on this host".
  std::string ToString() const;

  // The manifest is there at least as long as the result lives.
  absl::StatusOr<std::unique_ptr<Store>> Announce(const Manifest& manifest) const;
  // Doesn't wait for one: it is then Unavailable. A folder may have that of a publisher that ended.
  absl::StatusOr<std::string> Look() const;
  // Only in a folder can a publisher take the place of one that still runs.
  bool HasOtherThan(const std::string& id) const;

 private:
  absl::StatusOr<std::unique_ptr<Store>> Open(bool is_server) const;
  absl::StatusOr<std::string> Get(const std::string& key) const;

  std::string name_;
  std::string meet_;
  // Of a TCP port.
  std::string host_;
  int port_ = 0;
};

}  // namespace dtensor::sync
