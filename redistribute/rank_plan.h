#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/collectives/exchange.h"
#include "dtensor/redistribute/plan.h"

#pragma GCC visibility push(default)

namespace dtensor {

// One rank's share of a batch of plans, as rounds of messages. It is for a transport that isn't
// ours, and needs no World. Input i and output i are the rank's local tensors of plan i.
//
// To carry it out, apply the fills, run the collectives, and then for each round: pack the sends,
// start all its sends and receives, wait for them, and do the writes. The messages between two
// ranks are in the same order at both ends. Ranks may have different numbers of rounds.
struct RankPlan {
  struct Options {
    // If not 0, a plan that is a native collective with equal parts goes into `collectives`, and
    // has no messages. It is the number of ranks, all of which must then make the call. The
    // reductions that such libraries get wrong stay messages; docs/plans.md lists them.
    int world_size_for_collectives = 0;
  };

  // A region's elements, in row-major order, from byte `offset` of a message.
  struct Packed {
    Exchange::Region region;
    int64_t offset;
  };
  struct Send {
    int peer;
    int64_t bytes;
    std::vector<Packed> parts;
  };
  struct Receive {
    int peer;
    int64_t bytes;
  };

  // Elements from byte `offset` of one of the round's receives, or with kOwn, the write's `own`.
  struct Operand {
    static constexpr int kOwn = -1;

    int receive = kOwn;
    int64_t offset = 0;
  };
  // Writes `region` with its one operand, or with the reduction of several, taken in order.
  struct Write {
    Exchange::Region region;
    std::vector<Operand> operands;
    std::optional<Exchange::Region> own;
    Reduction reduction;
    // What an avg divides the sum by.
    int64_t divisor;
  };

  // Its messages take about a quarter of the plans' memory budget.
  struct Round {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    std::vector<Write> writes;
  };

  // The plans must have the same options. Every rank gives the same arguments, but for `rank`.
  static absl::StatusOr<RankPlan> Create(absl::Span<const Plan> plans, int rank,
                                         const Options& options);
  static absl::StatusOr<RankPlan> Create(absl::Span<const Plan> plans, int rank) {
    return Create(plans, rank, {});
  }

  std::vector<Exchange::Slot> inputs;
  std::vector<Exchange::Slot> outputs;
  // 1-D tensors for results on their way. They may all start at the same address.
  std::vector<Exchange::Slot> scratch;
  std::vector<Exchange::Fill> fills;
  std::vector<Exchange::Collective> collectives = {};
  std::vector<Round> rounds = {};
};

}  // namespace dtensor

#pragma GCC visibility pop
