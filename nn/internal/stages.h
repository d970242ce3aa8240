#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "dtensor/nn/sequential.h"

namespace dtensor::nn {

// The same placements on a mesh with the same axes.
Layout OnMesh(const Layout& layout, const DeviceMesh& mesh);

// Which ranks have which layers of a model. With no pipeline axis there is one stage. A stage's
// mesh has all the axes, with a size of 1 for that one.
class Stages {
 public:
  // Throws Error.
  Stages(Module& model, DeviceMesh mesh, std::optional<int> axis,
         const std::vector<std::string>& starts);

  const DeviceMesh& mesh() const { return mesh_; }
  int axis() const { return axis_; }
  int count() const { return static_cast<int>(meshes_.size()); }
  const DeviceMesh& mesh_of(int stage) const { return meshes_[stage]; }

  // This rank's. One outside the mesh counts as in the first.
  int own() const { return own_; }
  bool is_last() const { return own_ + 1 == count(); }
  const DeviceMesh& own_mesh() const { return meshes_[own_]; }
  Range own_layers() const { return {starts_[own_], starts_[own_ + 1]}; }

  // The model itself is on every stage, and gives this rank's.
  const DeviceMesh& MeshOf(const Module& module) const;
  // Of all the stages that use it.
  DeviceMesh MeshOf(const Parameter& parameter) const;
  // Whether this rank's stage and another use it.
  bool SharesWithOthers(const Parameter& parameter) const;

 private:
  DeviceMesh MeshOfStages(const std::set<int>& stages) const;

  const DeviceMesh mesh_;
  int axis_ = 0;
  int own_ = 0;
  std::vector<DeviceMesh> meshes_;
  // Each stage's first layer, and then the number of layers.
  std::vector<int64_t> starts_;
  std::map<const Module*, int> of_modules_;
  std::map<const Parameter*, std::set<int>> of_parameters_;
};

}  // namespace dtensor::nn
