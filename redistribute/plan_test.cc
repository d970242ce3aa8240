#include "dtensor/redistribute/plan.h"

#include <set>

#include "absl/strings/str_join.h"
#include "dtensor/placement/internal/layout_json.h"
#include "dtensor/redistribute/batch.h"
#include "dtensor/redistribute/internal/native_share.h"
#include "dtensor/redistribute/internal/problem.h"
#include "dtensor/redistribute/plan_report.h"
#include "dtensor/testing/matchers.h"
#include "dtensor/testing/plan_checker.h"

namespace dtensor::testing {
namespace {

Plan PlanOf(DimsView shape, std::string_view from, std::string_view to, int ranks_per_host = 0) {
  PlanOptions options;
  if (ranks_per_host > 0) options.hosts = *Hosts::WithRanksPerHost(ranks_per_host);
  const bool averages =
      L(from).reduction() == Reduction::kAvg || L(to).reduction() == Reduction::kAvg;
  return OrThrow(
      Plan::Create(shape, averages ? DType::kE4M3 : DType::kU8, L(from), L(to), options));
}

// Its bytes are elements.
PlanSummary SummaryOf(DimsView shape, std::string_view from, std::string_view to,
                      int ranks_per_host = 0) {
  return OrThrow(PlanReport::Create({PlanOf(shape, from, to, ranks_per_host)})).summary;
}

std::string StepsOf(DimsView shape, std::string_view from, std::string_view to,
                    int ranks_per_host = 0) {
  const PlanReport report = OrThrow(PlanReport::Create({PlanOf(shape, from, to, ranks_per_host)}));
  return absl::StrJoin(report.steps[0], " + ", [](std::string* text, const Step& step) {
    absl::StrAppend(text, ToString(step.op), "(", absl::StrJoin(step.axes, ","), ")");
  });
}

TEST(Plan, MeetsTheLowerBoundOnEveryGoldenPair) {
  const JsonValue golden = OrThrow(JsonValue::Parse(ReadWholeFile("testing/golden/traffic.json")));
  int pairs = 0;
  for (const JsonValue& family : OrThrow(golden["families"].AsList())) {
    std::string mesh;
    for (const int64_t size : OrThrow(ReadDims(family["mesh"]))) {
      absl::StrAppend(&mesh, mesh.empty() ? "" : ",", "x", mesh.size(), "=", size);
    }
    for (const JsonValue& pair : OrThrow(family["pairs"].AsList())) {
      const std::vector<JsonValue> fields = OrThrow(pair.AsList());
      const std::string from = mesh + ":" + *fields[0].AsString();
      const std::string to = mesh + ":" + *fields[1].AsString();
      const PlanSummary summary = SummaryOf(OrThrow(ReadShape(family["shape"])), from, to);
      ASSERT_EQ(summary.bytes_received, *fields[2].AsInteger()) << from << " to " << to;
      ASSERT_EQ(summary.lower_bound, summary.bytes_received) << from << " to " << to;
      ++pairs;
    }
  }
  EXPECT_EQ(pairs, 2469);
}

TEST(Plan, IsRightForEveryPairOnSmallMeshes) {
  const std::vector<Reduction> all(std::begin(kAllReductions), std::end(kAllReductions));
  const struct {
    const char* mesh;
    Shape shape;
    std::vector<Reduction> reductions;
    int ranks_per_host;
  } families[] = {
      {"a=2", {}, all, 0},
      {"a=4", {5, 3}, all, 0},
      {"a=2,b=3", {5, 4}, all, 0},
      {"a=1,b=3", {2, 0}, all, 0},
      {"a=2,b=3", {5, 4}, {Reduction::kSum, Reduction::kAvg}, 3},
      {"a=3,b=2", {7, 2}, {Reduction::kSum, Reduction::kMax}, 4},
      {"a=2,b=2,c=2", {3, 5}, {Reduction::kSum}, 0},
      {"a=2,b=2,c=2", {9}, {Reduction::kSum}, 2},
  };
  int count = 0;
  for (const auto& family : families) {
    PlanOptions options;
    if (family.ranks_per_host > 0) options.hosts = *Hosts::WithRanksPerHost(family.ranks_per_host);
    const std::vector<Layout> layouts =
        EveryLayout(family.mesh, static_cast<int>(family.shape.size()), family.reductions);
    for (const Layout& from : layouts) {
      for (const Layout& to : layouts) {
        if (++count % kSweepStride != 0) continue;
        ASSERT_TRUE(PlansCorrectly({family.shape, from, to}, options));
      }
    }
  }
  EXPECT_GT(count, 10000);
}

// Even shards along one axis, for which a share is a formula, and the whole plan is routed.
TEST(Plan, IsRightForNativeCollectivesOnAnyHosts) {
  int count = 0;
  for (const char* mesh : {"a=6", "a=6,b=2", "b=2,a=3@1", "a=4@[2,3,0,1]"}) {
    const std::vector<Layout> layouts = EveryLayout(mesh, 2, {Reduction::kSum, Reduction::kAvg});
    for (const int ranks_per_host : {0, 1, 2, 3, 4, 6}) {
      PlanOptions options{.may_save_messages = false};
      if (ranks_per_host > 0) options.hosts = *Hosts::WithRanksPerHost(ranks_per_host);
      for (const Layout& from : layouts) {
        for (const Layout& to : layouts) {
          const Plan plan = OrThrow(Plan::Create({12, 12}, DType::kF32, from, to, options));
          if (!NativeShare::Of(plan.from(), plan.to(), plan.pattern(), plan.problem(), plan.dtype(),
                               options))
            continue;
          ASSERT_EQ(plan.scratch_bytes_per_round(), 4 * plan.problem().scratch_bound);
          ASSERT_EQ(plan.addend_count(), plan.problem().source.addend_count());
          ASSERT_FALSE(plan.problem().identity_fill);
          if (++count % kSweepStride != 0) continue;
          ASSERT_TRUE(PlansCorrectly({{12, 12}, from, to}, options));
          ASSERT_TRUE(PlansCorrectly({{6, 5}, from, to}, options));
        }
      }
    }
  }
  EXPECT_GT(count, 500);
}

TEST(Plan, IsRightForRandomLayoutsOfEveryKind) {
  for (int seed = 0; seed < 12000; seed += kSweepStride) {
    Generator random(seed);
    const int ranks = 1 + random.Below(16);
    const Move move = random.RandomMove(ranks);
    PlanOptions options;
    if (random.OneIn(2)) options.hosts = random.RandomHosts(ranks);
    // As if the tensor were cut into millions of cells.
    if (random.OneIn(3)) options.most_sliced_overlaps = 0;
    ASSERT_TRUE(PlansCorrectly(move, options)) << "seed " << seed;
  }
}

TEST(Plan, IsRightWhereItSavesMessages) {
  for (const auto& [mesh, ranks_per_host] : {std::pair{"a=3", 1},
                                             {"a=2,b=2", 1},
                                             {"a=2,b=2", 2},
                                             {"a=3,b=2", 1},
                                             {"a=3,b=2", 2},
                                             {"a=2,b=2,c=2", 1},
                                             {"a=2,b=2,c=2", 4},
                                             {"a=12", 1}}) {
    const PlanOptions options{.hosts = *Hosts::WithRanksPerHost(ranks_per_host)};
    const std::vector<Layout> layouts = EveryLayout(mesh, 1, {Reduction::kSum, Reduction::kAvg});
    int saved = 0;
    for (const Layout& from : layouts) {
      for (const Layout& to : layouts) {
        const Plan plan = OrThrow(Plan::Create({13}, DType::kF32, from, to, options));
        if (!plan.saves_messages() || saved++ % kSweepStride != 0) continue;
        ASSERT_TRUE(PlansCorrectly({{13}, from, to}, options));
      }
    }
    EXPECT_GT(saved, 0) << mesh;
  }
}

TEST(Plan, IsRightWhereAnAllToAllSavesMessages) {
  int saved = 0;
  for (const char* mesh :
       {"a=4", "a=2,b=2", "a=3,b=2@1", "a=2,b=2,c=2", "a=6@[4,5,0,1,3,2]", "a=12"}) {
    const std::vector<Layout> layouts = EveryLayout(mesh, 2, {Reduction::kSum});
    for (const int ranks_per_host : {1, 2, 3, 4}) {
      const PlanOptions options{.hosts = *Hosts::WithRanksPerHost(ranks_per_host)};
      for (const Layout& from : layouts) {
        for (const Layout& to : layouts) {
          for (const Shape& shape : {Shape{12, 12}, Shape{13, 7}, Shape{3, 3}}) {
            const Plan plan = OrThrow(Plan::Create(shape, DType::kBF16, from, to, options));
            if (!plan.pattern().is_all_to_all || !plan.saves_messages() ||
                saved++ % kSweepStride != 0)
              continue;
            ASSERT_TRUE(PlansCorrectly({shape, from, to}, options));
          }
        }
      }
    }
  }
  EXPECT_GT(saved, 100);
}

TEST(Plan, SavesMessagesInAnAllToAllOnlyIfItIsSmallAndBetweenHosts) {
  const auto far_peers = [&](int64_t side, int ranks_per_host) {
    const Hosts hosts = *Hosts::WithRanksPerHost(ranks_per_host);
    std::set<int> peers;
    for (const Transfer& transfer : OrThrow(Plan::Create({side, side}, DType::kF32, L("a=64:S(0)"),
                                                         L("a=64:S(1)"), {.hosts = hosts}))
                                        .TransfersOf(9)) {
      if (hosts.HostOf(transfer.to_rank) != hosts.HostOf(9)) peers.insert(transfer.to_rank);
    }
    return std::ssize(peers);
  };
  EXPECT_EQ(far_peers(64, 1), 7 + 7);
  EXPECT_EQ(far_peers(64, 8), 7);
  EXPECT_EQ(far_peers(8192, 1), 63);
  EXPECT_EQ(far_peers(8192, 8), 56);
  EXPECT_FALSE(PlanOf({8, 8}, "a=4:S(0)", "a=4:S(1)").saves_messages());
  EXPECT_FALSE(PlanOf({8, 8}, "a=2,b=4:S(0),S(0)", "a=2,b=4:S(0),S(1)", 4).saves_messages());
  // Each rank has one peer.
  EXPECT_FALSE(PlanOf({8, 8}, "a=2,b=2:S(0),S(1)", "a=2,b=2:S(1),S(0)", 1).saves_messages());
}

TEST(Plan, SavesMessagesOnlyForASmallCollectiveBetweenHosts) {
  const Hosts own_hosts = *Hosts::WithRanksPerHost(1);
  const auto peers_of_rank = [&](int64_t size, std::string_view from, std::string_view to) {
    std::set<int> peers;
    for (const Transfer& transfer :
         OrThrow(Plan::Create({size}, DType::kF32, L(from), L(to), {.hosts = own_hosts}))
             .TransfersOf(9))
      peers.insert(transfer.to_rank);
    return std::ssize(peers) - 1;
  };
  for (const auto& [from, to] :
       {std::pair{"a=64:P", "a=64:R"}, {"a=64:P", "a=64:S(0)"}, {"a=64:S(0)", "a=64:R"}}) {
    EXPECT_EQ(peers_of_rank(1 << 10, from, to), 7 + 7) << from << " to " << to;
    EXPECT_EQ(peers_of_rank(1 << 20, from, to), 63) << from << " to " << to;
  }
  EXPECT_EQ(SummaryOf({4096}, "a=3:P", "a=3:R", 1).bytes_received, 6 * 4096);
  EXPECT_EQ(SummaryOf({65536}, "a=3:P", "a=3:R", 1).bytes_received, 4 * 65536);
  EXPECT_EQ(StepsOf({64}, "a=4:P", "a=4:R", 1), "all_reduce(a)");
  EXPECT_EQ(StepsOf({64}, "a=2,b=3:R,P", "a=2,b=3:R,R", 1), "all_reduce(b)");
  EXPECT_EQ(StepsOf({64}, "a=4:P", "a=4:R", 2), "all_reduce() + all_reduce()");
  EXPECT_LE(SummaryOf({1, 4096}, "a=64:S(0)", "a=64:R", 1).max_rank_bytes_sent, 2 * 4096);
  EXPECT_FALSE(OrThrow(Plan::Create({1024}, DType::kF32, L("a=64:P"), L("a=64:R"),
                                    {.hosts = own_hosts, .memory_budget = 128 << 10}))
                   .saves_messages());
  EXPECT_TRUE(PlanOf({64}, "a=4:P", "a=4:R", 2).takes_grid());
  EXPECT_FALSE(PlanOf({64}, "a=3:P", "a=3:R", 1).takes_grid());
  EXPECT_FALSE(PlanOf({64}, "a=4:P", "a=4:R").saves_messages());
  EXPECT_FALSE(PlanOf({64}, "a=4:P", "a=4:R", 4).saves_messages());
  for (const size_t tensors : {1, 2}) {
    BatchPlanner planner({.hosts = own_hosts}, tensors);
    EXPECT_EQ(OrThrow(planner.PlanFor({8}, DType::kF32, L("a=4:P"), L("a=4:R"))).saves_messages(),
              tensors == 1);
  }
}

TEST(Plan, IsRightWhenFewFeedMany) {
  for (int seed = 0; seed < 2000; seed += kSweepStride) {
    Generator random(seed);
    const Shape shape = random.RandomShape();
    const Layout few = random.RandomLayout(shape, 6);
    const std::string many = absl::StrCat("a=", 1 + random.Below(2), ",b=", 5 + random.Below(16),
                                          "@", random.Below(7), random.OneIn(4) ? ":P,R" : ":R,R");
    ASSERT_TRUE(PlansCorrectly({shape, few, L(many)},
                               {.hosts = random.OneIn(3) ? Hosts() : random.RandomHosts(48)}))
        << "seed " << seed;
  }
}

TEST(Plan, RoundsDivideEveryReductionAndFitTheBudget) {
  int with_rounds = 0;
  for (int seed = 0; seed < 300; seed += kSweepStride) {
    Generator random(seed);
    const Shape shape = {30 + random.Below(20), 30 + random.Below(20)};
    const Move move{shape, L(random.OneIn(2) ? "a=2,b=3:P,P" : "a=2,b=3:R,P"),
                    random.RandomLayout(shape, 9)};
    const PlanOptions options{.hosts = random.OneIn(2) ? random.RandomHosts(9) : Hosts(),
                              .memory_budget = 1024};
    ASSERT_TRUE(PlansCorrectly(move, options)) << "seed " << seed;
    const Plan plan = OrThrow(Plan::Create(shape, DType::kF32, move.from, move.to, options));
    with_rounds += plan.rounds() > 1 ? 1 : 0;
    for (int rank = 0; rank < 6; ++rank) {
      for (int64_t round = 0; round < plan.rounds(); ++round) {
        int64_t bytes = 0;
        for (const Transfer& transfer : plan.TransfersOf(rank, round)) {
          if (transfer.to_place == Place::kScratch && transfer.from_rank == transfer.to_rank) {
            bytes += 4 * transfer.box.volume();
          }
        }
        ASSERT_LE(bytes, 1024 * 3 / 4) << move.ToString();
      }
    }
  }
  EXPECT_GT(with_rounds, 30);
}

TEST(Plan, UsualCasesAreOneNativeCollective) {
  const struct {
    const char* from;
    const char* to;
    const char* steps;
  } cases[] = {
      {"tp=4:S(0)", "tp=4:R", "all_gather(tp)"},
      {"tp=4:S(1)", "tp=4:R", "all_gather(tp)"},
      {"tp=4:P", "tp=4:R", "all_reduce(tp)"},
      {"tp=2:P(max)", "tp=2:R", "all_reduce(tp)"},
      {"tp=4:P", "tp=4:S(1)", "reduce_scatter(tp)"},
      {"tp=4:S(0)", "tp=4:S(1)", "all_to_all_single(tp)"},
      {"tp=4:R", "tp=4:S(0)", "local()"},
      {"tp=4:S(0)", "tp=4:S(-2)", "local()"},
      {"dp=2,tp=4:R,S(0)", "dp=2,tp=4:R,R", "all_gather(tp)"},
      {"dp=2,tp=4:S(0),S(1)", "dp=2,tp=4:R,S(1)", "all_gather(dp)"},
      {"dp=2,tp=4:S(0),S(0)", "dp=2,tp=4:R,R", "all_gather(dp,tp)"},
      {"dp=2,tp=4:S(0),R", "dp=2,tp=4:R,S(1)", "all_gather(dp)"},
      {"dp=2,tp=4:S(0),P", "dp=2,tp=4:S(0),R", "all_reduce(tp)"},
      {"dp=2,tp=4:P,P", "dp=2,tp=4:R,R", "all_reduce(dp,tp)"},
      {"dp=2,tp=4:P,R", "dp=2,tp=4:R,R", "all_reduce(dp)"},
      {"dp=2,tp=4:P,P", "dp=2,tp=4:P,R", "all_reduce(tp)"},
      {"dp=2,tp=4:P,P", "dp=2,tp=4:S(0),S(1)", "reduce_scatter(dp,tp)"},
      {"dp=2,tp=4:R,S(0)", "dp=2,tp=4:R,S(1)", "all_to_all_single(tp)"},
      {"x=8:S(0)", "dp=2,tp=4:R,R", "all_gather(x)"},
      // Two all-reduces over tp would move 12 per element, and this moves 10.
      {"dp=2,tp=4:R,P", "dp=2,tp=4:R,R", "reduce_scatter(tp) + all_gather(dp,tp)"},
      {"dp=2,tp=4:P,P", "dp=2,tp=4:S(0),R", "reduce_scatter(dp,tp) + all_gather(tp)"},
  };
  for (const auto& [from, to, steps] : cases) {
    for (const Shape& shape : {Shape{16, 16}, Shape{5, 9}}) {
      EXPECT_EQ(StepsOf(shape, from, to), steps) << from << " to " << to;
    }
  }
}

TEST(Plan, PartialTargetsMoveNothingWhereTheyNeedNot) {
  for (const auto& [from, to] : {std::pair{"P,S(0)", "P,S(0)"},
                                 {"R,S(0)", "P,S(0)"},
                                 {"R,R", "P(avg),P(avg)"},
                                 {"R,R", "P(prod),P(prod)"},
                                 {"S(0),S(1)", "P,S(1)"},
                                 {"S(0),S(0)", "S(0),P(max)"},
                                 {"S(0),R", "P(min),R"},
                                 {"P,R", "P,P"},
                                 {"P,S(1)", "P,P"}}) {
    const PlanSummary summary =
        SummaryOf({7, 5}, absl::StrCat("a=2,b=3:", from), absl::StrCat("a=2,b=3:", to));
    EXPECT_EQ(summary.bytes_received, 0) << from << " to " << to;
    EXPECT_EQ(summary.lower_bound, std::nullopt);
  }
  // Avg has no identity, so it gathers.
  EXPECT_EQ(StepsOf({8}, "a=4:S(0)", "a=4:P(avg)"), "all_gather(a)");
  // A change of reduction reduces each element once, and every rank does a share.
  const PlanSummary changed = SummaryOf({8}, "a=4:P", "a=4:P(max)");
  EXPECT_EQ(changed.bytes_received, 24);
  EXPECT_EQ(changed.max_rank_bytes_received, 6);
}

TEST(Plan, RefusesWhatHasNoMeaning) {
  EXPECT_TRUE(FailsWith(Plan::Create({4}, DType::kI32, L("a=2:P(avg)"), L("a=2:R")),
                        "avg is not defined on i32"));
  EXPECT_TRUE(FailsWith(Plan::Create({4}, DType::kBool, L("a=2:R"), L("a=2:P(avg)")),
                        "avg is not defined on bool"));
  EXPECT_TRUE(FailsWith(Plan::Create({4}, DType::kF32, L("a=2:R"), L("a=2:S(1)")),
                        "the target layout: can't shard: dim 1 is out of range"));
  EXPECT_TRUE(FailsWith(Plan::Create({1 << 30, 1 << 30}, DType::kF32, L("a=64:S(0)"), L("a=64:R")),
                        "overflows"));
  EXPECT_TRUE(FailsWith(
      Plan::Create({4}, DType::kF32, L("a=2:R"), L("a=2:R"), {.memory_budget = 1}), "too small"));
  EXPECT_TRUE(FailsWith(
      Plan::Create({1 << 30}, DType::kF32, L("a=2:P"), L("a=1@2:R"), {.memory_budget = 1 << 16}),
      "would take 131072 rounds"));
  EXPECT_TRUE(FailsWith(
      Plan::Create({4}, DType::kF32, L("a=2:R"), L("a=3:R"), {.hosts = *Hosts::FromList({0, 0})}),
      "rank 2 is on no host"));
}

TEST(Plan, CountsPast32Bits) {
  const PlanSummary summary = SummaryOf({int64_t{1} << 36, 12}, "a=4:S(0)", "a=4:S(1)");
  EXPECT_EQ(summary.bytes_received, int64_t{9} << 36);
  EXPECT_EQ(summary.max_rank_bytes_sent, int64_t{9} << 34);
}

TEST(Plan, MovesFiveElementsToOtherRanksInFourMessages) {
  std::vector<std::string> messages;
  PlanOf({5}, "a=2:S(0)", "b=3@2:S(0)").ForEachTransfer([&](const Transfer& transfer) {
    messages.push_back(
        absl::StrCat(transfer.from_rank, ">", transfer.to_rank, transfer.box.ToString()));
  });
  EXPECT_EQ(absl::StrJoin(messages, " "), "0>2[0:2] 0>3[2:3] 1>3[3:4] 1>4[4:5]");
}

TEST(Plan, ReplicasShareTheSendingEvenly) {
  EXPECT_EQ(SummaryOf({120}, "a=4:R", "b=1@4:R").max_rank_bytes_sent, 30);
  EXPECT_EQ(SummaryOf({120}, "a=4:R", "b=3@4:R").max_rank_bytes_sent, 90);
  EXPECT_EQ(SummaryOf({120}, "a=2,b=2:R,S(0)", "c=2@4:S(0)").max_rank_bytes_sent, 30);
  EXPECT_EQ(SummaryOf({120}, "a=2,b=2:R,S(0)", "a=2,b=2:R,R").max_rank_bytes_sent, 60);
  EXPECT_EQ(SummaryOf({160}, "a=4:R", "b=4@4:S(0)", 4).max_rank_bytes_sent, 40);
}

TEST(Plan, NoRankIsHotWhenOneFeedsAThousand) {
  for (const int ranks_per_host : {0, 1, 2, 7, 8, 64}) {
    for (const char* to : {"b=1000:R", "b=1000@1:R", "b=1000@64:R", "a=250,b=4:R,S(1)",
                           "a=2,b=500@1:S(0),R", "b=1000:S(0)"}) {
      for (const Shape& shape : {Shape{1024, 1024}, Shape{1001, 7}, Shape{250, 4}, Shape{3, 667},
                                 Shape{8, 6}, Shape{1, 1}}) {
        const PlanSummary summary = SummaryOf(shape, "a=1:R", to, ranks_per_host);
        EXPECT_LE(summary.max_rank_bytes_sent, 2 * NumElements(shape))
            << to << " on " << ShapeToString(shape) << " by " << ranks_per_host;
        EXPECT_EQ(summary.bytes_received, summary.lower_bound);
        // Beside that, a rank sends its own addend.
        for (const char* from : {"a=2:P", "a=8:P", "a=2,b=2@6:R,P"}) {
          EXPECT_LE(SummaryOf(shape, from, to, ranks_per_host).max_rank_bytes_sent,
                    3 * NumElements(shape))
              << from << " to " << to << " on " << ShapeToString(shape) << " by " << ranks_per_host;
        }
      }
    }
  }
  // The same, when it only looks like an all-gather.
  EXPECT_LE(SummaryOf({1, 1 << 20}, "a=1000:S(0)", "a=1000:R").max_rank_bytes_sent, 2 << 20);
}

TEST(Plan, BytesBetweenHostsComeFirst) {
  const PlanSummary separate = SummaryOf({60}, "dp=2,tp=3:R,P", "dp=2,tp=3:R,R", 3);
  EXPECT_EQ(separate.cross_host_bytes, 0);
  EXPECT_EQ(separate.bytes_received, 8 * 60);
  EXPECT_EQ(separate.lower_bound, 7 * 60);
  EXPECT_EQ(StepsOf({60}, "dp=2,tp=3:R,P", "dp=2,tp=3:R,R", 3), "all_reduce(tp)");
  // One partial sum leaves each other host, and one finished value comes back.
  EXPECT_EQ(SummaryOf({60'000}, "a=12:P", "a=12:R", 4).cross_host_bytes, 4 * 60'000);
  EXPECT_EQ(SummaryOf({60}, "a=12:P", "a=12:S(0)", 4).cross_host_bytes, 2 * 60);
  EXPECT_EQ(SummaryOf({60}, "a=12:S(0)", "a=12:R", 4).cross_host_bytes, 2 * 60);
  EXPECT_EQ(SummaryOf({60}, "a=2,b=4:P,R", "a=2,b=4:R,R", 4).cross_host_bytes, 2 * 60);
  EXPECT_EQ(SummaryOf({64}, "a=2,b=4:R,S(0)", "a=2,b=4:S(0),S(0)", 4).cross_host_bytes, 0);
}

TEST(Plan, SendsAddendsWhoseSumOnAHostMightOverflow) {
  const auto elements_crossing = [](DType dtype, std::string_view from) {
    const Plan plan = OrThrow(
        Plan::Create({60}, dtype, L(from), L("a=12:S(0)"), {.hosts = *Hosts::WithRanksPerHost(4)}));
    return OrThrow(PlanReport::Create({plan})).summary.cross_host_bytes / SizeOf(dtype);
  };
  EXPECT_EQ(elements_crossing(DType::kF16, "a=12:P"), 8 * 60);
  EXPECT_EQ(elements_crossing(DType::kE5M2, "a=12:P(prod)"), 8 * 60);
  EXPECT_EQ(elements_crossing(DType::kF16, "a=12:P(max)"), 2 * 60);
  EXPECT_EQ(elements_crossing(DType::kBF16, "a=12:P(avg)"), 2 * 60);
}

TEST(Plan, EstimatesTimeFromTheLinks) {
  const CostModel costs{.intra_host_latency_seconds = 1,
                        .intra_host_bytes_per_second = 100,
                        .inter_host_latency_seconds = 5,
                        .inter_host_bytes_per_second = 10};
  const auto seconds = [&](const Plan& plan) {
    return OrThrow(PlanReport::Create({plan}, costs)).summary.estimated_seconds;
  };
  EXPECT_DOUBLE_EQ(seconds(PlanOf({400}, "a=4:S(0)", "a=4:R")), 1 + 300 / 100.0);
  EXPECT_DOUBLE_EQ(seconds(PlanOf({400'000}, "a=4:S(0)", "a=4:R", 1)), 5 + 300'000 / 10.0);
  EXPECT_DOUBLE_EQ(seconds(PlanOf({400}, "a=4:R", "a=4:S(0)")), 0);
}

TEST(Plan, GivesSplitSizesWithTheRanksOwnShare) {
  const Plan plan = PlanOf({12}, R"({"flat": {"ranks": [0, 1, 2, 3], "offsets": [0, 3, 6, 9]}})",
                           R"({"flat": {"ranks": [0, 1, 2, 3], "offsets": [0, 1, 2, 10]}})");
  const std::vector<Step> steps = OrThrow(PlanReport::Create({plan})).steps[0];
  ASSERT_EQ(steps.size(), 1);
  EXPECT_EQ(steps[0].op, Step::Op::kAllToAllSingle);
  EXPECT_EQ(SplitSizesOf(plan.TransfersOf(0), steps[0], 0, 4).input_split_sizes,
            (std::vector<int64_t>{1, 1, 1, 0}));
  EXPECT_EQ(SplitSizesOf(plan.TransfersOf(2), steps[0], 2, 4).output_split_sizes,
            (std::vector<int64_t>{1, 3, 3, 1}));
}

TEST(Plan, CountsAnAllToAllOfThousandsOfRanksExactly) {
  constexpr int64_t kSide = 2048;
  const PlanSummary summary = SummaryOf({kSide, kSide}, "a=2048:S(0)", "a=2048:S(1)", 8);
  EXPECT_EQ(summary.bytes_received, kSide * (kSide - 1));
  EXPECT_EQ(summary.cross_host_bytes, kSide * (kSide - 8));
  EXPECT_EQ(summary.max_rank_bytes_sent, kSide - 1);
  EXPECT_EQ(PlanOf({kSide, kSide}, "a=2048:S(0)", "a=2048:S(1)").TransfersOf(77).size(),
            2 * kSide - 1);
}

TEST(Batch, EqualTensorsShareOnePlanAndSmallOnesShareRounds) {
  BatchPlanner planner({.memory_budget = 8192});
  std::vector<Plan> plans;
  for (const int64_t size : {256, 256, 256, 256, 256, 4096, 256}) {
    plans.push_back(OrThrow(planner.PlanFor({size}, DType::kF32, L("a=2:P"), L("b=1@2:R"))));
  }
  EXPECT_EQ(&plans[0].problem(), &plans[6].problem());
  EXPECT_NE(&plans[0].problem(), &plans[5].problem());
  const RoundSchedule schedule = RoundSchedule::Of(plans);
  EXPECT_EQ(schedule.first_round, (std::vector<int64_t>{0, 0, 0, 0, 1, 2, 6}));
  EXPECT_EQ(schedule.rounds, 7);
  const PlanSummary summary = OrThrow(PlanReport::Create(plans)).summary;
  EXPECT_EQ(summary.bytes_received, 2 * 4 * (6 * 256 + 4096));
  EXPECT_EQ(summary.staging_bytes, 2048);
}

}  // namespace
}  // namespace dtensor::testing
