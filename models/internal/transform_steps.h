#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/base/name_pattern.h"
#include "dtensor/models/internal/model_config.h"
#include "dtensor/tensor/dtype.h"

namespace dtensor::models {

// One step of a transform, as it is written. docs/models.md describes them.
struct TransformStep {
  enum class Op : uint8_t {
    kRename,
    kDrop,
    kCast,
    kFuse,
    kUnfuse,
    kPad,
    kTrim,
    kRope,
    kStack,
    kUnstack,
    kTranspose,
    kQuantize,
    kMerge,
    kExpect,
    kRefuse,
    kConfig,
  };

  // "fuse".
  std::string_view op_name() const;
  // With these numbers in place of `sizes` and `groups`, and with `captures` for one tensor alone.
  std::string ToJson(const std::vector<int64_t>& numbers, int64_t group_count = 1,
                     const NamePattern::Captures* captures = nullptr) const;

  Op op;
  std::vector<NamePattern> from = {};
  std::vector<NamePattern> to = {};
  int dim = 0;
  // Of transpose, with `dim`.
  int other_dim = 1;
  // The sizes of fuse or unfuse, the block of quantize, or the one multiple, size or head_dim.
  std::vector<Size> sizes = {};
  // Of fuse and unfuse.
  std::optional<Size> groups = std::nullopt;
  DType dtype = DType::kF32;
  bool to_halves = false;
  // It may match nothing.
  bool optional = false;
  // The folder of merge, the kind of config, the reason of a refusal, or "row" or "tensor" in place
  // of a block.
  std::string word = {};
  std::vector<NamePattern> except = {};
  // See Model::Is. It runs if any of the first holds, or there are none, and none of the second.
  std::vector<std::string> only_if = {}, unless = {};
  // Of fuse and unfuse: what has no partners, or other sizes, is left as it is.
  bool skips_misfits = false;
};

struct Transform {
  // A preset's name, JSON, or the path of a file of JSON.
  static absl::StatusOr<Transform> Load(const std::string& text);

  // Empty unless it is one of ours.
  std::string preset;
  std::vector<TransformStep> steps;
  // Those that it is right for. Any, if empty.
  std::vector<std::string> model_types;
};

}  // namespace dtensor::models
