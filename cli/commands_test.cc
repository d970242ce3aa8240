#include "dtensor/cli/commands.h"

#include <filesystem>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "dtensor/base/internal/json_reader.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/cli/progress_bar.h"
#include "dtensor/cli/source_values.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

constexpr const char* kState = "testing/golden/checkpoints/expected.safetensors";

struct Ran {
  JsonValue Json() const { return OrThrow(JsonValue::ParseMachineWritten(out)); }

  int status;
  std::string out;
  std::string err;
};

// The words of `line`, and then `more`, which may hold spaces.
Ran Command(std::string_view line, const std::vector<std::string>& more = {}, bool colour = false) {
  std::vector<std::string> words =
      absl::StrSplit(absl::StrCat("dtensor ", line), ' ', absl::SkipEmpty());
  words.insert(words.end(), more.begin(), more.end());
  std::vector<const char*> argv(words.size());
  std::ranges::transform(words, argv.begin(), &std::string::c_str);
  std::ostringstream out;
  std::ostringstream err;
  const int status = cli::Main(static_cast<int>(argv.size()), argv.data(), {out, err, colour});
  return {status, out.str(), err.str()};
}

TEST(Show, DrawsAndListsWhoHoldsWhat) {
  EXPECT_EQ(Command("show dp=2,tp=3:R,S(1) --shape 5x4").out,
            R"(tensor: f32[5x4], 80 B, on dp=2,tp=3:R,S(1)

         0:2     2:4
      ┌───────┬───────┐
  0:5 │  0,3  │  1,4  │
      └───────┴───────┘

  rank  dp,tp  local shape  holds
     0  0,0    5x2          [0:5, 0:2]
     1  0,1    5x2          [0:5, 2:4]
     2  0,2    5x0          nothing
     3  1,0    5x2          [0:5, 0:2]
     4  1,1    5x2          [0:5, 2:4]
     5  1,2    5x0          nothing
)");
  EXPECT_TRUE(
      Contains(Command("show a=2:S(0) --shape 4", {}, /*colour=*/true).out, "\x1b[30;48;5;"));
  EXPECT_TRUE(Contains(Command("show a=99,b=99:S(2),S(0) --shape 99x3x99").out,
                       "rows: dim 0, columns: dim 2"));
  EXPECT_EQ(Command("show a=2:S(0) --shape 1x8 --json").out, R"({
  "ranks": [
    {"rank": 0, "local_shape": [1, 8], "pieces": [{"offsets": [0, 0], "sizes": [1, 8], "local_offsets": [0, 0]}]},
    {"rank": 1, "local_shape": [0, 8], "pieces": []}
  ]
}
)");
}

TEST(Plan, ReadsLikeAnExplanation) {
  EXPECT_EQ(Command("plan --shape 8x8 --from dp=2,tp=4:P,P --to dp=2,tp=4:S(0),R").out,
            R"(tensor: f32[8x8], 256 B
  1. reduce_scatter over dp,tp: 1.75 KiB
     dp=2,tp=4:P,P  ->  dp=2,tp=4:S(0),S(*)
  2. all_gather over tp: 768 B
     dp=2,tp=4:S(0),S(*)  ->  dp=2,tp=4:S(0),R
S(*): each element is reduced on just one rank of the axis, which the planner picks.

bytes received  2.5 KiB (2560), lower bound 2.5 KiB (2560)
busiest rank    sends 320 B, receives 320 B, stages 0 B
estimated time  4.03 us, at 2 us and 10 GB/s inside a host
)");
}

TEST(Plan, TakesHostsLinksAndAListOfTensors) {
  const std::string list = WriteTempFile(
      "list.json",
      R"([{"name": "w\u001b", "shape": [1000, 1000], "dtype": "torch.int8"}, {"name": "b", "shape": [], "dtype": "F32"}])");
  const Ran ran = Command(
      "plan --from a=2:S(0) --to a=2:R --ranks-per-host 1 --inter-host-latency 1s "
      "--inter-host-bandwidth 8Mb/s --json --tensors",
      {list});
  EXPECT_EQ(*ran.Json()["summary"]["cross_host_bytes"].AsInteger(), 1000000);
  EXPECT_EQ(*ran.Json()["summary"]["estimated_seconds"].AsNumber(), 1.5);
  EXPECT_TRUE(Contains(ran.err, "missing in 1 tensor, replicated instead: 'b'"));
  EXPECT_TRUE(Contains(Command("plan --from a=2:S(0) --to a=2:R --tensors", {list}).out,
                       "w\\x1b: i8[1000x1000]"));
}

