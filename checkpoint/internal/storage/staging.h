#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/base/internal/descriptor.h"

namespace dtensor::checkpoint {

inline constexpr const char* kHiddenSuffix = ".dtensor-partial";

absl::Status AlreadyThere(const std::string& destination);
// Refuses a folder such as that of a whole training run: it has folders, and no weights of its own.
absl::Status CheckHoldsNoOtherThings(const std::string& folder, const std::string& shown_as);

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
    // Unless empty, it names the work. What an earlier run of the same work has left is then kept,
    // if `files` are all there.
    std::string job = {};
    std::vector<std::string> files = {};
  };

  // Where the result is built. Other ranks write there too.
  static std::string PathFor(const std::string& destination);
  // Fails if the destination holds anything and may not be overwritten, or can't be replaced. It
  // changes nothing.
  static absl::Status CheckDestination(const std::string& destination, const Options& options);
  // Where a rank of the job notes its progress.
  static std::string JournalPath(const std::string& destination, int rank);
  // On the destination's file system. It counts what a kill left as free.
  static int64_t FreeBytes(const std::string& destination);
  // Whether that file system can clone files.
  static bool CanClone(const std::string& destination);

  // Creates the destination's parents, and PathFor(destination) if that is a folder.
  static absl::StatusOr<std::unique_ptr<Staging>> Begin(const std::string& destination,
                                                        const Options& options);
  // Removes the hidden folder, with an unfinished result or the one that was replaced.
  ~Staging();
  // Has the destructor leave an unfinished result, for the same job to go on with.
  void Keep() { is_kept_ = true; }
  bool has_resumed() const { return has_resumed_; }
  // Before the files stop being what the journals say.
  void ForgetJob();

  // All that Commit needs and that changes nothing at the destination. With `sync`, the files must
  // have been synced, and these two sync the folders.
  absl::Status Prepare(bool sync) const;
  absl::Status Commit(bool sync) const;

 private:
  Staging(std::string destination, const Options& options);

  absl::Status Lock();
  bool TakeOverEarlierRun() const;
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
  bool is_kept_ = false;
  bool has_resumed_ = false;
};

}  // namespace dtensor::checkpoint
