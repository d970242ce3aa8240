#include "dtensor/checkpoint/internal/storage/extent_store.h"

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::checkpoint {

int ExtentStore::AddExtent(int file, const std::string& name, Range bytes,
                           std::optional<uint32_t> crc) {
  const auto [known, is_new] = index_of_name_.try_emplace(name, names_.size());
  if (is_new) names_.emplace_back(known->first);
  extents_.push_back({file, known->second, bytes.begin, bytes.size(), crc});
  return extent_count() - 1;
}

std::string ExtentStore::TensorOf(int extent) const {
  return "tensor " + Quoted(names_[extents_[extent].name]);
}

std::string ExtentStore::FileOf(int extent) const {
  return Quoted(files_.shown_as(extents_[extent].file));
}

absl::Status ExtentStore::Read(int extent, int64_t offset, int64_t bytes, void* destination) const {
  const auto file = files_.Open(extents_[extent].file);
  const absl::Status status =
      file.ok() ? (*file)->Read(extents_[extent].offset + offset, bytes, destination)
                : file.status();
  bytes_read_.fetch_add(bytes, std::memory_order_relaxed);
  return status.ok() ? status : WithContext(status, TensorOf(extent));
}

absl::Status ExtentStore::Write(int extent, int64_t offset, int64_t bytes, const void* data,
                                bool start_syncing) const {
  const auto file = files_.Open(extents_[extent].file);
  const int64_t position = extents_[extent].offset + offset;
  absl::Status status = file.ok() ? (*file)->Write(position, bytes, data) : file.status();
  if (!status.ok()) return WithContext(status, TensorOf(extent));
  if (start_syncing) (*file)->StartSyncing(position, bytes);
  return status;
}

}  // namespace dtensor::checkpoint
