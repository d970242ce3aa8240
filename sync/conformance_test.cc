#include <random>

#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/join.h"
#include "dtensor/sync/publisher.h"
#include "dtensor/sync/subscriber.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

std::string SharedName(World& world) {
  const Tensor random = Tensor::Full({1}, int64_t{std::random_device()()}, DType::kI64);
  OrThrow(Broadcast(world, world.ranks(), random, 0));
  return std::to_string(random.ToVector<int64_t>()[0]);
}

TEST(WeightSync, GoesFromTheWorldsDeviceToItInAnotherLayout) {
  OnRanks(2, [](World& world) {
    const std::string name = SharedName(world);
    const DTensor trained = OrThrow(DTensor::Zeros(world, {7, 5}, DType::kF32, L("x=2:S(0)")));
    const DTensor served = OrThrow(DTensor::Zeros(world, {7, 5}, DType::kBF16, L("x=2:S(1)")));
    const DTensor whole = OrThrow(DTensor::Zeros(world, {7, 5}, DType::kF32, L("x=2:R")));
    ASSERT_EQ(served.local().device(), world.device());
    Publisher publisher =
        OrThrow(Publisher::Create(world, name, StateDict{{"w", trained}, {"tied", trained}}));
    Subscriber subscriber =
        OrThrow(Subscriber::Create(world, name, StateDict{{"w", served}, {"tied", whole}}));
    for (int step = 0; step < 3; ++step) {
      std::vector<float> values(35);
      for (int i = 0; i < 35; ++i) values[i] = static_cast<float>(35 * step + i);
      trained.local().CopyFrom(
          OrThrow(DTensor::FromWhole(world, Tensor::FromVector({7, 5}, values), trained.layout()))
              .local());
      ASSERT_OK(publisher.Publish(step));
      trained.local().Fill(-1);
      EXPECT_EQ(OrThrow(subscriber.Pull()), step);
      EXPECT_EQ(OrThrow(served.FullTensor()).ToVector<float>(), values);
      EXPECT_EQ(whole.local().ToVector<float>(), values);
    }
  });
}

TEST(WeightSync, WithNoSnapshotsGoesFromGpuToGpu) {
  OnRanks(2, [](World& both) {
    const std::string name = SharedName(both);
    const auto store = OrThrow(OpenHostStore({true, name + std::to_string(both.rank())}));
    const auto job =
        OrThrow(JoinWorld(0, 1, *store, {.backend = Backend::kShm, .announce = false}));
    const Tensor values = Tensor::Iota({7, 500}, DType::kF32);
    if (both.rank() == 0) {
      const SyncTensors trained = {{"w", {values.Clone(both.allocator())}}};
      Publisher publisher = OrThrow(Publisher::Create(*job, name, trained, {.snapshots = 0}));
      for (int step = 0; step < 2; ++step) EXPECT_EQ(OrThrow(publisher.Publish(step)), 1);
      return;
    }
    const Tensor served = Tensor::Zeros({500, 7}, DType::kBF16, both.allocator()).Transpose(0, 1);
    Subscriber subscriber = OrThrow(Subscriber::Create(*job, name, SyncTensors{{"w", {served}}}));
    for (int step = 0; step < 2; ++step) {
      served.Fill(-1);
      EXPECT_EQ(OrThrow(subscriber.Pull()), step);
      EXPECT_EQ(served.ToVector<float>(), values.To(DType::kBF16).ToVector<float>());
    }
    EXPECT_EQ(subscriber.stats().bytes_through_nccl, 2 * served.num_bytes());
  });
}

}  // namespace
}  // namespace dtensor::testing
