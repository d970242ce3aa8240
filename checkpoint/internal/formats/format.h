#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/folder.h"
#include "dtensor/checkpoint/internal/formats/readers.h"

namespace dtensor::checkpoint {

struct Format;

// The files that make up a checkpoint, recognised by their names.
struct FoundFiles {
  // `path` is a folder, a file or a pattern. With `has_layout`, each rank may have any folder.
  static absl::StatusOr<FoundFiles> At(const std::string& path, bool has_layout);

  const Format* format;
  // The files of tensors, or else those that list them.
  Paths paths;
  // Whether the user named them, and not their folder.
  bool are_named;
  // The folder of the files, and then the trainer's folders around it.
  Paths folders = {};
};

// One kind of checkpoint. Its reader's file defines it, and the table in format.cc lists it.
struct Format {
  // Empty if the folder has none of this kind.
  absl::StatusOr<Paths> (*find_in)(const Folder& folder, bool has_layout);
  // The pattern for the name of the first file, however it was found. Null if only `find_in` tells.
  const char* first_file;
  // Reads what describes the tensors into `contents`, whose config is loaded already. Damage is a
  // DataLoss.
  absl::Status (*read)(const FoundFiles& found, const SourceOptions& options, Contents& contents);
  // Fails if the names show that files are missing. Null if what is read shows that.
  absl::Status (*check_names)(const Paths& paths, bool has_layout) = nullptr;
};

extern const Format kRanksWithManifest;
extern const Format kDistributedCheckpoint;
extern const Format kShardedSafetensors;
extern const Format kHuggingFace;
extern const Format kZero;
extern const Format kMegatronRanks;
extern const Format kVerl;
// Whatever no other format takes: files of whole tensors, or one for each rank.
extern const Format kLooseFiles;

}  // namespace dtensor::checkpoint
