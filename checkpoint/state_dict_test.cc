#include "dtensor/checkpoint/state_dict.h"

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

DTensor Counting(World& world, DimsView shape, const Layout& layout) {
  return OrThrow(DTensor::Distribute(world, Tensor::Iota(shape, DType::kF32), layout));
}

void ExpectCounting(const DTensor& tensor) {
  const DenseLayout dense(tensor.layout(), tensor.shape());
  const auto own = dense.by_rank.find(tensor.world().rank());
  if (own == dense.by_rank.end()) return;
  EXPECT_EQ(tensor.local().ToVector<int64_t>(), own->second.elements) << tensor.ToString();
}

TEST(StateDicts, AreSavedInAnyLayoutAndLoadedInAnyOther) {
  const std::string path = TempPath("state");
  OnRanks(5, [&](World& world) {
    StateDict saved;
    StateDict loaded;
    for (int seed = 0; seed < 200; seed += SweepStride()) {
      const Move move = Generator(seed).RandomMove(world.size());
      if (move.from.reduction() || move.to.reduction()) continue;
      saved.emplace(absl::StrCat(seed), Counting(world, move.shape, move.from));
      loaded.emplace(absl::StrCat(seed),
                     OrThrow(DTensor::Full(world, move.shape, -1, DType::kF32, move.to)));
    }
    const StreamingOptions tiny{.memory_budget = 256};
    ASSERT_OK(
        SaveStateDict(world, path, saved, {.overwrite = true, .sync = false, .streaming = tiny}));
    ASSERT_OK(LoadStateDictInto(world, path, loaded, {.streaming = tiny}));
    for (const auto& [name, tensor] : loaded) ExpectCounting(tensor);
    EXPECT_OK(OrThrow(Checkpoint::Open(path)).Verify());
  });
}

TEST(StateDicts, StoreReplicasOnceAndPartialsReduced) {
  const std::string path = TempPath("state");
  OnRanks(4, [&](World& world) {
    StateDict state;
    for (const char* name : {"a", "b", "c", "d"})
      state.emplace(name, Counting(world, {100, 100}, L("x=4:R")));
    const Tensor addend = Tensor::Full({2}, world.rank(), DType::kF32, world.allocator());
    state.emplace("sum", OrThrow(DTensor::FromLocal(world, addend, L("x=4:P"), {2})));
    // As a pipeline stage would, only its holders know of it.
    if (world.rank() >= 2) state.emplace("stage", Counting(world, {6}, L("x=2@2:S(0)")));
    ASSERT_OK(SaveStateDict(world, path, state, {.overwrite = true}));
    const auto bytes =
        std::filesystem::file_size(absl::StrCat(path, "/__", world.rank(), "_0.distcp"));
    EXPECT_TRUE(bytes > 40'000 && bytes < 45'000) << bytes;

    const StateDict loaded = OrThrow(LoadStateDict(world, path, "fsdp=3:fsdp"));
    ExpectCounting(loaded.at("stage"));
    ExpectCounting(loaded.at("d"));
    EXPECT_EQ(OrThrow(OrThrow(Checkpoint::Open(path)).Read("sum")).ToVector<float>(),
              std::vector<float>({6, 6}));
  });
}

TEST(StateDicts, KeepOtherEntriesAndForeignTypesAndConvertFloatsIfAsked) {
  const std::string path = TempPath("state");
  OnRanks(2, [&](World& world) {
    const StateDict state = {
        {"w", Counting(world, {6, 5}, L("x=2:S(1)"))},
        {"ids", OrThrow(DTensor::Full(world, {3}, 7, DType::kI32, L("x=2:R")))}};
    SaveOptions options{.overwrite = true,
                        .other_entries = {{"note", "any bytes"}},
                        .stored_types = {{"ids", "u64"}}};
    EXPECT_TRUE(FailsWith(SaveStateDict(world, path, state, options), "can't carry 'u64'"));
    options.stored_types["ids"] = "u32";
    ASSERT_OK(SaveStateDict(world, path, state, options));
    const Checkpoint outline = OrThrow(OutlineCheckpoint(path));
    EXPECT_EQ(outline.entries().front().stored_type, "u32");
    EXPECT_EQ(OrThrow(outline.ReadOtherEntry("note")), "any bytes");
    EXPECT_TRUE(FailsWith(outline.Read("w").status(), "outline"));

    const StateDict wide = {
        {"w", OrThrow(DTensor::Zeros(world, {6, 5}, DType::kF64, L("x=2:S(0)")))}};
    EXPECT_TRUE(FailsWith(LoadStateDictInto(world, path, wide), "f64[6x5] here"));
    ASSERT_OK(LoadStateDictInto(world, path, wide, {.converts_floats = true}));
    EXPECT_EQ(OrThrow(wide.at("w").FullTensor()).ToVector<double>(),
              Tensor::Iota({6, 5}, DType::kF64).ToVector<double>());
  });
}

