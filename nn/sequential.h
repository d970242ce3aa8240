#pragma once

#include <memory>
#include <string>
#include <vector>

#include "dtensor/nn/module.h"

namespace dtensor::nn {

class Stages;

#pragma GCC visibility push(default)

// A module whose children, its layers, run in the order of Add. It is what a pipeline axis can cut.
//
// Each layer takes the positional outputs of the one before. It also gets the call's named inputs,
// and the named outputs of all earlier layers, which end up in the result. Each layer has a random
// stream of its own, from one draw of the default one.
class Sequential : public Module {
 public:
  using Module::Add;
  using Module::Module;

  // In a pipeline the stages run in turn, and all get the result. No gradient flows through that:
  // use ForwardBackward.
  Values Call(Values inputs) final;

  // The rest is internal.
  std::vector<std::pair<std::string, Module*>> Layers() const;
  // Null unless there are several.
  const Stages* stages() const { return stages_.get(); }
  void SetStages(std::shared_ptr<const Stages> stages) { stages_ = std::move(stages); }
  // Runs this rank's layers, on what the stage before has made, if there is one.
  Values CallStage(Values inputs, const Values* received);

 private:
  Values Forward(const Values& inputs) final;
  Values RunLayers(Range layers, const Values& inputs, const Values* received);

  std::shared_ptr<const Stages> stages_;
};

#pragma GCC visibility pop

}  // namespace dtensor::nn
