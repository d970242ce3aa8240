#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/options.h"
#include "dtensor/placement/bound_layout.h"

// Opening a checkpoint, and the readers that several formats share. They read only what describes
// the tensors, and fill in `contents`, whose config is loaded already. Damage is a DataLoss.
namespace dtensor::checkpoint {

// Whether any of a box of a tensor will be read. Looking into a DCP's chunk costs several reads, so
// a rank that loads its own pieces leaves the rest alone.
using WillRead = std::function<bool(const std::string& name, const Box& box)>;

struct SourceOptions {
  OpenOptions open;
  // From a plan, for bare rank files where `open` has no layout.
  const std::map<std::string, BoundLayout>* planned = nullptr;
  WillRead will_read = nullptr;
  // With `will_read`, whether the entries that are not tensors will be read too.
  bool will_read_others = false;
  // A trainer's files of its other state are then only copied.
  bool leaves_training_files = false;
};

// Finds out what is at `path`, and reads it.
absl::StatusOr<Contents> OpenContents(const std::string& path, const SourceOptions& options);

// For Model::open_adapter. It checks the files' checksums at once.
absl::StatusOr<std::shared_ptr<const Model>> OpenAdapter(const std::string& folder);

// safetensors or torch.save files of whole tensors, or PyTorch's sharded safetensors. With an
// index, `files` is empty.
absl::Status ReadFiles(const std::vector<std::string>& files, const std::string& index,
                       Contents& contents);

// Whether it is a torch.save file with a DTensor or a ShardedTensor.
bool HoldsSavedShards(const std::string& file);

// `files` are in any order, and their names differ only in numbers. Without a layout in `options`
// they hold saved shards.
absl::Status ReadBareRanks(const std::vector<std::string>& files, const SourceOptions& options,
                           Contents& contents);

}  // namespace dtensor::checkpoint
