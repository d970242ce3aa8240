#pragma once

// The whole public API.

#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/join.h"
#include "dtensor/collectives/run_ranks.h"
#include "dtensor/collectives/world.h"
#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/mesh/device_mesh.h"
#include "dtensor/mesh/hosts.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/placement/conversions.h"
#include "dtensor/placement/flat_offsets.h"
#include "dtensor/placement/layout.h"
#include "dtensor/placement/layout_rules.h"
#include "dtensor/redistribute/flat_reshard.h"
#include "dtensor/redistribute/plan.h"
#include "dtensor/redistribute/plan_file.h"
#include "dtensor/redistribute/plan_report.h"
#include "dtensor/tensor/dlpack.h"
#include "dtensor/tensor/stream.h"
#include "dtensor/tensor/tensor.h"