TEST(Run, VerifiesEveryDTypeAndReduction) {
  int count = 0;
  for (const DType dtype : kAllDTypes) {
    for (const Reduction reduction : kAllReductions) {
      if (!CheckReduction(reduction, dtype).ok() || ++count % kSweepStride != 0) continue;
      for (const char* to : {"a=3,b=4:S(1),R", "a=3,b=4:P(max),S(0)"}) {
        const Ran ran = Command(absl::StrCat(
            "run --repeat 1 --json --shape 13x9 --dtype ", ToString(dtype), " --from a=3,b=4:P(",
            ToString(reduction), "),P(", ToString(reduction), ") --to ", to));
        ASSERT_EQ(ran.status, 0) << ran.err;
        ASSERT_TRUE(*ran.Json()["verified"].AsBool());
      }
    }
  }
}

TEST(Run, VerifiesRandomMovesAtTheBoundAndDrawsThem) {
  for (int seed = 0; seed < 500; seed += kSweepStride) {
    Generator random(seed);
    const Move move = random.RandomMove(7);
    const bool averages =
        move.from.reduction() == Reduction::kAvg || move.to.reduction() == Reduction::kAvg;
    const DType dtype = kAllDTypes[random.Below(averages ? 6 : 12)];
    const std::vector<std::string> what = {
        "--shape", ShapeToString(move.shape), "--dtype", std::string(ToString(dtype)),
        "--from",  move.from.ToString(),      "--to",    move.to.ToString()};
    const Ran ran = Command(
        seed % 2 == 0 ? "run --repeat 1 --json" : "run --repeat 1 --json --backend threads", what);
    ASSERT_EQ(ran.status, 0) << ran.err << move.ToString() << " --dtype " << ToString(dtype);
    if (!move.to.reduction()) {
      ASSERT_EQ(*ran.Json()["bytes_received"].AsInteger(),
                BruteForceBound({move.from, move.shape}, {move.to, move.shape}) * SizeOf(dtype));
    }
    if (seed % 4 != 0) continue;
    ASSERT_EQ(
        Command("plan --transfers --rank 0 --ranks-per-host 3 --svg " + TempPath("plan.svg"), what)
            .status,
        0);
    ASSERT_EQ(Command("show --svg " + TempPath("show.svg"),
                      {move.to.ToString(), "--shape", ShapeToString(move.shape)})
                  .status,
              0);
  }
}

TEST(Run, DumpsEachTargetRanksPiecesOfAFile) {
  const Checkpoint state = OrThrow(Checkpoint::Open(kState));
  for (const char* from : {"dp=2,tp=2:R,S(1)", "dp=2,tp=2:P,S(0)", "a=3:P(prod)", "a=3:P(min)"}) {
    const Ran ran = Command(absl::StrCat("run --tensors ", kState, " --from ", from,
                                         " --to a=2,b=2@1:S(0),S(0) --dump"),
                            {TempPath("ranks é")});
    ASSERT_EQ(ran.status, 0) << ran.err;
    EXPECT_TRUE(Contains(ran.out, "yes: every element of 11 tensors on 5 ranks"));
    EXPECT_TRUE(Contains(
        ran.out, "--to shards a dim that is missing in 1 tensor, replicated instead: 'step'"));
    EXPECT_FALSE(std::filesystem::exists(TempPath("ranks é/rank-00000.safetensors")));
    for (const Checkpoint::Entry& entry : state.entries()) {
      const std::vector<double> whole = state.Read(entry.name)->ToVector<double>();
      for (const auto& [rank, shard] :
           DenseLayout(L(entry.shape.empty() ? "a=4@1:R" : "a=2,b=2@1:S(0),S(0)"), entry.shape)
               .by_rank) {
        const Tensor dumped = OrThrow(OrThrow(Checkpoint::Open(TempPath(absl::StrCat(
                                                  "ranks é/rank-0000", rank, ".safetensors"))))
                                          .Read(entry.name));
        std::vector<double> expected(shard.elements.size());
        std::ranges::transform(shard.elements, expected.begin(),
                               [&](int64_t element) { return whole[element]; });
        EXPECT_EQ(dumped.shape(), DimsView(shard.local_shape));
        EXPECT_EQ(dumped.ToVector<double>(), expected) << entry.name;
      }
    }
  }
}

