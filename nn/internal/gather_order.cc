#include "dtensor/nn/internal/gather_order.h"

#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/dtensor/internal/cause.h"

namespace dtensor::nn {

GatherOrder::Pass::Pass(std::shared_ptr<GatherOrder> order) : order_(std::move(order)) {
  if (order_ != nullptr && order_->depth_++ == 0) order_->prefetcher_.emplace();
}

GatherOrder::Pass::~Pass() {
  if (order_ == nullptr || --order_->depth_ > 0) return;
  // Other ranks may have gone on with what was gathered ahead, and all must keep one order.
  const bool was_cut_short =
      order_->prefetcher_ && std::uncaught_exceptions() > exceptions_at_start_;
  order_->StopPrefetching();
  std::vector<Use> seen = std::exchange(order_->seen_, {});
  // A call that gathered nothing may have been this rank's alone.
  if (!was_cut_short && !seen.empty()) order_->expected_ = std::move(seen);
}

bool GatherOrder::Use::Is(const Use& other) const {
  return parameter.lock() == other.parameter.lock() && has_stand_in == other.has_stand_in &&
         stand_in.lock() == other.stand_in.lock();
}

std::optional<GatherOrder::Gathered> GatherOrder::Take(Parameter& parameter,
                                                       const Parameter::SharedStandIn& stand_in) {
  if (depth_ == 0) return std::nullopt;
  const size_t position = seen_.size();
  seen_.push_back({parameter.weak_from_this(), stand_in, stand_in != nullptr});
  if (position >= expected_.size() || seen_.back().parameter.expired() ||
      !seen_.back().Is(expected_[position]))
    StopPrefetching();
  if (!prefetcher_) return std::nullopt;

  World& world = parameter.world();
  try {
    DTensor whole = prefetcher_->Next(world, [this](size_t upcoming) { return Prepare(upcoming); });
    Started started = std::move(started_.front());
    started_.pop_front();
    const Storage& storage = parameter.OnStage().local().storage();
    if (storage.block() == started.storage.block() && storage.version() == started.version)
      return Gathered{std::move(started.shards), std::move(whole)};
  } catch (...) {
    StopPrefetching();
    throw;
  }
  StopPrefetching();
  // The other ranks may not see the change, so this one can't go and gather it again with them.
  throw Error(FailTogether(
      world, parameter.OnStage().layout().ranks(),
      InOperation(
          Invalid("it has been written to since its gather began, earlier in this forward pass; "
                  "write to it between passes, or set WorldOptions::overlap_bytes to 0"))));
}

std::optional<Prefetcher::Gather> GatherOrder::Prepare(size_t position) {
  if (position == expected_.size()) return std::nullopt;
  const Use& use = expected_[position];
  const std::shared_ptr<Parameter> parameter = use.parameter.lock();
  const Parameter::SharedStandIn stand_in = use.stand_in.lock();
  if (parameter == nullptr || parameter->gather_order_.get() != this || !parameter->used_layout_ ||
      use.has_stand_in != (stand_in != nullptr))
    return std::nullopt;
  const Layout to = *parameter->used_layout_;
  const DTensor& value = parameter->OnStage();
  const DTensor shards = (stand_in != nullptr ? (*stand_in)(value) : value).Detach();
  started_.push_back({shards, value.local().storage(), value.local().storage().version()});
  return Prefetcher::Gather{shards, to, parameter->label_};
}

void GatherOrder::StopPrefetching() {
  prefetcher_.reset();
  started_.clear();
}

}  // namespace dtensor::nn
