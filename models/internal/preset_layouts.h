#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/models/internal/layout_preset.h"
#include "dtensor/models/internal/model.h"
#include "dtensor/models/internal/tp_cuts.h"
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

  // All four must outlive it, and `config` may be null. The items' shapes may be one rank's.
  static absl::StatusOr<PresetLayouts> Create(const LayoutPreset& preset, const DeviceMesh& mesh,
                                              const ModelConfig* config,
                                              const std::vector<Item>& items,
                                              std::vector<std::string>& warnings);

  // The first is the one to write, and files may have any.
  absl::StatusOr<std::vector<Layout>> LayoutsOf(const Tensor& tensor) const;
  // See LayoutPreset::Rule::CheckShape.
  absl::Status CheckShape(std::string_view name, DimsView shape) const;

 private:
  // The rule of a tensor, or of the parameter that it is the state of.
  struct Found {
    LayoutPreset::Match match;
    WeightPart part;
  };
  // The pipeline stages that hold a tensor, and its one place along ep. Empty for all.
  using Holders = std::pair<std::vector<int64_t>, std::vector<int64_t>>;

  PresetLayouts(const LayoutPreset& preset, const DeviceMesh& mesh, const ModelConfig* config,
                const std::vector<Item>& items)
      : preset_(&preset), mesh_(&mesh), config_(config), items_(&items) {}

  absl::Status ChooseModelType();
  absl::Status Survey(std::vector<std::string>& warnings);
  std::optional<Found> Find(std::string_view name) const;
  int64_t SizeOfAxis(std::string_view name) const;
  absl::StatusOr<std::vector<Placement>> CutsOf(const Found& found, const Tensor& tensor) const;
  absl::StatusOr<std::vector<std::vector<int64_t>>> StagesOf(const LayoutPreset::Match& match,
                                                             const Tensor& tensor) const;
  const DeviceMesh& MeshOf(const Holders& holders) const;
  static absl::StatusOr<Layout> Assemble(const DeviceMesh& mesh, const Placement& tp,
                                         const Placement& fsdp, const Placement& ep);

  const LayoutPreset* preset_;
  const DeviceMesh* mesh_;
  const ModelConfig* config_;
  const std::vector<Item>* items_;
  std::string model_type_;
  int64_t layers_ = 0;
  // After the others, for predicting further tokens.
  int64_t extra_layers_ = 0;
  // Of those that have a tensor each.
  int64_t experts_ = 0;
  bool has_head_ = false;
  TpCuts cuts_{1, false};
  mutable std::map<Holders, DeviceMesh> meshes_;
  // A model has many tensors and few layouts.
  using Placements = std::array<Placement, 3>;
  mutable std::map<const DeviceMesh*, std::vector<std::pair<Placements, Layout>>> layouts_;
};

}  // namespace dtensor::models
