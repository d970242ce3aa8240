#include "dtensor/checkpoint/internal/disk_journal.h"

#include <cstdio>
#include <filesystem>
#include <fstream>

#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/files.h"

namespace dtensor::checkpoint {
namespace {

constexpr std::chrono::seconds kSyncInterval(30);

std::string ContentsOf(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// A journal that is lost or torn only costs time, so its failures are no errors.
void Replace(const std::string& path, const std::string& text) {
  const std::string next = path + ".next";
  std::ofstream(next, std::ios::binary) << text;
  // Replacing a file by a rename would make ext4 write it out first.
  std::remove(path.c_str());
  std::rename(next.c_str(), path.c_str());
}

}  // namespace

DiskJournal::DiskJournal(std::string path, const FileSet& files, bool syncs)
    : synced_path_(std::move(path)),
      path_(synced_path_ + "-" + ContentsOf("/proc/sys/kernel/random/boot_id").substr(0, 36)),
      files_(files),
      next_sync_(syncs ? std::chrono::steady_clock::now() + kSyncInterval
                       : std::chrono::steady_clock::time_point::max()) {}

void DiskJournal::Restore(Journal& journal) const {
  for (const std::string& path : {path_, path_ + ".next", synced_path_}) {
    if (journal.Resume(ContentsOf(path))) return;
  }
}

absl::Status DiskJournal::Save(const std::string& text) {
  Replace(path_, text);
  if (std::chrono::steady_clock::now() < next_sync_) return absl::OkStatus();
  DT_RETURN_IF_ERROR(SyncFiles(files_));
  DT_RETURN_IF_ERROR(WriteFile(synced_path_, text));
  const std::filesystem::path folder = std::filesystem::path(synced_path_).parent_path();
  if (const auto job = File::OpenForReading(folder / "job"); job.ok())
    DT_RETURN_IF_ERROR(job->Sync());
  for (const std::filesystem::path& each : {folder / "new", folder}) SyncFolder(each);
  next_sync_ = std::chrono::steady_clock::now() + kSyncInterval;
  return absl::OkStatus();
}

absl::Status SyncFiles(const FileSet& files) {
  for (int file = 0; file < files.size(); ++file) {
    if (!files.WasOpened(file)) continue;
    DT_ASSIGN_OR_RETURN(const auto opened, files.Open(file));
    DT_RETURN_IF_ERROR(opened->Sync());
  }
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
