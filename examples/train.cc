// Trains the model of llama.h on the bytes of a text file. Every mesh gives the same losses.
//
//   dtensor launch -n 4 -- train README.md --mesh fsdp=2,tp=2 --sequence-parallel --save run

#include <cstdio>
#include <fstream>
#include <iostream>
#include <iterator>
#include <random>

#include "CLI/CLI.hpp"
#include "llama.h"

namespace {

using namespace dtensor;

constexpr int64_t kBatch = 8;
constexpr int64_t kLength = 64;

struct Flags {
  std::string text;
  std::string mesh;
  int64_t steps = 20;
  llama::Parallelism parallelism;
  bool is_bf16 = false;
  std::string save;
  std::string resume;
  std::string trace;
};

// [kBatch, kLength + 1] bytes, which depend on the step alone.
Tensor BatchOf(const std::string& text, int64_t step) {
  std::mt19937_64 random(step);
  std::vector<uint8_t> bytes;
  for (int64_t row = 0; row < kBatch; ++row) {
    const auto first = text.begin() + static_cast<int64_t>(random() % (text.size() - kLength));
    bytes.insert(bytes.end(), first, first + kLength + 1);
  }
  return Tensor::FromVector({kBatch, kLength + 1}, bytes);
}

void Train(World& world, const Flags& flags) {
  std::ifstream file(flags.text, std::ios::binary);
  const std::string text(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(text) <= kLength)
    throw std::runtime_error(flags.text + " is too short to train on");
  const DeviceMesh mesh = OrThrow(
      DeviceMesh::Parse(flags.mesh.empty() ? "tp=" + std::to_string(world.size()) : flags.mesh));
  if (mesh.size() != world.size()) {
    throw std::runtime_error("start one rank for each of the mesh's: dtensor launch -n " +
                             std::to_string(mesh.size()) + " -- ...");
  }

  llama::Model model(world, {});
  model.SetDType(flags.is_bf16 || flags.parallelism.is_float8 ? DType::kBF16 : DType::kF32);
  if (flags.parallelism.is_float8) {
    nn::ConvertToFloat8(
        model, {.gather_weight_as_float8 = true},
        [](const std::string& name, const nn::Linear&) { return name != "lm_head"; });
  }
  nn::Parallelize(model, mesh, llama::ModelPlan(flags.parallelism));
  nn::AdamW optimizer(model.Parameters(), {.learning_rate = 3e-3});

  const DTensor steps_done =
      OrThrow(DTensor::Zeros(world, {}, DType::kI64, OrThrow(Layout::Replicated(world.ranks()))));
  StateDict state = model.State();
  state.merge(optimizer.State());
  state.emplace("steps_done", steps_done);
  if (!flags.resume.empty()) OrThrow(LoadStateDictInto(world, flags.resume, state));

  for (auto step = static_cast<int64_t>(Item(steps_done)); step < flags.steps; ++step) {
    std::optional<Trace> trace;
    if (!flags.trace.empty() && step + 1 == flags.steps) trace.emplace(world);
    const DTensor batch =
        OrThrow(DTensor::FromWhole(world, BatchOf(text, step), nn::BatchLayout(mesh)));
    const DTensor loss =
        CrossEntropy(model(Slice(batch, 1, 0, kLength)), Slice(batch, 1, 1, kLength + 1));
    optimizer.ZeroGrad();
    Backward(loss);
    nn::ClipGradientNorm(model.Parameters(), 1);
    optimizer.Step();
    steps_done.local().Fill(step + 1);

    const double value = Item(loss);
    if (world.rank() == 0)
      std::printf("step %ld loss %.6f\n%s", step + 1, value, trace ? trace->ToTable().c_str() : "");
    if (trace) OrThrow(trace->WriteAllRanks(flags.trace));
  }
  if (!flags.save.empty()) OrThrow(SaveStateDict(world, flags.save, state));
}

}  // namespace

int main(int argc, char** argv) try {
  Flags flags;
  CLI::App app("Trains a small Llama-style model on the bytes of a text file.");
  app.add_option("TEXT", flags.text)->required()->check(CLI::ExistingFile);
  app.add_option("--mesh", flags.mesh,
                 "Of the axes tp, fsdp and dp; by default, tp over all ranks");
  app.add_option("--steps", flags.steps, "The step to stop after")->capture_default_str();
  app.add_flag("--sequence-parallel", flags.parallelism.is_sequence_parallel,
               "Cuts the positions around the norms");
  app.add_flag("--bf16", flags.is_bf16, "In place of f32");
  app.add_flag("--float8", flags.parallelism.is_float8,
               "bf16, with the blocks' matmuls and gathers in float8");
  app.add_option("--save", flags.save, "A new folder for the model and the optimiser");
  app.add_option("--resume", flags.resume, "Such a folder, from any mesh");
  app.add_option("--trace", flags.trace,
                 "Prints the last step's collectives, and writes them here for Perfetto");
  CLI11_PARSE(app, argc, argv);
  Train(*OrThrow(JoinWorld()), flags);
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
