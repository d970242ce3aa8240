#include <random>

#include "dtensor/collectives/collectives.h"
#include "dtensor/sync/publisher.h"
#include "dtensor/sync/subscriber.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

TEST(WeightSync, GoesFromTheWorldsDeviceToItInAnotherLayout) {
  OnRanks(2, [](World& world) {
    const Tensor random = Tensor::Full({1}, int64_t{std::random_device()()}, DType::kI64);
    ASSERT_OK(Broadcast(world, world.ranks(), random, 0));
    const std::string name = std::to_string(random.ToVector<int64_t>()[0]);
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

}  // namespace
}  // namespace dtensor::testing
