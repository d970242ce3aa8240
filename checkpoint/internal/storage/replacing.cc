#include "dtensor/checkpoint/internal/storage/replacing.h"

#include <algorithm>
#include <cstdio>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/storage/file.h"
#include "dtensor/checkpoint/internal/storage/model_files.h"

namespace dtensor::checkpoint {
namespace {

namespace fs = std::filesystem;

fs::file_type KindOf(const fs::path& path) {
  if (s3::IsUrl(path.string()))
    return IsFolder(path)     ? fs::file_type::directory
           : PathExists(path) ? fs::file_type::regular
                              : fs::file_type::not_found;
  std::error_code error;
  return fs::symlink_status(path, error).type();
}

bool IsRealFolder(const fs::path& path) { return KindOf(path) == fs::file_type::directory; }

bool IsWeights(const fs::path& path) {
  const std::string name = path.filename();
  return !IsRealFolder(path) && (IsMainWeightsFile(name) || IsAddedWeightsFile(name));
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

// Tells the files that only make up the checkpoint in a folder.
class OwnFiles {
 public:
  OwnFiles(const std::vector<fs::path>& entries, bool replaces_config)
      : replaces_config_(replaces_config) {
    for (const fs::path& entry : entries) {
      if (IsRealFolder(entry)) continue;
      const std::string name = entry.filename();
      has_model_ |= IsMainWeightsFile(name);
      has_added_ |= IsAddedWeightsFile(name);
      has_ranks_ |= IsWeightsFile(name) && name.starts_with("rank-");
    }
  }

  bool Has(const fs::path& entry) const {
    const std::string name = entry.filename();
    if (IsRealFolder(entry)) return false;
    if (IsMainWeightsFile(name)) return true;
    if (name == "manifest.json") return has_ranks_;
    // Beside a model, an adapter is the user's.
    if (IsAddedWeightsFile(name)) return !has_model_;
    if (name == "adapter_config.json" && has_model_ && has_added_) return false;
    return replaces_config_ && (has_model_ || has_added_) && IsConfigOrTokenizerFile(name);
  }

 private:
  const bool replaces_config_;
  bool has_model_ = false;
  bool has_added_ = false;
  bool has_ranks_ = false;
};

absl::Status CheckNoFileIsLost(const fs::path& old, const fs::path& built, const fs::path& folder) {
  for (const fs::path& entry : EntriesOf(old / folder)) {
    const fs::path name = folder / entry.filename(), like = built / name;
    if (KindOf(like) == fs::file_type::not_found) continue;
    if (IsRealFolder(entry) && IsRealFolder(like)) {
      DT_RETURN_IF_ERROR(CheckNoFileIsLost(old, built, name));
    } else if (IsRealFolder(entry) || IsRealFolder(like) ||
               !(IsReplacedWithModels(name) || HaveSameBytes(entry, like))) {
      return WouldBeLost(entry);
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool HaveSameBytes(const fs::path& a, const fs::path& b) {
  constexpr int64_t kBlockBytes = 1 << 20;
  const absl::StatusOr<File> first = File::OpenForReading(a), second = File::OpenForReading(b);
  if (!first.ok() || !second.ok() || first->size() != second->size()) return false;
  for (int64_t at = 0; at < first->size(); at += kBlockBytes) {
    const Range block{at, std::min(at + kBlockBytes, first->size())};
    const absl::StatusOr<std::string> bytes = first->ReadText(block);
    if (!bytes.ok() || bytes != second->ReadText(block)) return false;
  }
  return true;
}

bool IsReplacedWithModels(const fs::path& name) {
  // A subfolder of the user's may hold another model.
  return IsSavedWithModels(name.filename()) &&
         std::ranges::all_of(name.parent_path(), [](const fs::path& folder) {
           return MatchesAny(folder, {"+([0-9])_[A-Z]*", "huggingface", "tokenizer"});
         });
}

absl::Status WouldBeLost(const std::string& path) {
  return Invalid(Quoted(path),
                 " is not a checkpoint's own, and the source has another of that name; move or "
                 "remove one of them");
}

std::vector<fs::path> OwnFilesOf(const fs::path& old, bool replaces_config) {
  std::vector<fs::path> entries = EntriesOf(old);
  const OwnFiles own(entries, replaces_config);
  std::erase_if(entries, [&](const fs::path& entry) { return !own.Has(entry); });
  return entries;
}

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
  const OwnFiles own(entries, replaces_config);
  for (const fs::path& entry : entries) {
    if (own.Has(entry)) continue;
    DT_RETURN_IF_ERROR(MoveEntry(entry, replacement / entry.filename()));
  }
  return absl::OkStatus();
}

absl::Status CheckNothingIsLost(const fs::path& old, const fs::path& built) {
  return CheckNoFileIsLost(old, built, "");
}

}  // namespace dtensor::checkpoint
