#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"

// What a new checkpoint takes over from the one that it replaces.
namespace dtensor::checkpoint {

// Gives each file and folder of `built` the permissions of its like in `old`. Weights under a new
// name get those of the old weights.
absl::Status TakeOverPermissions(const std::filesystem::path& old,
                                 const std::filesystem::path& built);

// Moves to `replacement` all of `old` that is not the old checkpoint's own, and that `replacement`
// has no file of that name for. Its own are its weights, and with `replaces_config` its config and
// tokenizer. It may be repeated after a kill.
absl::Status MoveOtherFiles(const std::filesystem::path& old,
                            const std::filesystem::path& replacement, bool replaces_config);

// Those that are the old checkpoint's own.
std::vector<std::filesystem::path> OwnFilesOf(const std::filesystem::path& old,
                                              bool replaces_config);

absl::Status WouldBeLost(const std::string& path);
// Fails if replacing `old` by `built` would lose something that is no part of a model: a file whose
// name is taken by one with other contents, or by a folder, or a folder whose name a file takes.
absl::Status CheckNothingIsLost(const std::filesystem::path& old,
                                const std::filesystem::path& built);

// Whether each save writes the file of this path within a checkpoint anew.
bool IsReplacedWithModels(const std::filesystem::path& name);
// False if either can't be read.
bool HaveSameBytes(const std::filesystem::path& a, const std::filesystem::path& b);

}  // namespace dtensor::checkpoint
