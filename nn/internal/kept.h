#pragma once

#include <memory>
#include <vector>

#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/internal/graph.h"

namespace dtensor::nn {

// An operand that is kept for Backward: as its shards if it was gathered from some.
class Kept {
 public:
  // It adds to `regathers` what Backward must gather for it.
  Kept(const DTensor& x, std::vector<std::shared_ptr<autograd::Regather>>& regathers)
      : tensor_(autograd::Access::ShardsOf(x) != nullptr ? *autograd::Access::ShardsOf(x)
                                                         : x.Detach()),
        version_(tensor_.local().storage().version()) {
    if (tensor_.layout() != x.layout())
      regather_ = regathers.emplace_back(
          std::make_shared<autograd::Regather>(tensor_, x.layout(), autograd::NameOf(x)));
  }

  DTensor Get() const {
    DTensor x = regather_ != nullptr ? regather_->gathered.value() : tensor_;
    if (tensor_.local().storage().version() == version_) return x;
    throw Error(FailTogether(x.world(), x.layout().ranks(),
                             InOperation(Invalid(autograd::kSavedTensorHasChanged))));
  }

 private:
  DTensor tensor_;
  uint32_t version_;
  std::shared_ptr<autograd::Regather> regather_;
};

}  // namespace dtensor::nn