TEST(Run, NotesWhatMayBeAMistake) {
  ASSERT_EQ(Command("run --shape 8 --from a=3:R --to a=3:R --dump", {TempPath("dump")}).status, 0);
  const Ran ran = Command(
      R"(run --shape 8 --from a=3:R --to {"mesh":"a=2","placements":"R","tensors":[{"match":"tensr"}]} --dump)",
      {TempPath("dump")});
  EXPECT_TRUE(Contains(ran.out, "--to has a rule that no tensor takes: 'tensr'"));
  EXPECT_TRUE(Contains(ran.out, "rank-00002.safetensors' is not from this run"));
}

TEST(Run, TakesAPlanFileWithOrWithoutValues) {
  const Ran planned = Command(absl::StrCat(
      "plan --json --transfers --ranks-per-host 2 --from a=4:P --to b=3@2:S(0) --tensors ",
      kState));
  const std::string plan = WriteTempFile("plan.json", planned.out);
  for (const std::string& line :
       {std::string("run --json --plan"),
        absl::StrCat("run --json --memory 1KiB --tensors ", kState, " --plan")}) {
    const Ran ran = Command(line, {plan});
    ASSERT_EQ(ran.status, 0) << ran.err;
    EXPECT_EQ(*ran.Json()["bytes_received"].AsInteger(),
              *planned.Json()["summary"]["bytes_received"].AsInteger());
  }
  EXPECT_TRUE(Contains(Command("run --shape 4 --plan", {plan}).err, "not among those given"));
}

TEST(Run, TheCheckFindsOneWrongElement) {
  OnRanks(2, [](World& world) {
    for (const auto& [from, to] :
         {std::pair{"a=2:S(0)", "a=2:S(1)"}, {"a=2:P(avg)", "a=2:R"}, {"a=2:S(1)", "a=2:P"}}) {
      const Plan plan = OrThrow(Plan::Create({6, 6}, DType::kF32, L(from), L(to)));
      const cli::SourceValues values("t", plan, nullptr);
      const DTensor source = OrThrow(DTensor::Empty(world, {6, 6}, DType::kF32, L(from)));
      ASSERT_OK(values.Fill(source));
      const DTensor result = OrThrow(source.Redistribute(L(to)));
      EXPECT_EQ(OrThrow(values.FindDifference(result)), std::nullopt);
      result.local().Slice({{4, 1}, {1, 1}}).Fill(result.local().At({4, 2}).ToDouble() + 3);
      EXPECT_TRUE(Contains(OrThrow(values.FindDifference(result)).value_or(""), "at [4, ")) << from;
    }
  });
}

TEST(ProgressBar, ShowsSpeedAndTimeLeftOnlyForLongWork) {
  using namespace std::chrono_literals;
  const cli::ProgressBar::Clock::time_point start;
  for (const bool is_terminal : {false, true}) {
    std::ostringstream out;
    cli::ProgressBar bar(out, is_terminal, start);
    bar.Show(1, 4 << 20, start + 10ms);
    EXPECT_EQ(out.str(), "");
    bar.Show(1 << 20, 4 << 20, start + 32s);
    bar.Clear();
    const std::string line = "[#####               ]  25%  1 MiB of 4 MiB  32 KiB/s  1:36 left";
    EXPECT_EQ(out.str(), is_terminal ? "\r" + line + "\x1b[K\r\x1b[K" : line + "\n");
  }
}

