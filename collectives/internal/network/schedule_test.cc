#include "dtensor/collectives/internal/network/schedule.h"

#include <gtest/gtest.h>

namespace dtensor::network {
namespace {

constexpr int64_t kBytes = 256 << 10;

// Of a rank that swaps with all the others, each on a host of its own.
Round FirstRound(int rank, int ranks, int64_t last_bytes = kBytes, int64_t round_bytes = 1 << 30) {
  Exchange exchange{.inputs = {{DType::kU8, {last_bytes}}},
                    .outputs = {{DType::kU8, {ranks * last_bytes}}},
                    .phases = {{.load_bytes = ranks * last_bytes}}};
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    const int64_t bytes = peer == ranks - 1 ? last_bytes : kBytes;
    exchange.phases[0].sends.push_back({peer, {{Exchange::SlotId::kInput, 0}, {{0}, {bytes}}}});
    exchange.phases[0].receives.push_back(
        {{{Exchange::SlotId::kOutput, 0}, {{peer * last_bytes}, {bytes}}}, {peer}});
  }
  std::vector<int> local_ranks(ranks, -1);
  local_ranks[rank] = 0;
  return Schedule(std::move(exchange), rank, local_ranks, round_bytes).rounds.front();
}

TEST(PairwiseSwaps, RanksAgreeJustWhenEveryTurnPairsThemAll) {
  for (int ranks = 3; ranks <= 16; ++ranks) {
    const auto peer_of = [&](int rank, int turn) {
      const Round round = FirstRound(rank, ranks);
      return round.peers[round.pairwise.at(turn)].rank;
    };
    bool pair_up = true, agree = true;
    for (int rank = 0; rank < ranks; ++rank) {
      agree &= FirstRound(rank, ranks).pairwise_hash == FirstRound(0, ranks).pairwise_hash;
      for (int turn = 0; turn < ranks - 1; ++turn)
        pair_up &= peer_of(peer_of(rank, turn), turn) == rank;
    }
    EXPECT_EQ(pair_up, ranks == 4 || ranks == 8 || ranks == 16) << ranks;
    EXPECT_EQ(agree, pair_up) << ranks;
  }
}

TEST(PairwiseSwaps, AreForEvenSizesInAnyNumberOfRounds) {
  EXPECT_EQ(FirstRound(0, 4, kBytes + 100).pairwise.size(), 3);
  EXPECT_TRUE(FirstRound(0, 4, 2 * kBytes).pairwise.empty());
  const Round first_of_two = FirstRound(3, 4, kBytes, 2 * kBytes);
  EXPECT_EQ(first_of_two.pairwise.size(), 3);
  EXPECT_TRUE(first_of_two.starts_together);
}

}  // namespace
}  // namespace dtensor::network
