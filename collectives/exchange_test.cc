#include "dtensor/collectives/exchange.h"

#include "dtensor/base/internal/recent_cache.h"
#include "dtensor/collectives/internal/rounds.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

TEST(Exchange, IsCheckedBeforeItRuns) {
  using Id = Exchange::SlotId;
  const Exchange::Region output{{Id::kOutput, 0}, {{0}, {4}}};
  const auto check = [](const Exchange::Phase& phase) {
    return Exchange{
        .inputs = {{DType::kF32, {4}}}, .outputs = {{DType::kF32, {4}}}, .phases = {phase}}
        .Check(0, 2);
  };
  EXPECT_OK(check({.receives = {{output, {1}}}}));
  EXPECT_TRUE(FailsWith(check({.sends = {{2, output}}}), "outside the world"));
  EXPECT_TRUE(FailsWith(check({.sends = {{0, output}}}), "itself"));
  EXPECT_TRUE(FailsWith(check({.sends = {{1, {{Id::kInput, 1}, {{0}, {4}}}}}}), "doesn't exist"));
  EXPECT_TRUE(
      FailsWith(check({.sends = {{1, {{Id::kInput, 0}, {{1}, {4}}}}}}), "outside its tensor"));
  EXPECT_TRUE(FailsWith(check({.sends = {{1, {{Id::kInput, 0}, {{0}, {2, 2}}, Dims{3, 1}}}}}),
                        "outside its tensor"));
  EXPECT_TRUE(
      FailsWith(check({.receives = {{{{Id::kInput, 0}, {{0}, {4}}}, {1}}}}), "writes to an input"));
  EXPECT_TRUE(FailsWith(check({.receives = {{output, {1, 1}}}}), "twice"));
  EXPECT_TRUE(FailsWith(check({.receives = {{output, {0, 1}}}}), "own region"));
}

TEST(RecentCache, KeepsWhatIsInUseAndForgetsTheRest) {
  RecentCache<int, 4> cache;
  cache.Insert(1000, 7);
  for (int i = 0; i < 100; ++i) {
    cache.Insert(i, i);
    ASSERT_NE(cache.Find(1000), nullptr);
  }
  EXPECT_EQ(*cache.Find(99), 99);
  EXPECT_EQ(cache.Find(50), nullptr);
}

TEST(Rounds, SlicesCoverABoxInOrderAndAreAboutEqual) {
  for (int seed = 0; seed < 500; ++seed) {
    Generator random(seed);
    Shape shape(random.Below(5));
    for (int64_t& size : shape) size = 1 + random.Below(random.OneIn(3) ? 40 : 4);
    const Box whole = Box::Whole(shape);
    const int64_t count = 1 + random.Below(20);
    std::vector<int64_t> elements;
    for (int64_t index = 0; index < count; ++index) {
      const size_t before = elements.size();
      ForEachBoxOfSlice(whole, count, index, [&](const Box& box) {
        for (const int64_t element : ElementsOf(box, shape)) elements.push_back(element);
      });
      EXPECT_LE(elements.size() - before, whole.volume() * 5 / 4 / count + 17) << seed;
    }
    ASSERT_EQ(elements, ElementsOf(whole, shape)) << seed;
  }
}

TEST(Rounds, SmallRegionsShareAMessageAndRepeatsArePackedOnce) {
  const auto rows = [](int64_t first, int64_t count) {
    return Exchange::Region{{Exchange::SlotId::kInput, 0}, {{first}, {count}}};
  };
  const Exchange exchange{.inputs = {{DType::kU8, {1 << 20}}}};
  const Exchange::Phase round{.sends = {{1, rows(0, 5)},
                                        {1, rows(9, 1 << 16)},
                                        {2, rows(9, 1 << 16)},
                                        {1, rows(5, 3)},
                                        {3, rows(0, 1)}}};
  const Messages messages = Messages::Of(exchange, round, [](int peer) { return peer != 3; });
  ASSERT_EQ(messages.sends.size(), 3);
  EXPECT_EQ(messages.sends[0].same_as, -1);
  EXPECT_EQ(messages.sends[1].same_as, 0);
  EXPECT_EQ(messages.sends[2].parts.size(), 2);
  EXPECT_EQ(messages.sends[2].bytes, 16 + 3);
}

}  // namespace
}  // namespace dtensor::testing
