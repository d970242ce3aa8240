// Redistribute on any shapes and layouts: awkward ones, more ranks than cores, and a whole model.

#include <cstring>
#include <ctime>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "dtensor/bench/suites.h"
#include "dtensor/dtensor/prepared_move.h"

namespace dtensor::bench {
namespace {

struct Move {
  Shape shape;
  std::string from;
  std::string to;
  DType dtype = DType::kF32;
};

// Whole numbers with a prime period, small enough for their sums to be exact.
Tensor PatternOf(const Move& move) {
  const int period = move.dtype == DType::kF32 ? 1'000'003 : 61;
  const Tensor whole = Tensor::Empty(move.shape, DType::kF32);
  float* values = whole.data<float>();
  for (int64_t i = 0, count = whole.num_elements(), value = 0; i < count; ++i) {
    value = value == period ? 1 : value + 1;
    values[i] = static_cast<float>(value);
  }
  return whole.To(move.dtype);
}

// A move's source, and its result as cut from the whole tensor. Repeats alternate between the
// pattern and its negation, and each addend is another multiple of it.
class MovedTensor {
 public:
  MovedTensor(World& world, const Move& move) {
    const Tensor whole = PatternOf(move);
    const Layout from = OrThrow(Layout::Parse(move.from)), to = OrThrow(Layout::Parse(move.to));
    const Layout equal_addends =
        OrThrow(Layout::Parse(absl::StrReplaceAll(move.from, {{"P", "R"}})));
    for (const int sign : {1, -1}) {
      sources_.push_back(
          (OrThrow(DTensor::FromWhole(world, whole, equal_addends)) *
           (sign * (1 + (from.mesh().Contains(world.rank()) ? from.AddendOf(world.rank()) : 0))))
              .local());
      const DTensor part = OrThrow(DTensor::FromWhole(world, whole, to));
      results_.push_back(
          (part * (sign * from.addend_count() * (1 + from.addend_count()) / 2)).local());
    }
  }

  void Rewrite(const DTensor& source, int repeat) const {
    source.local().CopyFrom(sources_[repeat % 2]);
  }
  void Check(const DTensor& result, int repeat) const {
    const Tensor& expected = results_[repeat % 2];
    if (expected.num_bytes() > 0 &&
        std::memcmp(result.local().bytes(), expected.bytes(), expected.num_bytes()) != 0)
      throw Error(absl::DataLossError("wrong result: " + result.ToString()));
  }

