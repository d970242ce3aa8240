#pragma once

#include <string>
#include <vector>

#include "dtensor/nn/module.h"

namespace dtensor::nn {

// All that a stage must know of another's values to receive them. Methods throw Error.
class ValueForms {
 public:
  // Each must be on `mesh`, and have no Partial.
  ValueForms(const Values& values, const DeviceMesh& mesh);
  // Collective, for `group`. Those of world rank `root`, which alone passes its own.
  static ValueForms FromRoot(World& world, const std::vector<int>& group, int root,
                             const ValueForms* own);

  friend bool operator==(const ValueForms&, const ValueForms&) = default;

  // With `gradients`, only those that require one. On a mesh that lacks this rank, they take no
  // memory.
  std::vector<DTensor> EmptyOn(World& world, const DeviceMesh& mesh, bool gradients) const;
  // Makes leaves of those that require a gradient.
  Values Assembled(std::vector<DTensor> tensors) const;

 private:
  struct Form {
    friend bool operator==(const Form&, const Form&) = default;

    Shape shape;
    DType dtype;
    Layout layout;
    bool requires_grad;
  };

  ValueForms() = default;
  std::string ToJson() const;
  static ValueForms FromJson(std::string_view text);

  std::vector<Form> forms_;
  std::vector<std::string> names_;
};

}  // namespace dtensor::nn