TEST(Svg, KeepsNamesAsText) {
  ASSERT_EQ(Command("plan --from dp=2,tp=3:R,P --to dp=2,tp=3:R,R --svg",
                    {TempPath("plan.svg"), "--tensors",
                     R"([{"name": "q<k>&v", "shape": [6, 6], "dtype": "f32"}])"})
                .status,
            0);
  const std::string svg = ReadWholeFile(TempPath("plan.svg"));
  for (const char* text :
       {">q&lt;k&gt;&amp;v: f32[6x6]", ">1. reduce_scatter over tp: 288 B<",
        ">2. all_gather over dp,tp: 720 B<", ">dp=2,tp=3:S(*),S(*)<", "<title>5 to 0: 24 B<"}) {
    EXPECT_TRUE(Contains(svg, text));
  }
}

TEST(BadInput, GetsOneLineWithTheCauseAndTheFixAndStatus2) {
  const std::string truncated =
      WriteTempFile("cut.safetensors", ReadWholeFile(kState).substr(0, 1500));
  for (const auto& [line, words] : std::vector<std::pair<std::string, std::string>>{
           {"run --shape 8x6 --from a=2:S(2) --to a=2:R",
            "dim 2 is out of range for shape 8x6; use a dim from -2 to 1"},
           {"plan --shape 8x6 --from a=2,b=2:S(0) --to a=2:R",
            "--from: the mesh has 2 axes (a, b) but the layout has 1 placement; give one per axis"},
           {"show a=2,a=2:R,R --shape 8", "'a' is repeated; give each axis its own name"},
           {R"(show {"chunk":{"dim":0,"ranks":[0,0]}} --shape 8)",
            "rank 0 is repeated; list each rank once"},
           {"plan --shape 4294967296x4294967296 --from a=2:R --to a=2:R",
            "overflows a 64-bit count of bytes; use smaller sizes"},
           {"run --from a=2:R --to a=2:R --tensors " + truncated,
            "truncated: it has 1500 bytes, but tensor 'layer.0.up.weight' ends at byte 1620; "
            "download"},
           {"run --shape 999999x999999 --from a=2:R --to a=2:R", "this machine has"},
           {"run --shape 8 --from a=2:R --to a=2000:R", "at most 1024"},
           {"show a=2:P(avg) --shape 8 --dtype i8", "avg is not defined on i8"},
           {"show a=2:R --shape 8 --dtype f12", "unknown dtype 'f12'"},
           {"", "no command"},
           {"frobnicate", "unknown command 'frobnicate'"},
           {"show --shape 8", "LAYOUT is required"},
           {"show a=2:R", "either --shape"},
           {"plan --shape 8 --from a=2:R", "--to is missing"},
           {"plan --shape 8 --form a=2:R", "--form"},
           {"show absent.json --shape 8", "No such file"},
           {"plan --shape 8 --from a=2:R --to a=2:R --rank 2", "use 0 to 1"},
           {"plan --shape 8 --from a=2:R --to a=2:R --memory lots", "like 256MiB"},
           {"plan --shape 8 --from a=2:R --to a=2:R --ranks-per-host 0", "1 or more"},
           {"show a=2:R --shape 8 --svg absent/a.svg", "can't write"},
           {"run --shape 8 --from a=2:R --to a=2:R --repeat 0", "--repeat 0"},
           {"run --shape 8 --from a=2:R --to a=2:R --backend gloo",
            "use shm, threads, ucx, mpi or nccl"},
           {"launch -- true", "--ranks is required"},
           {"launch -n 0 -- true", "use 1 to 1024"},
           {"launch -n 2", "no program given"},
           {"launch -n 2 -- ./absent -n", "can't run './absent': No such file"},
           {"run --plan p.json --from a=2:R", "leave out --from"}}) {
    const Ran ran = Command(line);
    EXPECT_EQ(ran.status, 2) << line;
    EXPECT_EQ(ran.out, "") << line;
    EXPECT_EQ(std::ranges::count(ran.err, '\n'), 1) << ran.err;
    EXPECT_TRUE(Contains(ran.err, words));
  }
  EXPECT_TRUE(Contains(Command("run --help").out, "--dump DIR"));
}

}  // namespace
}  // namespace dtensor::testing
