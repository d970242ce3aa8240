#include "dtensor/testing/tensors.h"

#include <cmath>
#include <mutex>

#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/testing/layouts.h"

namespace dtensor::testing {

std::string FixturePath(std::string_view name) {
  return "testing/golden/" + std::string(name) + ".safetensors";
}

const std::map<std::string, Tensor>& Fixtures(std::string_view name) {
  static std::mutex mutex;
  static std::map<std::string, std::map<std::string, Tensor>> files;
  const std::lock_guard lock(mutex);
  std::map<std::string, Tensor>& tensors = files[std::string(name)];
  if (!tensors.empty()) return tensors;
  const Checkpoint file = OrThrow(Checkpoint::Open(FixturePath(name)));
  for (const Checkpoint::Entry& entry : file.entries())
    tensors[entry.name] = OrThrow(file.Read(entry.name));
  return tensors;
}

::testing::AssertionResult IsClose(const Tensor& found, const Tensor& expected, double tolerance,
                                   double least_scale) {
  if (found.shape() != expected.shape())
    return ::testing::AssertionFailure() << found << " hasn't the shape of " << expected;
  const std::vector<double> ours = found.ToVector<double>(), theirs = expected.ToVector<double>();
  double scale = least_scale;
  for (const double value : theirs)
    scale = std::isfinite(value) ? std::max(scale, std::abs(value)) : scale;
  for (size_t i = 0; i < ours.size(); ++i) {
    const bool is_same = ours[i] == theirs[i] || (std::isnan(ours[i]) && std::isnan(theirs[i]));
    if (is_same || std::abs(ours[i] - theirs[i]) <= tolerance * scale) continue;
    return ::testing::AssertionFailure() << "element " << i << " is " << ours[i] << ", not "
                                         << theirs[i] << ", on a scale of " << scale;
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult IsClose(const DTensor& found, const Tensor& expected, double tolerance,
                                   double least_scale) {
  const Tensor whole = OrThrow(found.FullTensor());
  if (!found.layout().mesh().Contains(found.world().rank())) return ::testing::AssertionSuccess();
  return IsClose(whole, expected, tolerance, least_scale);
}

Floats ValuesOf(const DTensor& x) { return OrThrow(x.FullTensor()).ToVector<float>(); }

DTensor Spread(World& world, std::string_view layout, DimsView shape, const Floats& values) {
  return OrThrow(DTensor::FromWhole(world, Tensor::FromVector(shape, values), L(layout)));
}

DTensor LocalOf(World& world, DimsView shape, const Floats& values) {
  return DTensor::Local(world, Tensor::FromVector(shape, values, world.allocator()));
}

absl::Status FailureOf(const std::function<void()>& body) try {
  body();
  return absl::OkStatus();
} catch (const Error& error) {
  return error.status();
}

void OnceOnRanks(int count, const RankBody& body) {
  EXPECT_OK(TryOnRanks(count, body, EveryWay().back()));
}

}  // namespace dtensor::testing
