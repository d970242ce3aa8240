#pragma once

#include <string>

#include "dtensor/checkpoint/internal/formats/contents.h"

namespace dtensor::checkpoint {

// Fills `contents.settings` from Megatron's "args", if its entries or the folder have them.
void ReadMegatronSettings(const std::string& folder, Contents& contents);

}  // namespace dtensor::checkpoint
