#include "dtensor/models/transform.h"

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/quantising.h"
#include "dtensor/models/internal/transforms.h"

namespace dtensor {
namespace {

// Stands for a tensor whose values are elsewhere.
class Described final : public models::Values {
 public:
  explicit Described(int number) : map_(BoxMap::Identity(number)) {}

  absl::Status Read(const Box& /*box*/, const models::View& /*to*/,
                    const models::Reading& /*reading*/) const override {
    return absl::FailedPreconditionError("the tensor is only described");
  }
  Hints hints() const override { return {}; }
  const BoxMap* map() const override { return &map_; }

 private:
  const BoxMap map_;
};

}  // namespace

absl::StatusOr<std::vector<MappedTensor>> MapTransforms(absl::Span<const TensorDescription> tensors,
                                                        const std::vector<std::string>& transforms,
                                                        const std::optional<std::string>& config) {
  models::Model model;
  if (config) {
    DT_ASSIGN_OR_RETURN(model.config, models::ModelConfig::Load(*config));
  }
  for (const auto& [name, shape, dtype] : tensors) {
    DT_RETURN_IF_ERROR(WithContext(CheckShape(shape, dtype), "tensor " + Quoted(name)));
    model.items.push_back(
        {.name = name,
         .type = &models::StoredType::Of(dtype),
         .shape = shape,
         .values = std::make_shared<Described>(static_cast<int>(model.items.size()))});
  }
  model.sources = static_cast<int>(tensors.size());
  DT_RETURN_IF_ERROR(SortItems(model.items));
  DT_RETURN_IF_ERROR(ApplyTransforms(transforms, model));
  std::vector<MappedTensor> mapped;
  for (const models::Item& item : model.items) {
    DT_RETURN_IF_ERROR(item.problem);
    if (!IsMappedFromSources(item, model)) {
      return Invalid("tensor ", Quoted(item.name),
                     " would be computed from the values of several; leave it out of that step");
    }
    mapped.push_back({{item.name, item.shape, item.type->dtype}, *item.values->map()});
  }
  return mapped;
}

}  // namespace dtensor
