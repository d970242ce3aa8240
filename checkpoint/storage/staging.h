#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace dtensor::checkpoint {

// A path made absolute, with its links followed as far as it exists.
std::string RealPath(const std::string& path);

// Makes a file or folder appear at its destination whole or not at all. It is built in a hidden
// folder beside the destination, which is locked meanwhile: so a later run can tell what a kill
// left, and clears it, from the work of a run that is still going.
class Staging {
 public:
  // Where the result is built. Other ranks write there too.
  static std::string PathFor(const std::string& destination);
  // Fails if the destination exists and may not be overwritten, or can't be replaced. It changes
  // nothing.
  static absl::Status CheckDestination(const std::string& destination, bool overwrite);
  // On the destination's file system. It counts what a kill left as free.
  static int64_t FreeBytes(const std::string& destination);

  // Creates the destination's parents, and PathFor(destination) if `is_folder`.
  static absl::StatusOr<std::unique_ptr<Staging>> Begin(const std::string& destination,
                                                        bool is_folder, bool overwrite);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  // Removes the hidden folder, with an unfinished result or the one that was replaced.
  ~Staging();

  // With `sync`, the files must have been synced, and this syncs the folders.
  absl::Status Commit(bool sync);

 private:
  Staging(std::string destination, bool overwrite);

  absl::Status Lock();
  // Puts back a destination that was moved aside, and then empties the hidden folder.
  absl::Status Clear() const;
  absl::Status Replace() const;

  const std::string destination_;
  const std::string folder_;
  const bool overwrite_;
  int lock_ = -1;
};

}  // namespace dtensor::checkpoint
