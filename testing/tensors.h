#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/testing/ranks.h"

// For the tests of operators and modules.
namespace dtensor::testing {

// The tensors of testing/golden/NAME.safetensors.
const std::map<std::string, Tensor>& Fixtures(std::string_view name);
std::string FixturePath(std::string_view name);

// Whether no element is further off than `tolerance` times the largest expected one, or than
// `tolerance` times `least_scale`. NaN and infinities must match.
::testing::AssertionResult IsClose(const Tensor& found, const Tensor& expected, double tolerance,
                                   double least_scale = 0);
::testing::AssertionResult IsClose(const DTensor& found, const Tensor& expected, double tolerance,
                                   double least_scale = 0);

using Floats = std::vector<float>;
// Collective. All of it, in row-major order.
Floats ValuesOf(const DTensor& x);
DTensor Spread(World& world, std::string_view layout, DimsView shape, const Floats& values);
DTensor LocalOf(World& world, DimsView shape, const Floats& values);

// What `body` throws, or OK.
absl::Status FailureOf(const std::function<void()>& body);

// OnRanks, in only the backend's last way.
void OnceOnRanks(int count, const RankBody& body);

}  // namespace dtensor::testing
