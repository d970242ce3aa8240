// Fine-tunes a model of causal_lm.h from its Hugging Face folder. Every mesh gives the same losses.
//
//   dtensor launch -n 8 -- finetune MODEL tokens.txt --mesh pp=2,ep=2,tp=2 --microbatches 4
//   --export tuned

#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <iostream>
#include <set>

#include "CLI/CLI.hpp"
#include "causal_lm.h"
#include "token_batches.h"

namespace {

using namespace dtensor;
namespace fs = std::filesystem;

struct Flags {
  std::string folder;
  std::string tokens;
  std::string mesh;
  std::string dtype = "f32";
  int64_t steps = 10;
  int64_t stop_after = INT64_MAX;
  int64_t batch = 8;
  int64_t length = 128;
  int microbatches = 1;
  double learning_rate = 1e-4;
  bool packs = false;
  bool is_sequence_parallel = false;
  bool checkpoints_activations = false;
  bool is_float8 = false;
  bool uses_muon = false;
  std::string logits;
  std::string save;
  std::string resume;
  std::string export_to;
};

// With Muon for the blocks' matrices, AdamW keeps the rest.
std::vector<std::unique_ptr<nn::Optimizer>> OptimizersOf(nn::Module& model, bool uses_muon) {
  std::vector<nn::NamedParameter> matrices, others;
  for (const nn::NamedParameter& named : model.Parameters()) {
    const bool is_matrix =
        named.name.starts_with("model.layers.") && named.parameter->shape().size() > 1;
    (uses_muon && is_matrix ? matrices : others).push_back(named);
  }
  std::vector<std::unique_ptr<nn::Optimizer>> optimizers;
  optimizers.push_back(std::make_unique<nn::AdamW>(others));
  optimizers.push_back(
      std::make_unique<nn::Muon>(matrices, nn::MuonOptions{.matches_adamw = true}));
  return optimizers;
}

fs::path ShardsOf(const Flags& flags) {
  return (fs::absolute(flags.export_to) / "").parent_path() += ".shards";
}

// Before the training, which a bad path would lose.
void CheckOutputs(const Flags& flags) {
  if (flags.export_to.starts_with("s3:"))
    throw std::runtime_error("--export needs a folder on a disk");
  std::vector<fs::path> folders;
  if (!flags.export_to.empty()) folders = {flags.export_to, ShardsOf(flags)};
  if (!flags.save.empty()) folders.emplace_back(flags.save);
  for (std::set<fs::path> seen; const fs::path& folder : folders) {
    const bool is_taken =
        (fs::exists(folder) && !fs::is_empty(folder)) || Checkpoint::Open(folder).ok();
    if (is_taken || !seen.insert(fs::weakly_canonical(fs::absolute(folder) / "x")).second)
      throw std::runtime_error(folder.string() + " exists, or is named twice; name a new folder");
  }
  for (const std::string& path : {flags.export_to, flags.save, flags.logits}) {
    if (path.empty() || path.starts_with("s3://")) continue;
    const fs::path parent = (fs::absolute(path) / "").parent_path().parent_path();
    if (!fs::is_directory(parent) || access(parent.c_str(), W_OK) != 0)
      throw std::runtime_error(parent.string() + " is not a folder that you can write to");
  }
}

// A folder that transformers loads. The ranks save their shards, and then share the joining.
void Export(World& world, causal_lm::Model& model, const causal_lm::Config& config,
            const Flags& flags) {
  const fs::path shards = ShardsOf(flags);
  OrThrow(SaveStateDict(world, shards, model.State(), {.sync = false}));
  for (const fs::directory_entry& file : fs::directory_iterator(flags.folder)) {
    const fs::path name = file.path().filename(), kind = name.extension();
    const bool describes_model =
        kind == ".json" || kind == ".txt" || kind == ".model" || kind == ".jinja";
    if (world.rank() == 0 && describes_model && name.stem().extension() != ".index")
      fs::copy_file(file, shards / name);
  }
  OrThrow(Barrier(world, world.ranks()));
  // The cast changes no weight, but the dtype that the config states.
  ReshardOptions options{.transforms = {R"({"cast": "*", "to": ")" + flags.dtype + "\"}"},
                         .world = &world};
  if (config.layers_with_experts() > 0) options.transforms.emplace_back("unstack-experts");
  OrThrow(Reshard(shards, flags.export_to, options));
  if (world.rank() == 0) fs::remove_all(shards);
}

