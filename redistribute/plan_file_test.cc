#include "dtensor/redistribute/plan_file.h"

#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

std::string TextOf(const PlanFile& file, const PlanFile::WriteOptions& options) {
  std::ostringstream text;
  file.Write(OrThrow(PlanReport::Create(file.plans)), options, text);
  return text.str();
}

PlanFile RandomFile(int seed) {
  Generator random(seed);
  const Move move = random.RandomMove(8);
  const PlanOptions options{.hosts = random.OneIn(2) ? random.RandomHosts(8) : Hosts(),
                            .memory_budget = 1024 + seed};
  return {options,
          {"a \"name\""},
          {OrThrow(Plan::Create(move.shape, DType::kF32, move.from, move.to, options))}};
}

std::string OneTensor(std::string_view from, std::string_view to, std::string_view transfers,
                      std::string_view op = "all_to_all_single") {
  return absl::StrCat(
      R"({"version": 1, "tensors": [{"name": "t", "shape": [4], "dtype": "f32", "from": ")", from,
      R"(", "to": ")", to, R"(", "steps": [{"op": ")", op, R"(", "transfers": [)", transfers,
      "]}]}]}");
}

std::string Sends(int from, int to, int offset, int size, std::string_view more = "") {
  return absl::StrCat(R"({"from_rank": )", from, R"(, "to_rank": )", to, R"(, "offsets": [)",
                      offset, R"(], "sizes": [)", size, "]", more, "}");
}

TEST(PlanFile, ReadsBackToTheSameBytes) {
  for (int seed = 0; seed < 1000; seed += kSweepStride) {
    const PlanFile::WriteOptions options{.rank = seed % 3 == 0 ? std::optional(0) : std::nullopt,
                                         .transfers = seed % 2 == 0};
    const std::string text = TextOf(RandomFile(seed), options);
    const absl::StatusOr<PlanFile> read = PlanFile::Parse(text);
    ASSERT_OK(read) << text;
    ASSERT_FALSE(read->lists_other_transfers) << text;
    ASSERT_EQ(TextOf(*read, options), text);
  }
}

TEST(PlanFile, AnyValidRouteIsAcceptedAndAnyMissingOrRepeatedTransferIsNot) {
  int rerouted = 0;
  int damaged = 0;
  for (int seed = 0; seed < 1500; seed += kSweepStride) {
    const PlanFile file = RandomFile(seed);
    std::vector<std::string> lines = absl::StrSplit(TextOf(file, {.transfers = true}), '\n');
    // With other options, the planner's own routes differ from the file's.
    *std::ranges::find_if(lines, [](const std::string& line) {
      return line.starts_with("  \"options\"");
    }) = R"("options": {"ranks_per_host": 3},)";
    const absl::StatusOr<PlanFile> read = PlanFile::Parse(absl::StrJoin(lines, "\n"));
    ASSERT_OK(read) << absl::StrJoin(lines, "\n");
    rerouted += read->lists_other_transfers ? 1 : 0;

    std::vector<size_t> transfers;
    for (size_t i = 0; i < lines.size(); ++i) {
      if (lines[i].find("from_rank") != std::string::npos && lines[i].ends_with(',')) {
        transfers.push_back(i);
      }
    }
    if (transfers.empty()) continue;
    std::string& line = lines[transfers[seed / 2 % transfers.size()]];
    line = seed % 2 == 0 ? "" : absl::StrCat(line, line);
    ASSERT_TRUE(FailsWith(PlanFile::Parse(absl::StrJoin(lines, "\n")),
                          seed % 2 == 0 ? "plan again" : "an overlap"))
        << absl::StrJoin(lines, "\n");
    ++damaged;
  }
  EXPECT_GT(rerouted, 200 / kSweepStride);
  EXPECT_GT(damaged, 500 / kSweepStride);
}

TEST(PlanFile, WhatOtherToolsRelyOnIsCheckedToo) {
  const PlanFile file{
      {}, {"t"}, {OrThrow(Plan::Create({4}, DType::kF32, L("a=3:P(avg)"), L("b=2@3:P")))}};
  const std::string text = TextOf(file, {.rank = 0, .transfers = true});
  const auto edited = [&](std::string_view from, std::string_view to) {
    return PlanFile::Parse(absl::StrReplaceAll(text, {{from, to}}));
  };
  EXPECT_TRUE(FailsWith(edited(R"("addends": 3)", R"("addends": 2)"), "reduce 3 addends"));
  EXPECT_TRUE(
      FailsWith(edited(R"("identity_of": "sum")", R"("identity_of": "prod")"), "reduction is sum"));
  EXPECT_TRUE(FailsWith(edited(R"({"rank": 3, "offsets": [0], "sizes": [2]},)", ""),
                        "to_values: the boxes leave a hole"));
  EXPECT_TRUE(FailsWith(edited(R"("input_split_sizes": [)", R"("input_split_sizes": [1, )"),
                        "each of the 5 ranks"));
  EXPECT_TRUE(
      FailsWith(PlanFile::Parse(text.substr(0, text.find("\"steps\"")) + R"("steps": []}]})"),
                "leave a hole"));
}

TEST(PlanFile, SaysWhatIsWrongAndWhere) {
  const std::string back = Sends(1, 0, 2, 2);
  const std::string sum = R"(, "reduce": "sum")";
  EXPECT_OK(PlanFile::Parse(
      "\xef\xbb\xbf// by hand\r\n" +
      OneTensor("a=2:S(0)", "a=2:R", Sends(0, 1, 1, 1) + "," + back + "," + Sends(0, 1, 0, 1))));
  EXPECT_OK(PlanFile::Parse(
      OneTensor("a=2:P", "a=2:R", Sends(1, 0, 0, 4, sum) + "," + Sends(0, 1, 0, 4), "all_reduce")));
  for (
      const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
          {OneTensor("a=2:S(0)", "a=2:R", back + "," + Sends(0, 1, 0, 1)),
           "tensors[0]: the transfers leave a hole: rank 1 never gets index [1]"},
          {OneTensor("a=2:S(0)", "a=2:R", back + "," + Sends(1, 0, 3, 1)),
           "tensors[0].steps[0].transfers[1]: an overlap: rank 0 already has [3:4]"},
          {OneTensor("a=2:S(0)", "a=2:R", Sends(0, 2, 0, 2)),
           "transfers[0].to_rank: rank 2 is out of range"},
          {OneTensor("a=2:S(0)", "a=2:R", Sends(0, 1, 3, 2)), "the box is out of range"},
          {OneTensor("a=2:S(0)", "a=2:R", Sends(0, 1, 0, 3)),
           "rank 0 sends index [2], which it doesn't hold"},
          {OneTensor("a=2:S(0)", "a=2:R", Sends(0, 1, 0, 2, sum)), "no such Partial"},
          {OneTensor("a=2:P", "a=2:R", Sends(1, 0, 0, 4, sum) + "," + Sends(0, 1, 0, 4),
                     "reduce_scatter"),
           "has no such transfer"},
          {OneTensor("a=2:P", "a=2:R", Sends(1, 0, 0, 4, sum), "reduce_scatter"),
           "never gets every addend"},
          {R"({"mesh": "a=2"})", "a layout, not a plan"},
          {OneTensor("a=2:S(0)", "a=2:R", "", "gossip"), "unknown op 'gossip'"},
          {OneTensor("a=2:S(0)", "a=2:R", Sends(0, 1, 0, 2, R"(, "size": 2)")),
           "transfers[0].size: unknown key 'size'; did you mean 'sizes'?"},
          {OneTensor("a=2:S(1)", "a=2:R", ""), "tensors[0]: the source layout: can't shard"},
          {R"({"version": 2, "tensors": {}})", "version 2 is newer"},
          {R"({"version": 1})", "tensors: this key is missing"},
          {R"({"tensors": [], "summary": {"bytes_recieved": 0}})", "summary.bytes_recieved"},
          {R"({"tensors": [], "rank": 3})", "rank 3 is out of range"},
          {R"({"tensors": [{"name": "t", "shape": [4], "dtype": "f32", "from": "a=1:R", "to": "a=1:R", "to_pieces": [{"rank": 0, "local_shape": [4], "pieces": []}]}]})",
           "not the pieces that the layout gives rank 0"}}) {
    EXPECT_TRUE(FailsWith(PlanFile::Parse(text), words));
  }
}

}  // namespace
}  // namespace dtensor::testing
