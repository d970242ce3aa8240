#include "dtensor/checkpoint/internal/formats/step_folders.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "dtensor/base/internal/json_reader.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/storage/file.h"

namespace dtensor::checkpoint {
namespace {

constexpr const char* kPointers = "latest?(_checkpointed_iteration.txt)";
// DeepSpeed's, verl's and Megatron's.
constexpr const char* kSteps = "@(global_step?(_)+([0-9])|iter_+([0-9])|release)";

absl::StatusOr<std::string> Follow(const std::string& pointer) {
  DT_ASSIGN_OR_RETURN(const std::string text, ReadDocumentFile(pointer));
  const std::string name(absl::StripAsciiWhitespace(text));
  Paths names = {name};
  if (int64_t step = 0; absl::SimpleAtoi(name, &step))
    names = {absl::StrFormat("iter_%07d", step), absl::StrCat("global_step_", step), name};
  for (const std::string& one : names) {
    std::string path = std::filesystem::path(pointer).parent_path() / one;
    if (!one.empty() && one.find('/') == std::string::npos && !one.starts_with('.') &&
        IsFolder(path))
      return path;
  }
  return Damaged(Quoted(pointer), " names the step ", Quoted(name),
                 ", whose folder is missing; name a step's folder");
}

}  // namespace

absl::StatusOr<std::string> FindStepFolder(const Folder& folder, const Paths& loose_files) {
  // verl leaves its data loader's state beside its models' folders.
  const bool has_loose_weights = std::ranges::any_of(
      loose_files, [](const std::filesystem::path& file) { return file.filename() != "data.pt"; });
  if (const Paths pointers = folder.Find({kPointers}); !pointers.empty()) {
    absl::StatusOr<std::string> step = Follow(pointers.front());
    if (step.ok() || !has_loose_weights) return step;
  }
  Paths steps = has_loose_weights ? Paths() : folder.folders();
  // verl keeps each of its models in a folder within the step's.
  std::erase_if(steps, [](const std::filesystem::path& inner) {
    return !MatchesAny(inner.filename(), {kSteps, "actor", "critic", "dist_ckpt"});
  });
  if (steps.size() <= 1) return steps.empty() ? "" : steps.front();
  return Invalid(Quoted(folder.path()),
                 " has several checkpoints, and no 'latest' file; name one, like ",
                 Quoted(steps.front().ends_with("actor") ? steps.front() : steps.back()));
}

std::string LatestStepIn(const Folder& folder) {
  const Paths pointers = folder.Find({kPointers});
  return pointers.empty() ? "" : Follow(pointers.front()).value_or("");
}

std::string FindRunFolder(const std::string& folder) {
  const std::filesystem::path real = RealPath(folder);
  return MatchesAny(real.filename(), {kSteps}) &&
                 !Folder(real.parent_path()).Find({kPointers}).empty()
             ? real.parent_path().string()
             : "";
}

}  // namespace dtensor::checkpoint
