#pragma once

#include <string_view>

#include "absl/status/statusor.h"

namespace dtensor::cli {

// Reads "25GB/s", "10GiB/s", "200Gb/s" and "200Gbps", in bytes per second.
absl::StatusOr<double> ParseRate(std::string_view text);

}  // namespace dtensor::cli