void FineTune(World& world, const Flags& flags) {
  const DeviceMesh mesh = OrThrow(
      DeviceMesh::Parse(flags.mesh.empty() ? "fsdp=" + std::to_string(world.size()) : flags.mesh));
  if (mesh.size() != world.size()) {
    throw std::runtime_error("start one rank for each of the mesh's: dtensor launch -n " +
                             std::to_string(mesh.size()) + " -- ...");
  }
  CheckOutputs(flags);
  const causal_lm::TokenBatches batches(flags.tokens, flags.length, flags.packs);
  const causal_lm::Config config(flags.folder);
  causal_lm::Model model(world, config);
  model.SetDType(OrThrow(ParseDType(flags.dtype)));
  if (flags.is_float8)
    nn::ConvertToFloat8(
        model, {}, [](const std::string& name, const nn::Linear&) { return name != "lm_head"; });
  if (flags.checkpoints_activations) model.CheckpointActivations("model.layers.*");
  nn::Parallelize(model, mesh, model.Plan(flags.is_sequence_parallel));
  model.LoadFolder(flags.folder);

  const auto optimizers = OptimizersOf(model, flags.uses_muon);
  const DTensor steps_done =
      OrThrow(DTensor::Zeros(world, {}, DType::kI64, OrThrow(Layout::Replicated(world.ranks()))));
  const auto state = [&] {
    StateDict all = model.State();
    for (const auto& optimizer : optimizers) all.merge(optimizer->State());
    all.emplace("steps_done", steps_done);
    return all;
  };
  if (!flags.resume.empty()) OrThrow(LoadStateDictInto(world, flags.resume, state()));

  const nn::LearningRateSchedule schedule{
      .peak = flags.learning_rate, .warmup_steps = flags.steps / 10, .total_steps = flags.steps};
  for (auto step = static_cast<int64_t>(Item(steps_done));
       step < std::min(flags.steps, flags.stop_after); ++step) {
    const auto [batch, targets] = batches.At(world, nn::BatchLayout(mesh), step, flags.batch);
    model.ZeroGrad();
    const DTensor loss = nn::ForwardBackward(model, nn::SplitBatch(batch, flags.microbatches),
                                             model.Loss(targets, flags.microbatches));
    nn::ClipGradientNorm(model.Parameters(), 1);
    for (const auto& optimizer : optimizers) {
      optimizer->SetLearningRate(schedule(step));
      optimizer->Step();
    }
    steps_done.local().Fill(step + 1);
    const double value = Item(loss);
    if (world.rank() == 0) std::printf("step %ld loss %.6f\n", step + 1, value);
  }

  if (!flags.save.empty()) OrThrow(SaveStateDict(world, flags.save, state()));
  if (!flags.export_to.empty()) Export(world, model, config, flags);
  if (flags.logits.empty()) return;
  const NoGradScope no_grad;
  const DTensor logits = model(batches.At(world, nn::BatchLayout(mesh), 0, flags.batch).values);
  const Tensor whole = OrThrow(logits.FullTensor());
  if (world.rank() == 0) OrThrow(WriteSafetensors(flags.logits, {{"logits", whole}}));
}

}  // namespace

int main(int argc, char** argv) try {
  Flags flags;
  CLI::App app("Fine-tunes a Llama, a Qwen 3 or a Qwen3-MoE.");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", flags.folder, "A Hugging Face folder")
      ->required()
      ->check(CLI::ExistingDirectory);
  app.add_option("TOKENS", flags.tokens, "A text file with a sequence of token ids on each line")
      ->required()
      ->check(CLI::ExistingFile);
  app.add_option("--mesh", flags.mesh, "Of the axes pp, dp, fsdp, ep, cp and tp; by default, fsdp");
  app.add_option("--dtype", flags.dtype)->check(CLI::IsMember({"f32", "bf16", "f16"}));
  app.add_option("--steps", flags.steps, "Of the whole run")->check(CLI::NonNegativeNumber);
  app.add_option("--stop-after", flags.stop_after, "An earlier step to stop after")
      ->default_str("");
  app.add_option("--batch", flags.batch, "Rows in a step")->check(CLI::PositiveNumber);
  app.add_option("--length", flags.length, "Positions in a row")->check(CLI::PositiveNumber);
  app.add_option("--microbatches", flags.microbatches)->check(CLI::PositiveNumber);
  app.add_option("--learning-rate", flags.learning_rate, "The peak of a cosine schedule");
  app.add_flag("--pack", flags.packs, "Puts several sequences in a row");
  app.add_flag("--sequence-parallel", flags.is_sequence_parallel,
               "Cuts the positions around the norms");
  app.add_flag("--checkpoint-activations", flags.checkpoints_activations,
               "Computes each block twice");
  app.add_flag("--float8", flags.is_float8, "Has the blocks' matmuls in float8");
  app.add_flag("--muon", flags.uses_muon, "For the blocks' matrices, in place of AdamW");
  app.add_option("--save", flags.save, "A new folder for the model and the optimiser");
  app.add_option("--resume", flags.resume, "Such a folder, from any mesh");
  app.add_option("--export", flags.export_to, "A new Hugging Face folder");
  app.add_option("--logits", flags.logits, "A safetensors file for the first batch's, at the end");
  CLI11_PARSE(app, argc, argv);
  FineTune(*OrThrow(JoinWorld()), flags);
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
