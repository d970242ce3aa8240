#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/base/internal/descriptor.h"

namespace dtensor::checkpoint {

// A path made absolute, with its links followed as far as it exists.
std::string RealPath(const std::string& path);

// Makes a file or folder appear at its destination whole or not at all. It is built in a hidden
// folder beside the destination, which is locked meanwhile: so a later run can tell what a kill
// left, and clears it, from the work of a run that is still going.
//
// An empty mount point, or the current folder, can't be renamed over. The result is then built
// inside it, and its weights are moved into place last.
class Staging {
 public:
  struct Options {
    bool is_folder = true;
    bool overwrite = false;
    // Whether the old checkpoint's config and tokenizer go with its weights.
    bool replaces_config = false;
  };

  // Where the result is built. Other ranks write there too.
  static std::string PathFor(const std::string& destination);
  // Fails if the destination holds anything and may not be overwritten, or can't be replaced. It
  // changes nothing.
  static absl::Status CheckDestination(const std::string& destination, const Options& options);
  // On the destination's file system. It counts what a kill left as free.
  static int64_t FreeBytes(const std::string& destination);
  // Whether that file system can clone files.
  static bool CanClone(const std::string& destination);

  // Creates the destination's parents, and PathFor(destination) if that is a folder.
  static absl::StatusOr<std::unique_ptr<Staging>> Begin(const std::string& destination,
                                                        const Options& options);
  // Removes the hidden folder, with an unfinished result or the one that was replaced.
  ~Staging();

  // All that Commit needs and that changes nothing at the destination. With `sync`, the files must
  // have been synced, and these two sync the folders.
  absl::Status Prepare(bool sync) const;
  absl::Status Commit(bool sync) const;

 private:
  Staging(std::string destination, const Options& options);

  absl::Status Lock();
  // Puts back a destination that was moved aside, or else the user's files in it, and then empties
  // the hidden folder.
  absl::Status Clear() const;
  absl::Status RescueFromReplaced() const;
  absl::Status Replace() const;
  absl::Status MoveIn() const;

  const std::string destination_;
  const std::string folder_;
  const Options options_;
  Descriptor lock_;
};

}  // namespace dtensor::checkpoint
