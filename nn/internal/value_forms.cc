#include "dtensor/nn/internal/value_forms.h"

#include "absl/strings/str_join.h"
#include "dtensor/base/internal/json_reader.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/nn/internal/flat_values.h"
#include "dtensor/nn/internal/stages.h"

namespace dtensor::nn {

ValueForms::ValueForms(const Values& values, const DeviceMesh& mesh) : names_(NamesOf(values)) {
  for (const DTensor& x : Flattened(values)) {
    if (x.has_scale()) ThrowInvalid("a float8 tensor can't leave a pipeline stage; use FromFloat8");
    if (x.layout().mesh_spec() == nullptr || x.layout().mesh() != mesh) {
      ThrowInvalid("a tensor that leaves a pipeline stage must be on its mesh, ", mesh.ToString(),
                   ", and this one is on ", x.layout().ToString());
    }
    // A gap counts, so that Backward gets to refuse it.
    forms_.push_back({x.shape(), x.dtype(), x.layout(), !autograd::Access::EdgeOf(x).is_empty()});
  }
}

std::string ValueForms::ToJson() const {
  const auto form_text = [](const Form& form) {
    return absl::StrCat("[[", absl::StrJoin(form.shape, ","), "],", static_cast<int>(form.dtype),
                        ",", JsonQuoted(form.layout.ToString()),
                        form.requires_grad ? ",true]" : ",false]");
  };
  return absl::StrCat(R"({"names": [)", absl::StrJoin(VectorOf(names_, JsonQuoted), ","),
                      R"(], "forms": [)", absl::StrJoin(VectorOf(forms_, form_text), ","), "]}");
}

ValueForms ValueForms::FromJson(std::string_view text) {
  const JsonValue json = OrThrow(JsonValue::ParseMachineWritten(text));
  ValueForms forms;
  forms.names_ = OrThrow(json["names"].AsListOf(&JsonValue::AsString));
  for (const std::vector<JsonValue>& form : OrThrow(json["forms"].AsListOf(&JsonValue::AsList))) {
    const std::vector<int64_t> shape = OrThrow(form[0].AsListOf(&JsonValue::AsInteger));
    forms.forms_.push_back({{shape.begin(), shape.end()},
                            static_cast<DType>(OrThrow(form[1].AsInt())),
                            OrThrow(Layout::Parse(OrThrow(form[2].AsString()))),
                            OrThrow(form[3].AsBool())});
  }
  return forms;
}

ValueForms ValueForms::FromRoot(World& world, const std::vector<int>& group, int root,
                                const ValueForms* own) {
  std::string text = own != nullptr ? own->ToJson() : "";
  int64_t size = std::ssize(text);
  OrThrow(Broadcast(world, group, OrThrow(Tensor::Borrow(&size, {1}, DType::kI64)), root));
  text.resize(size);
  OrThrow(Broadcast(world, group, OrThrow(Tensor::Borrow(text.data(), {size}, DType::kU8)), root));
  return own != nullptr ? *own : FromJson(text);
}

std::vector<DTensor> ValueForms::EmptyOn(World& world, const DeviceMesh& mesh,
                                         bool gradients) const {
  std::vector<DTensor> tensors;
  for (const Form& form : forms_) {
    if (gradients && !form.requires_grad) continue;
    tensors.push_back(
        OrThrow(DTensor::Empty(world, form.shape, form.dtype, OnMesh(form.layout, mesh))));
  }
  return tensors;
}

Values ValueForms::Assembled(std::vector<DTensor> tensors) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!forms_[i].requires_grad) continue;
    tensors[i] = tensors[i].RequireGrad();
    autograd::Access::EdgeOf(tensors[i]).node->may_be_held_back = false;
  }
  return Unflattened(tensors, names_);
}

}  // namespace dtensor::nn
