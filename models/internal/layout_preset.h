#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/base/name_pattern.h"
#include "dtensor/models/internal/model_config.h"
#include "dtensor/tensor/shape.h"

namespace dtensor::models {

// What a layout preset says of a family of models. docs/models.md describes its JSON.
struct LayoutPreset {
  // What lies along a dim that tensor parallelism cuts.
  enum class Part : uint8_t { kQuery, kKv, kEqual };
  // The pipeline stages that hold a tensor.
  enum class Stage : uint8_t { kLayer, kFirst, kLast, kEmbedding, kHead, kAll };

  struct TpCut {
    int dim;
    std::vector<Part> parts;
    // Of the heads among the parts, if it is not the usual one.
    std::optional<Size> head_dim = std::nullopt;
    // The cut is only for a dim of this length.
    std::optional<Size> length = std::nullopt;
    // So many neighbours stay together.
    int64_t unit = 1;
  };

  struct Rule {
    // `config` may be null, and sizes that it doesn't give are not checked. A vocabulary of another
    // size passes, and `other_vocabulary` gets the size that the config gives.
    absl::Status CheckShape(DimsView found, const ModelConfig* config,
                            std::optional<std::pair<int, int64_t>>& other_vocabulary) const;

    std::vector<NamePattern> match;
    std::optional<std::vector<Size>> shape;
    // Any, if empty.
    std::vector<std::string> model_types;
    // It is for tensors of one dim or none, which no other rule matches.
    bool is_for_vectors = false;
    // The first that fits is written, and files may have any. Replicated if there is none.
    std::vector<TpCut> tp;
    bool fsdp = true;
    // Whether dim 0 numbers experts.
    bool ep = false;
    Stage stage = Stage::kLayer;
  };

  // A tensor that a model must have, under one of these names.
  struct Need {
    std::vector<std::string> names;
    // Always if empty. Otherwise if each word of one is the model type, or a key that is true.
    std::vector<std::string> conditions;
  };

  // A layer's number, and where a name has it.
  struct Layer {
    int64_t number;
    size_t begin;
    size_t end;
  };

  struct Match {
    const Rule* rule;
    std::optional<int64_t> layer;
  };

  static absl::StatusOr<LayoutPreset> Parse(std::string name, std::string_view text);
  // The built-in one that knows the shapes of the config's model, or null. `config` may be null.
  static const LayoutPreset* For(const ModelConfig* config);
  // The built-in ones that know the shapes of models.
  static const std::vector<LayoutPreset>& OfModels();

  std::optional<Match> Find(std::string_view tensor, std::string_view model_type = "") const;
  // A tower's layers are not the model's.
  std::optional<Layer> LayerOf(std::string_view tensor) const;

  std::string name;
  // Any, if empty.
  std::vector<std::string> model_types;
  std::vector<std::string> axes;
  // The word before a layer's number in a name.
  std::string layer;
  // Whether its matrices are [in, out].
  bool has_inputs_first = false;
  // The words that begin the names of a vision or audio tower's tensors.
  std::vector<std::string> towers;
  std::vector<Rule> rules;
  std::vector<Need> needs;
};

}  // namespace dtensor::models
