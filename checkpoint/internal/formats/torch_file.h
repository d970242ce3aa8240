#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/file_entry.h"

namespace dtensor::checkpoint {

// Whether it starts as a ZIP archive or a pickle, and not as safetensors.
absl::StatusOr<bool> IsTorchFile(const File& file);

// Lists what torch.save wrote in `bytes` of one of the store's files, as a ZIP archive or in the
// format before PyTorch 1.6. Each storage that a tensor uses becomes an extent.
absl::StatusOr<std::vector<FileEntry>> ListTorchFile(int file, Range bytes,
                                                     const std::string& root_name,
                                                     ExtentStore& store);

}  // namespace dtensor::checkpoint
