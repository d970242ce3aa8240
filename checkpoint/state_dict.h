#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/checkpoint/options.h"
#include "dtensor/dtensor/distributed_tensor.h"

#pragma GCC visibility push(default)

// Every call here is made by all the ranks of the world, on a file system that they share, and
// gives them all the same status. A failure leaves the world usable. Ranks may pass different
// tensors, as pipeline stages do.
namespace dtensor {

// Tensors by name.
using StateDict = std::map<std::string, DTensor>;

struct SaveOptions {
  // Replaces the checkpoint at the path. Other files there stay.
  bool overwrite = false;
  // Waits until the checkpoint is on the disk before it is renamed into place.
  bool sync = true;
  StreamingOptions streaming = {};
  // The rest are for state that comes from PyTorch. Every rank gives them for all ranks' entries.
  // What is not a tensor, as torch.save writes it.
  std::map<std::string, std::string> other_entries = {};
  // Where an entry stood in a nested state dict: keys, and positions in lists.
  std::map<std::string, std::vector<std::variant<std::string, int64_t>>> paths = {};
  // For integer tensors that carry a type that dtensor lacks: its name, like "u32" or "c64".
  std::map<std::string, std::string> stored_types = {};
};

// Writes a folder in PyTorch's DCP format, whole or not at all. Replicas are written once, by
// turns, and a Partial is reduced first. Every rank of a tensor's layout must pass that tensor.
absl::Status SaveStateDict(World& world, const std::string& path, const StateDict& state,
                           const SaveOptions& options = {});

// A save whose files are being written in the background. The world must outlive it.
class [[nodiscard]] PendingSave {
 public:
  class Job;
  // Internal.
  explicit PendingSave(std::unique_ptr<Job> job);
  PendingSave(PendingSave&&) noexcept;
  // Waits, and prints a failure that Wait has not returned.
  ~PendingSave();

  // Whether this rank has written its part, so that Wait would wait only for the others.
  bool IsDone() const;
  // Collective the first time. The checkpoint appears in this call.
  absl::Status Wait();

 private:
  std::unique_ptr<Job> job_;
};

// Returns once this rank's part is copied to host memory. The tensors may then change.
PendingSave SaveStateDictAsync(World& world, const std::string& path, const StateDict& state,
                               const SaveOptions& options = {});

struct LoadOptions {
  // As for Reshard.
  std::vector<std::string> transforms = {};
  OpenOptions source = {};
  StreamingOptions streaming = {};
  // Called on every rank with each warning. By default, rank 0 prints them to standard error.
  std::function<void(const std::string&)> on_warning = nullptr;
  // Converts among f64, f32, f16 and bf16 where a tensor's dtype is not the stored one. A value
  // that doesn't fit is an error.
  bool converts_floats = false;
};

// Not collective. The checkpoint as a load sees it, after its transforms, without the look at every
// chunk that Checkpoint::Open takes. Only its entries that aren't tensors may be read.
absl::StatusOr<Checkpoint> OutlineCheckpoint(const std::string& path,
                                             const LoadOptions& options = {});

// Fills the tensors of `state` from a checkpoint in any format, which may have others too. Each
// rank reads only its own pieces, and together they check the checksums. After a failure the
// tensors hold anything.
absl::Status LoadStateDictInto(World& world, const std::string& path, const StateDict& state,
                               const LoadOptions& options = {});

// Makes and fills all the checkpoint's tensors. `layout` is short text, a preset like "tp=4:llama",
// JSON, or a file.
absl::StatusOr<StateDict> LoadStateDict(World& world, const std::string& path,
                                        const std::string& layout, const LoadOptions& options = {});

}  // namespace dtensor

#pragma GCC visibility pop
