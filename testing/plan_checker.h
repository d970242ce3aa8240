#pragma once

#include <gtest/gtest.h>

#include "dtensor/redistribute/plan.h"
#include "dtensor/testing/layouts.h"

namespace dtensor::testing {

// Plans `move` and plays its transfers through, element by element, against the dense reference.
// Checks the result, the bound, the rules for hosts, the summary, the names of the steps, and that
// every rank's own share agrees with the whole.
::testing::AssertionResult PlansCorrectly(const Move& move, const PlanOptions& options = {});

}  // namespace dtensor::testing