 private:
  std::vector<Tensor> sources_;
  std::vector<Tensor> results_;
};

// All of them in one call. Only a single move is ever prepared.
void MeasureMoves(World& world, const Measurement& what, const std::vector<Move>& moves,
                  bool is_prepared = false) {
  std::vector<MovedTensor> tensors;
  std::vector<DTensor> sources, results;
  std::vector<Layout> targets;
  int64_t bytes = 0;
  for (const Move& move : moves) {
    tensors.emplace_back(world, move);
    sources.push_back(
        OrThrow(DTensor::Empty(world, move.shape, move.dtype, OrThrow(Layout::Parse(move.from)))));
    targets.push_back(OrThrow(Layout::Parse(move.to)));
    bytes += NumElements(move.shape) * SizeOf(move.dtype);
  }
  const auto rewrite = [&](int repeat) {
    for (size_t i = 0; i < moves.size(); ++i) tensors[i].Rewrite(sources[i], repeat);
  };
  std::optional<PreparedMove> prepared;
  if (is_prepared) {
    results.push_back(OrThrow(DTensor::Empty(world, moves[0].shape, moves[0].dtype, targets[0])));
    prepared = OrThrow(PreparedMove::Create(sources[0], results[0]));
  }
  std::vector<double> starts;
  const auto work = [&] {
    starts.push_back(NowInMicroseconds());
    if (prepared) return OrThrow(prepared->Run());
    if (moves.size() == 1) return results.push_back(OrThrow(sources[0].Redistribute(targets[0])));
    results = OrThrow(Redistribute(sources, targets));
  };
  const auto check = [&](int repeat) {
    for (size_t i = 0; i < moves.size(); ++i) tensors[i].Check(results[i], repeat);
    if (!prepared) results.clear();
  };
  const bool is_local = world.backend() == Backend::kShm;
  const int warm_ups = is_local ? kWarmUps : 1;
  const auto largest = [&](double value) {
    const Tensor own = Tensor::FromVector({1}, std::vector{value});
    return OrThrow(AllReduce(world, world.ranks(), own, Reduction::kMax)).ToVector<double>()[0];
  };
  const auto meet = [&] { is_local ? BarrierOf(world)() : MeetQuietly(largest); };
  std::vector<double> times =
      TimeRepeats(is_local ? std::min(RepeatsFor(bytes), 51) : RepeatsOnLinks(bytes), rewrite, meet,
                  work, check, warm_ups);
  // Ranks that share a core start at different times, so all count from the first start.
  const Tensor own_starts = Tensor::FromVector({std::ssize(starts)}, starts);
  const auto firsts =
      OrThrow(AllReduce(world, world.ranks(), own_starts, Reduction::kMin)).ToVector<double>();
  for (size_t i = 0; i < times.size(); ++i) times[i] += starts[warm_ups + i] - firsts[warm_ups + i];
  ReportSlowest(world, what, times);
}

// The processor time that the other ranks spend while they wait for the first.
void MeasureWaiting(World& world) {
  constexpr std::chrono::microseconds kWait(500'000);
  BarrierOf(world)();
  if (world.rank() == 0) std::this_thread::sleep_for(kWait);
  const std::clock_t start = std::clock();
  BarrierOf(world)();
  const double spent = 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  const std::string name = absl::StrCat(world.size(), " ranks");
  ReportSlowest(world, {"waiting", name, "dtensor"}, {spent});
  if (world.rank() == 0) Report({"waiting", name, "the wait"}, {kWait.count()});
}

std::string Sectioned(std::string_view sections) {
  return absl::StrCat(R"({"mesh": "x=2", "placements": [{"shard": 1, "sections": [)", sections,
                      "]}]}");
}

// GPT-2's, with the dim that tensor parallel cuts.
std::vector<Move> Gpt2Moves() {
  constexpr int64_t kWidth = 768;
  std::vector<Move> moves;
  const auto add = [&](Shape shape, const char* placement = "R") {
    moves.push_back({std::move(shape), absl::StrCat("tp=2:", placement), "fsdp=2:S(0)"});
  };
  add({50257, kWidth}, "S(0)");
  add({1024, kWidth});
  for (int layer = 0; layer < 12; ++layer) {
    for (const auto& [out, in] : {std::pair(3, 1), std::pair(4, 4)}) {
      add({kWidth, out * kWidth}, "S(1)");
      add({out * kWidth}, "S(0)");
      add({in * kWidth, kWidth}, "S(0)");
      for (int vector = 0; vector < 3; ++vector) add({kWidth});  // Its bias, and the norm's two.
    }
  }
  add({kWidth});
  add({kWidth});
  return moves;
}

}  // namespace

void MeasureAwkwardMoves() {
  const std::string rows = "x=2:S(0)", columns = "x=2:S(1)", whole = "x=2:R", addends = "x=2:P";
  OnRanks(2, [&](World& world) {
    const auto measure = [&](const std::string& name, const char* like, const Move& move) {
      MeasureMoves(world, {"awkward", absl::StrCat(name, ", ", like), "dtensor", like}, {move});
    };
    measure("4099x4093", "S(1)->R", {{4099, 4093}, columns, whole});
    measure("4099x4093", "S(0)->S(1)", {{4099, 4093}, rows, columns});
    measure("4099x4093", "P->S(1)", {{4099, 4093}, addends, columns});
    measure("3-D", "S(0)->S(1)", {{256, 256, 256}, columns, "x=2:S(2)"});
    measure("bf16", "P->R", {{4096, 8192}, addends, whole, DType::kBF16});
    measure("bf16", "P->S(1)", {{4096, 8192}, addends, columns, DType::kBF16});
    measure("fused sections", "S(1)->R", {{4096, 4096}, Sectioned("3072, 512, 512"), whole});
    for (const int64_t run : {16, 24, 32, 64}) {
      const Shape shape = {(int64_t{32} << 20) / run, run / 2};
      const std::string name = absl::StrCat("runs of ", run, " bytes");
      measure(name, "S(1)->R", {shape, columns, whole});
      measure(name, "S(0)->S(1)", {shape, rows, columns});
      measure(name, "P->S(1)", {shape, addends, columns});
    }
  });
}

void MeasureCrowdedMoves() {
  constexpr const char* kMoves[][2] = {{"S(0),S(1)", "R,R"},
                                       {"S(0),S(1)", "S(1),S(0)"},
                                       {"P,S(1)", "S(0),S(0)"},
                                       {"S(0),P", "S(0),R"}};
  for (const int ranks : {2, 4, 8}) {
    OnRanks(ranks, [&](World& world) {
      MeasureWaiting(world);
      if (ranks == 2) return;
      const std::string mesh = absl::StrCat("a=2,b=", ranks / 2, ":");
      for (const int64_t side : {512, 2048}) {
        for (const auto& [from, to] : kMoves) {
          MeasureMoves(world,
                       {absl::StrCat(ranks, " ranks, ", SizeName(4 * side * side)),
                        absl::StrCat(from, "->", to), "dtensor"},
                       {{{side, side}, mesh + from, mesh + to}});
        }
      }
    });
  }
}

void MeasureMovesBetweenHosts(const std::string& backend, char** words) {
  constexpr int64_t kLargestPreparedSide = 32;
  const auto world = OrThrow(
      JoinWorld({.backend = OrThrow(ParseBackend(backend)), .world = {.compute_threads = 1}}));
  BindToCore(world->rank());
  for (; *words != nullptr; words += 5) {
    const int64_t count = std::stoll(words[1]), side = std::stoll(words[2]);
    const std::string name =
        absl::StrReplaceAll(absl::StrCat(words[3], "->", words[4]), {{"a=2,b=2:", ""}});
    const std::vector<Move> moves(count, {{side, side}, words[3], words[4]});
    MeasureMoves(*world, {words[0], name, "dtensor, " + backend}, moves);
    if (side <= kLargestPreparedSide)
      MeasureMoves(*world, {words[0], name, "dtensor, " + backend + ", prepared"}, moves,
                   /*is_prepared=*/true);
  }
}

void MeasureStateDict() {
  OnRanks(2, [](World& world) {
    MeasureMoves(world, {"state dict", "GPT-2, tp to fsdp", "dtensor"}, Gpt2Moves());
  });
}

}  // namespace dtensor::bench
