#pragma once

#include <deque>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "dtensor/dtensor/internal/prefetcher.h"
#include "dtensor/nn/parameter.h"

namespace dtensor::nn {

// The order in which a parallelised module used its fully sharded parameters in its last call.
// While the next call keeps to that order, they are gathered ahead of their use. Nothing is in
// flight between calls, when optimisers write.
class GatherOrder {
 public:
  // One call of the module. `order` may be null.
  class Pass {
   public:
    explicit Pass(std::shared_ptr<GatherOrder> order);
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

   private:
    const std::shared_ptr<GatherOrder> order_;
    const int exceptions_at_start_ = std::uncaught_exceptions();
  };

  // Collective. The parameter's value, or its stand-in, and the gathered form. Empty if the caller
  // must gather it. Throws Error.
  struct Gathered {
    DTensor shards;
    DTensor whole;
  };
  std::optional<Gathered> Take(Parameter& parameter, const Parameter::SharedStandIn& stand_in);

 private:
  struct Use {
    bool Is(const Use& other) const;

    std::weak_ptr<Parameter> parameter;
    std::weak_ptr<const Parameter::StandIn> stand_in;
    bool has_stand_in;
  };

  // What a gather was started from, with the value's storage and version then.
  struct Started {
    DTensor shards;
    Storage storage;
    uint32_t version;
  };

  std::optional<Prefetcher::Gather> Prepare(size_t position);
  void StopPrefetching();

  int depth_ = 0;
  std::vector<Use> expected_;
  std::vector<Use> seen_;
  // Empty between calls, and once a call has left the order.
  std::optional<Prefetcher> prefetcher_;
  std::deque<Started> started_;
};

}  // namespace dtensor::nn
