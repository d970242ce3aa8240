#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "dtensor/sync/internal/link_plan.h"

// Puts what a move has read into its target's elements, `to`, through the move's own casts.
namespace dtensor::sync {

// Whether they are what the result's changes apply to.
bool FitsBase(const Result& result, const LinkPlan::Move& move, const View& to);
absl::Status WriteResult(const Result& result, const LinkPlan::Move& move, std::string_view name,
                         const View& to, bool stream);
// Carries out the read too.
absl::Status WriteFrom(const ReadSource& source, const LinkPlan::Move& move, const View& to,
                       bool stream);

}  // namespace dtensor::sync
