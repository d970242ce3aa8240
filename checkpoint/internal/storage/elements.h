#pragma once

#include "dtensor/checkpoint/internal/storage/checksums.h"
#include "dtensor/models/internal/part_map.h"
#include "dtensor/models/internal/stored_type.h"
#include "dtensor/models/internal/values.h"

// Checkpoints speak of tensors and their elements in the words of models/.
namespace dtensor::checkpoint {
using namespace models;
}
