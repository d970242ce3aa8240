#include "dtensor/checkpoint/storage/replacing.h"

#include <algorithm>
#include <cstdio>
#include <fstream>

#include "dtensor/checkpoint/storage/file.h"
#include "dtensor/checkpoint/storage/model_files.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {
namespace {

namespace fs = std::filesystem;

fs::file_type KindOf(const fs::path& path) {
  std::error_code error;
  return fs::symlink_status(path, error).type();
}

bool IsRealFolder(const fs::path& path) { return KindOf(path) == fs::file_type::directory; }

bool IsWeights(const fs::path& path) {
  return !IsRealFolder(path) && IsWeightsFile(path.filename());
}

bool HaveSameBytes(const fs::path& a, const fs::path& b) {
  std::error_code error;
  if (!fs::is_regular_file(a, error)) return false;
  std::ifstream first(a, std::ios::binary);
  std::ifstream second(b, std::ios::binary);
  using Bytes = std::istreambuf_iterator<char>;
  return first && second && std::equal(Bytes(first), Bytes(), Bytes(second), Bytes());
}

// Where `to` has the name already, its file stays, and folders are merged.
absl::Status MoveEntry(const fs::path& from, const fs::path& to) {
  if (KindOf(to) == fs::file_type::not_found)
    return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : WriteError(to);
  if (!IsRealFolder(from)) return absl::OkStatus();
  for (const fs::path& entry : EntriesOf(from))
    DT_RETURN_IF_ERROR(MoveEntry(entry, to / entry.filename()));
  return absl::OkStatus();
}

// The names of `old` that only make up its checkpoint.
bool IsOwnFile(const fs::path& entry, const std::vector<fs::path>& weights,
               const fs::path& replacement, bool replaces_config) {
  const std::string name = entry.filename();
  if (IsRealFolder(entry)) return false;
  if (IsWeightsFile(name)) return true;
  if (name == "manifest.json") {
    return std::ranges::any_of(
        weights, [](auto& one) { return one.filename().string().starts_with("rank-"); });
  }
  // Beside a model these are an adapter of the user's, unless a new adapter replaces them.
  for (const std::string stem : {"adapter_model", "diffusion_pytorch_model"}) {
    const std::string pattern = stem + "?(-+([0-9])-of-+([0-9])).@(safetensors|bin)?(.index.json)";
    if (!MatchesAny(name, {pattern.c_str()})) continue;
    return std::ranges::any_of(EntriesOf(replacement), [&](const fs::path& one) {
      return MatchesAny(one.filename(), {pattern.c_str()});
    });
  }
  return replaces_config && !weights.empty() && name != "adapter_config.json" &&
         IsConfigOrTokenizerFile(name);
}

}  // namespace

absl::Status TakeOverPermissions(const fs::path& old, const fs::path& built) {
  if (IsRealFolder(old) != IsRealFolder(built)) return absl::OkStatus();
  const std::vector<fs::path> before = EntriesOf(old);
  const auto weights = std::ranges::find_if(
      before, [](const fs::path& one) { return IsWeights(one) && one.extension() != ".json"; });
  for (const fs::path& entry : EntriesOf(built)) {
    const fs::path like = old / entry.filename();
    if (KindOf(like) != fs::file_type::not_found) {
      DT_RETURN_IF_ERROR(TakeOverPermissions(like, entry));
    } else if (weights != before.end() &&
               (IsWeights(entry) || entry.filename() == "manifest.json")) {
      DT_RETURN_IF_ERROR(CopyPermissions(*weights, entry));
    }
  }
  return CopyPermissions(old, built);
}

absl::Status MoveOtherFiles(const fs::path& old, const fs::path& replacement,
                            bool replaces_config) {
  const std::vector<fs::path> entries = EntriesOf(old);
  std::vector<fs::path> weights;
  std::ranges::copy_if(entries, std::back_inserter(weights), IsWeights);
  for (const fs::path& entry : entries) {
    if (IsOwnFile(entry, weights, replacement, replaces_config)) continue;
    DT_RETURN_IF_ERROR(MoveEntry(entry, replacement / entry.filename()));
  }
  return absl::OkStatus();
}

absl::Status CheckNothingIsLost(const fs::path& old, const fs::path& built) {
  for (const fs::path& entry : EntriesOf(old)) {
    const fs::path like = built / entry.filename();
    if (KindOf(like) == fs::file_type::not_found) continue;
    if (IsRealFolder(entry) && IsRealFolder(like)) {
      DT_RETURN_IF_ERROR(CheckNothingIsLost(entry, like));
    } else if (IsRealFolder(entry) || IsRealFolder(like) ||
               !(IsSavedWithModels(entry.filename()) || HaveSameBytes(entry, like))) {
      return Invalid(Quoted(entry.string()),
                     " is not a checkpoint's own, and the source has another of that name; move or "
                     "remove one of them");
    }
  }
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
