#include "dtensor/checkpoint/internal/storage/model_files.h"

#include <fnmatch.h>

#include <algorithm>

namespace dtensor::checkpoint {

bool MatchesAny(const std::string& name, FilePatterns patterns) {
  return std::ranges::any_of(patterns, [&](const char* one) {
    return fnmatch(one, name.c_str(), FNM_PERIOD | FNM_EXTMATCH) == 0;
  });
}

bool IsWeightsFile(const std::string& name) {
  return MatchesAny(name, {"model?(-+([0-9])-of-+([0-9])).safetensors?(.index.json)",
                           "pytorch_model?(-+([0-9])-of-+([0-9])).bin?(.index.json)",
                           "shard-+([0-9])-model-+([0-9])-of-+([0-9]).safetensors",
                           "rank-[0-9][0-9][0-9][0-9]+([0-9]).safetensors", ".metadata",
                           "__+([0-9]).metadata", "__+([0-9])_+([0-9]).distcp"});
}

bool IsAddedWeightsFile(const std::string& name) {
  return MatchesAny(name, {"@(adapter_model|diffusion_pytorch_model)?(-+([0-9])-of-+([0-9]))."
                           "@(safetensors|bin)?(.index.json)"});
}

bool IsConsolidatedFile(const std::string& name) {
  return MatchesAny(
      name, {"consolidated?(.[0-9][0-9]|-+([0-9])-of-+([0-9])).@(safetensors|pth)?(.index.json)"});
}

bool IsMainWeightsFile(const std::string& name) {
  return IsWeightsFile(name) || IsConsolidatedFile(name);
}

bool IsConfigOrTokenizerFile(const std::string& name) {
  return MatchesAny(name, {"@(config|params|modules|config_sentence_transformers).json",
                           "@(generation|adapter|hf_quant|quantize|sentence_bert)_config.json",
                           "?(pre|video_pre)processor_config.json", "tokenizer?(_config).json",
                           "@(tokenizer|spiece|sentencepiece.bpe).model", "tekken.json",
                           "vocab.@(json|txt)", "merges.txt", "added_tokens.json",
                           "special_tokens_map.json", "chat_template.@(json|jinja)"});
}

bool IsOptimiserFile(const std::string& name) {
  return MatchesAny(name, {"optimizer?(_+([0-9])).@(pt|bin)", "optim_world_size_*.pt"});
}

bool IsSavedWithModels(const std::string& name) {
  return IsMainWeightsFile(name) || IsAddedWeightsFile(name) || IsConfigOrTokenizerFile(name) ||
         IsOptimiserFile(name) ||
         MatchesAny(name, {"@(scheduler|scaler|training_args).@(pt|bin)", "rng_state*.pth",
                           "random_states_*.pkl", "extra_state_world_size_*.pt",
                           "@(manifest|metadata|trainer_state|fsdp_config).json", "latest",
                           "@(modeling|configuration|tokenization)_*.py"});
}

bool MustNotChange(const std::string& path) {
  const std::string name = path.substr(path.rfind('/') + 1);
  return IsSavedWithModels(name) || MatchesAny(name, {"*.@(safetensors|bin|pt|pth|ckpt|distcp)"});
}

}  // namespace dtensor::checkpoint
