#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/models/internal/layout_preset.h"
#include "dtensor/models/internal/model.h"
#include "dtensor/placement/layout.h"

namespace dtensor::models {

// A preset put on a mesh, for one model.
class PresetLayouts {
 public:
  // What is known of a tensor.
  struct Tensor {
    std::string_view name;
    int ndim;
    // Null while it is being worked out: equal parts are then left out of the layouts.
    const Shape* shape;
    // fsdp keeps this many rows together.
    int64_t row_block;
    // A rank whose file has it. Files may share the layers among the stages in any way.
    std::optional<int> held_by = std::nullopt;
  };

  // All three must outlive it, and `config` may be null. Only the items' names are used.
  static absl::StatusOr<PresetLayouts> Create(const LayoutPreset& preset, const DeviceMesh& mesh,
                                              const ModelConfig* config,
                                              const std::vector<Item>& items,
                                              std::vector<std::string>& warnings);

  // The first is the one to write, and files may have any.
  absl::StatusOr<std::vector<Layout>> LayoutsOf(const Tensor& tensor) const;
  // See LayoutPreset::Rule::CheckShape.
  absl::Status CheckShape(std::string_view name, DimsView shape) const;

 private:
  PresetLayouts(const LayoutPreset& preset, const DeviceMesh& mesh, const ModelConfig* config)
      : preset_(&preset), mesh_(&mesh), config_(config) {}

  // The rule of the tensor, or of the parameter that it is the state of.
  std::optional<LayoutPreset::Match> Find(std::string_view name) const;
  int64_t SizeOfAxis(std::string_view name) const;
  absl::StatusOr<Shard> CutFor(const LayoutPreset::TpCut& cut, const Tensor& tensor) const;
  absl::StatusOr<Shard> CutHeads(const LayoutPreset::TpCut& cut) const;
  absl::StatusOr<std::vector<DeviceMesh>> MeshesOf(const LayoutPreset::Match& match,
                                                   std::optional<int> held_by) const;
  DeviceMesh StageMesh(const std::vector<int64_t>& stages) const;
  absl::StatusOr<Layout> Assemble(const DeviceMesh& mesh, const Placement& tp,
                                  const Placement& fsdp) const;

  const LayoutPreset* preset_;
  const DeviceMesh* mesh_;
  const ModelConfig* config_;
  int64_t layers_ = 0;
  bool has_head_ = false;
  bool has_fused_heads_ = false;
  mutable std::map<std::vector<int64_t>, DeviceMesh> stage_meshes_;
};

}  // namespace dtensor::models
