// Operators, a training step, generation and float8 casts. torch_models.py does the same work.

#include <array>
#include <cstring>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "dtensor/bench/model_work.h"
#include "dtensor/bench/suites.h"
#include "dtensor/examples/gpt2.h"

namespace dtensor::bench {
namespace {

void Nothing(int /*repeat*/) {}

DTensor Spread(World& world, const Tensor& whole, std::string_view layout) {
  return OrThrow(DTensor::FromWhole(world, whole, OrThrow(Layout::Parse(layout))));
}

void MeasureStep(World& world, int64_t width, int64_t tokens, DType dtype) {
  BlockTrainer trainer(world, width, tokens, dtype);
  Measurement what{absl::StrCat("training, hidden ", width), std::string(ToString(dtype)),
                   "dtensor"};
  double loss = 0;
  const auto rewrite = [&](int) { trainer.RewriteInput(); };
  const auto step = [&] { loss = Item(trainer.Step()); };
  const auto keep_digest = [&](int repeat) {
    // PyTorch has no master weights, so in bf16 only the first step is the same.
    if (repeat == (dtype == DType::kF32 ? kWarmUps : 0)) what.check = trainer.Digest(loss);
  };
  const std::vector<double> times =
      TimeRepeats(width > 1024 ? 3 : 21, rewrite, BarrierOf(world), step, keep_digest);
  ReportSlowest(world, what, times);
}

// The limit of a step: each of a rank's seven matrices takes one product forward, and two backward.
void MeasureMatMuls(World& world, int64_t width, int64_t tokens, DType dtype) {
  const auto noise = [&](int64_t rows, int64_t columns) {
    return DTensor::Local(world, Noise({rows, columns}, 1, 1).To(dtype));
  };
  const int64_t heads = width / 2, hidden = width * 11 / 8;
  std::vector<std::array<DTensor, 3>> layers;
  for (const auto& [in, out] : {std::pair{width, heads},
                                {width, heads},
                                {width, heads},
                                {heads, width},
                                {width, hidden},
                                {width, hidden},
                                {hidden, width}})
    layers.push_back({noise(tokens, in), noise(out, in), noise(tokens, out)});
  const auto multiply = [&] {
    for (const auto& [input, weight, gradient] : layers) {
      MatMul(input, Transpose(weight, 0, 1));
      MatMul(gradient, weight);
      MatMul(Transpose(gradient, 0, 1), input);
    }
  };
  ReportSlowest(
      world,
      {absl::StrCat("training, hidden ", width), std::string(ToString(dtype)), "only the matmuls"},
      TimeRepeats(21, Nothing, BarrierOf(world), multiply, Nothing));
}

void MeasureTokens(World& world, const std::string& folder, const std::string& contender) {
  constexpr int kPromptLength = 32, kTokens = 33;
  const DeviceMesh mesh = OrThrow(DeviceMesh::Create({{"tp", world.size()}}));
  gpt2::Model model(world, OrThrow(Checkpoint::Open(folder)));
  nn::Parallelize(model, mesh, gpt2::Plan());
  model.Load(folder);

  const NoGradScope no_grad;
  std::vector<int64_t> prompt(kPromptLength);
  std::iota(prompt.begin(), prompt.end(), 1000);
  DTensor token = gpt2::LikeliestNext(model(OrThrow(DTensor::FromWhole(
      world, Tensor::FromVector({kPromptLength}, prompt), nn::BatchLayout(mesh)))));
  double digest = 0;
  const std::vector<double> times = TimeRepeats(
      kTokens, Nothing, BarrierOf(world), [&] { token = gpt2::LikeliestNext(model(token)); },
      [&](int repeat) { digest += (repeat + 1) * Item(token); });
  ReportSlowest(world, {"generation", "GPT-2", contender, "", digest}, times);
}

void MeasureCasts(World& world, DType dtype) {
  const int64_t count = (int64_t{64} << 20) / SizeOf(dtype);
  const Tensor values = Noise({count}, 1, 7).To(dtype);
  const DTensor x = DTensor::Local(world, values.Clone(world.allocator()));
  const DTensor cast = ToFloat8(x);
  const Tensor copy = x.local().Clone();
  const Tensor payload = cast.local().Clone();
  const auto rewrite = [&](int) {
    x.local().CopyFrom(values);
    cast.local().CopyFrom(payload);
  };
  const auto measure = [&](const char* name, const std::function<DTensor()>& work) {
    Measurement what{"float8", absl::StrCat(ToString(dtype), ", ", name), "dtensor"};
    std::optional<DTensor> result;
    const auto check = [&](int) {
      const double digest = DigestOf(*std::exchange(result, std::nullopt));
      if (what.check.value_or(digest) != digest)
        throw Error(absl::DataLossError("two casts differ"));
      what.check = digest;
    };
    const std::vector<double> times =
        TimeRepeats(5, rewrite, [] {}, [&] { result = work(); }, check);
    Report(what, times);
    Report({what.work, what.name, "memcpy"},
           TimeRepeats(
               5, rewrite, [] {},
               [&] { std::memcpy(copy.bytes(), x.local().bytes(), copy.num_bytes()); }, Nothing));
  };
  measure("scale and cast", [&] { return ToFloat8(x, cast.scale()); });
  measure("amax, scale and cast", [&] { return ToFloat8(x); });
  measure("widen", [&] { return FromFloat8(cast); });
}

}  // namespace

void MeasureOperators() {
  OnRanks(2, [](World& world) {
    constexpr int64_t kSide = 32;
    const DTensor x = Spread(world, Tensor::Zeros({kSide, kSide}, DType::kF32), "tp=2:S(0)");
    const DTensor twos = Spread(world, Tensor::Full({kSide, kSide}, 2, DType::kF32), "tp=2:R");
    const auto measure = [&](const char* name, int64_t factor, auto work) {
      std::optional<DTensor> result;
      const auto check = [&](int repeat) {
        const auto values = result->local().ToVector<int64_t>();
        if (std::ranges::count(values, factor * repeat) != kSide * kSide / 2)
          throw Error(absl::DataLossError(absl::StrCat("wrong result for ", name)));
        result.reset();
      };
      ReportSlowest(world, {"operator", name, "dtensor"},
                    TimeRepeats(
                        1001, [&](int repeat) { x.local().Fill(repeat); }, [] {},
                        [&] { result = work(); }, check));
    };
    measure("32x32 add", 2, [&] { return x + x; });
    measure("32x32 matmul", 2 * kSide, [&] { return MatMul(x, twos); });
  });
}

void MeasureTraining() {
  OnRanks(2, [](World& world) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      MeasureStep(world, 512, 128, dtype);
      MeasureMatMuls(world, 512, 128, dtype);
      MeasureStep(world, 2048, 1024, dtype);
    }
  });
}

void MeasureGeneration(const std::string& folder) {
  OnRanks(2, [&](World& world) { MeasureTokens(world, folder, "dtensor"); });
  for (const int threads : {1, 2}) {
    const std::string contender =
        threads == 1 ? "dtensor, tp=1, 1 thread" : "dtensor, tp=1, 2 threads";
    OnRanks(1, [&](World& world) { MeasureTokens(world, folder, contender); },
            {.compute_threads = threads});
  }
}

void MeasureFloat8() {
  const auto body = [](World& world) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) MeasureCasts(world, dtype);
  };
  OnRanks(1, body, {.compute_threads = 1});
}

}  // namespace dtensor::bench