TEST(StateDicts, ABackgroundSaveHoldsTheValuesOfItsStart) {
  const std::string path = TempPath("state");
  OnRanks(2, [&](World& world) {
    const StateDict state = {{"w", Counting(world, {64, 33}, L("x=2:S(1)"))}};
    PendingSave save = SaveStateDictAsync(world, path, state, {.overwrite = true});
    state.at("w").local().Fill(0);
    EXPECT_OK(state.at("w").FullTensor());
    ASSERT_OK(save.Wait());
    EXPECT_TRUE(save.IsDone());
    ASSERT_OK(LoadStateDictInto(world, path, state));
    ExpectCounting(state.at("w"));
  });
}

TEST(StateDicts, EachRankReadsOnlyItsPiecesAndTogetherTheyCheckTheChecksums) {
  const std::string path = TempPath("state");
  OnRanks(4, [&](World& world) {
    const StateDict whole = {{"w", Counting(world, {64, 8}, L("x=1:R"))}};
    ASSERT_OK(SaveStateDict(world, path, whole, {.overwrite = true}));
    ASSERT_OK(Barrier(world, world.ranks()));
    if (world.rank() == 0) {
      std::string bytes = ReadWholeFile(path + "/__0_0.distcp");
      bytes[bytes.size() / 2] ^= 1;
      WriteTempFile("state/__0_0.distcp", bytes);
    }
    ASSERT_OK(Barrier(world, world.ranks()));
    for (const char* layout : {"x=4:S(0)", "x=2,y=2:R,S(1)"}) {
      int64_t read = 0;
      const auto count = [&](int64_t /*done*/, int64_t total) {
        read = total;
        return absl::OkStatus();
      };
      const DTensor target = OrThrow(DTensor::Empty(world, {64, 8}, DType::kF32, L(layout)));
      EXPECT_TRUE(FailsWith(
          LoadStateDictInto(world, path, {{"w", target}}, {.streaming = {.on_progress = count}}),
          "checksum"));
      EXPECT_EQ(read, target.local().num_bytes());
    }
  });
}

TEST(StateDicts, ALoadPrintsItsWarningsAndComparesReplicas) {
  const std::string path = TempPath("bare");
  std::filesystem::create_directory(path);
  for (const int rank : {0, 1}) {
    ASSERT_OK(WriteSafetensors(absl::StrCat(path, "/rank_", rank, ".safetensors"),
                               {{"w", Tensor::Full({2}, rank, DType::kF32)}}));
  }
  OnRanks(1, [&](World& world) {
    EXPECT_TRUE(FailsWith(LoadStateDict(world, path, "x=1:R", {.source = {.from = "x=2:R"}}),
                          "by up to 1"));
    EXPECT_TRUE(FailsWith(LoadStateDict(world, path + "/rank_1.safetensors", "x=1:R"), "rank_0"));
    ::testing::internal::CaptureStderr();
    EXPECT_OK(LoadStateDict(world, path, "x=1:R", {.source = {.from = "x=2:S(0)"}}));
    EXPECT_NE(::testing::internal::GetCapturedStderr().find("unchecked"), std::string::npos);
  });
}

TEST(StateDicts, OneRanksMistakeFailsAllAndLeavesTheWorldUsable) {
  const std::string path = TempPath("state");
  OnRanks(2, [&](World& world) {
    const DTensor tensor = Counting(world, {4}, L("x=2:S(0)"));
    const StateDict state = {{"w", tensor}};
    const bool errs = world.rank() == 1;
    ASSERT_OK(SaveStateDict(world, path, state, {.overwrite = true}));
    EXPECT_TRUE(FailsWith(SaveStateDict(world, path, state), "exists"));
    EXPECT_TRUE(FailsWith(SaveStateDictAsync(world, path, state).Wait(), "exists"));
    EXPECT_TRUE(
        FailsWith(SaveStateDict(world, errs ? path + "2" : path, state), "different paths"));
    EXPECT_TRUE(
        FailsWith(SaveStateDict(world, path, errs ? StateDict() : state), "doesn't pass it"));
    const StateDict other = {{"w", OrThrow(DTensor::Zeros(world, {4}, DType::kBF16, L("x=2:R")))}};
    EXPECT_TRUE(FailsWith(SaveStateDict(world, path, errs ? other : state), "bf16[4]"));
    EXPECT_TRUE(FailsWith(LoadStateDictInto(world, path, errs ? other : state),
                          "rank 1: tensor 'w' is f32[4]"));
    EXPECT_TRUE(FailsWith(LoadStateDictInto(world, path, {{"v", tensor}}), "no tensor 'v'"));
    ASSERT_OK(
        LoadStateDictInto(world, path, other, {.transforms = {R"({"cast": "w", "to": "bf16"})"}}));
    ExpectCounting(other.at("w"));
  });
}

}  // namespace
}  // namespace dtensor::testing
