#include "dtensor/sync/internal/changes.h"
#include "dtensor/sync/internal/reads.h"
#include "dtensor/sync/internal/versions.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::sync {
namespace {

TEST(Changes, TurnOneArrayIntoTheOtherAtAnyDensity) {
  for (int seed = 0; seed < 400; ++seed) {
    testing::Generator random(seed);
    const int64_t size = 1 << seed % 4, count = 1 + random.Below(3000);
    const int one_in = 1 << random.Below(12);
    std::vector<std::byte> before(count * size);
    for (std::byte& byte : before) byte = static_cast<std::byte>(random.Below(256));
    std::vector<std::byte> after = before;
    int64_t changed = 0;
    for (int64_t at = 0; at < count; ++at) {
      if (!random.OneIn(one_in)) continue;
      after[at * size + random.Below(size)] ^= std::byte{1} << random.Below(8);
      ++changed;
    }
    std::string changes;
    const int64_t most = changed * (1 + size) + count / 255;
    if (!EncodeChanges(before.data(), after.data(), count, size, changes)) {
      EXPECT_GT(most, count * size / 2) << seed;
      continue;
    }
    EXPECT_LE(std::ssize(changes), std::min(most, count * size / 2));
    ApplyChanges(changes, before.data(), count, size);
    ASSERT_EQ(before, after) << seed;
  }
}

TEST(Messages, ThatAreCutShortOrPointOutsideAreRefused) {
  Encoder encoder;
  Read{1, DType::kF32, 2, {3, 4}, {8, 1}, {DType::kBF16}}.Encode(encoder);
  const std::string whole = encoder.Take();
  for (size_t size = 0; size < whole.size(); ++size) {
    Decoder from(std::string_view(whole).substr(0, size));
    EXPECT_TRUE(testing::ThrowsWith([&] { Read::Decode(from, 100); }, "damaged"));
  }
  std::byte values[4] = {};
  EXPECT_TRUE(testing::ThrowsWith([&] { ApplyChanges("\4x", values, 4, 1); }, "damaged"));
  EXPECT_TRUE(testing::ThrowsWith([&] { ApplyChanges("\1x", values, 2, 2); }, "damaged"));
}

class VersionsTest : public ::testing::Test {
 protected:
  // Returns the sequence number that the new version replaces.
  int64_t Publish() {
    const int64_t slot = versions.ChooseSlot(now);
    versions.Offer({.sequence = ++latest, .slot = slot});
    return std::exchange(held[slot], latest);
  }

  Versions versions{2};
  Versions::Time now = {};
  int64_t latest = 0;
  int64_t held[2] = {};
};

TEST_F(VersionsTest, TheOldestPullIsSparedUntilItsLeaseEnds) {
  Publish();
  EXPECT_EQ(versions.Acquire(7, 0, now)->is_contested, 0);
  EXPECT_EQ(Publish(), 0);
  EXPECT_EQ(Publish(), 2);
  EXPECT_EQ(versions.Acquire(8, 0, now)->is_contested, 1);
  EXPECT_EQ(Publish(), 3);
  now += kLease;
  EXPECT_EQ(versions.Acquire(8, 0, now)->sequence, 4);
  EXPECT_EQ(Publish(), 1);
  now += kLease / 2;
  versions.Renew(8, now);
  now += kLease / 2;
  EXPECT_EQ(Publish(), 5);
  versions.Forget(8);
  EXPECT_EQ(Publish(), 4);
}

TEST_F(VersionsTest, ABaseIsKeptForASubscriberThatFallsBehindButNotGranted) {
  Publish();
  versions.Release(7, 1, /*wants_changes=*/true);
  EXPECT_FALSE(versions.Acquire(7, 1, now));
  Publish();
  EXPECT_EQ(Publish(), 2);
  versions.ChooseSlot(now);
  EXPECT_FALSE(versions.Acquire(8, 0, now));
}

}  // namespace
}  // namespace dtensor::sync
