#include "dtensor/nn/sequential.h"

#include "dtensor/base/hash.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/internal/pipeline.h"
#include "dtensor/nn/internal/stages.h"

namespace dtensor::nn {

Values Sequential::Call(Values inputs) {
  return stages_ != nullptr ? CallPipeline(*this, inputs) : Module::Call(std::move(inputs));
}

std::vector<std::pair<std::string, Module*>> Sequential::Layers() const {
  std::vector<std::pair<std::string, Module*>> layers;
  for (const auto& [name, child] : children_) layers.emplace_back(name, child.get());
  return layers;
}

Values Sequential::CallStage(Values inputs, const Values* received) {
  // A hand-over can't be made again, so the layers are checkpointed in its place.
  if (checkpointed_ != nullptr) {
    for (const auto& [name, layer] : children_) layer->CheckpointActivations("");
  }
  return CallWith(
      std::move(inputs),
      [&](const Values& given) { return RunLayers(stages_->own_layers(), given, received); },
      /*runs_output_hooks=*/stages_->is_last());
}

Values Sequential::Forward(const Values& inputs) {
  return RunLayers({0, std::ssize(children_)}, inputs, nullptr);
}

Values Sequential::RunLayers(Range layers, const Values& inputs, const Values* received) {
  // A stage can't know how many draws the others have made.
  const uint64_t key = ops::NextKey(world(), nullptr);
  Values made = received != nullptr ? *received : Values(inputs.positional, {});
  auto layer = std::next(children_.begin(), layers.begin);
  for (int64_t i = layers.begin; i < layers.end; ++i, ++layer) {
    const ScopedValue stream(DefaultRandomStream(world()), {Hasher().Add(key).Add(i).value()});
    Values given(std::move(made.positional), made.named);
    given.named.insert(inputs.named.begin(), inputs.named.end());
    Values outputs = layer->second->Call(std::move(given));
    outputs.named.merge(made.named);
    made = std::move(outputs);
  }
  return made;
}

}  // namespace dtensor::nn
