#include "dtensor/checkpoint/storage/model_files.h"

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

bool IsConfigOrTokenizerFile(const std::string& name) {
  return MatchesAny(
      name, {"@(config|params|generation_config|adapter_config).json", "tokenizer?(_config).json",
             "tokenizer.model", "spiece.model", "tekken.json", "vocab.@(json|txt)", "merges.txt",
             "added_tokens.json", "special_tokens_map.json", "chat_template.@(json|jinja)"});
}

bool IsSavedWithModels(const std::string& name) {
  return IsWeightsFile(name) || IsConfigOrTokenizerFile(name) ||
         MatchesAny(name, {"*.@(safetensors|bin|pt|pth|ckpt|distcp|index.json)", "*_config.json",
                           "@(manifest|metadata|modules|trainer_state).json", "latest",
                           "@(modeling|configuration|tokenization)_*.py"});
}

}  // namespace dtensor::checkpoint
