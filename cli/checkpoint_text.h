#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>

#include "dtensor/checkpoint/checkpoint.h"

// What inspect, verify and diff all say of a checkpoint.
namespace dtensor::cli {

// The largest int64_t, if the sum overflows.
int64_t BytesOf(const Checkpoint& checkpoint);
// "3 tensors, 1.5 MiB".
std::string Summarise(const Checkpoint& checkpoint);
void PrintWarnings(const Checkpoint& checkpoint, std::ostream& err);

}  // namespace dtensor::cli
