#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/collectives/world.h"
#include "dtensor/tensor/reduction.h"
#include "dtensor/tensor/tensor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// World ranks, in the order that their parts are joined: `world.ranks()`, `mesh.Group(...)`, or any
// list. Its members, and no others, make the call, with the same list. Within a host they add in
// that order too.
using GroupView = absl::Span<const int>;

// Lists of sizes have one per member, and any may be 0. Tensors may have any strides. Results are
// contiguous and live in the arena, except that a group of one returns its input itself.

// Joins the members' tensors along `dim`. Without `sizes`, their shapes must be equal.
absl::StatusOr<Tensor> AllGather(World& world, GroupView group, const Tensor& input, int dim = 0,
                                 absl::Span<const int64_t> sizes = {});

// Reduces the members' tensors, and gives each its part along `dim`: ceil-sized chunks by default.
absl::StatusOr<Tensor> ReduceScatter(World& world, GroupView group, const Tensor& input,
                                     Reduction reduction = Reduction::kSum, int dim = 0,
                                     absl::Span<const int64_t> sizes = {});

// Every member gets the same bits.
absl::StatusOr<Tensor> AllReduce(World& world, GroupView group, const Tensor& input,
                                 Reduction reduction = Reduction::kSum);
// The same, into `tensor` itself.
absl::Status AllReduceInPlace(World& world, GroupView group, const Tensor& tensor,
                              Reduction reduction = Reduction::kSum);

// Sends member i the next `input_split_sizes[i]` rows of dim 0, and joins the
// `output_split_sizes[i]` rows that come from member i. An empty list means equal shares of the
// input's rows.
absl::StatusOr<Tensor> AllToAllSingle(World& world, GroupView group, const Tensor& input,
                                      absl::Span<const int64_t> input_split_sizes = {},
                                      absl::Span<const int64_t> output_split_sizes = {});

// Sends `inputs[i]` to member i, and fills `outputs[i]` from it. A tensor has the shape and dtype
// of its counterpart, and `Tensor()` at both ends moves nothing, so this also gathers and scatters.
absl::Status AllToAll(World& world, GroupView group, absl::Span<const Tensor> inputs,
                      absl::Span<const Tensor> outputs);

// Overwrites each member's tensor with that of world rank `root`.
absl::Status Broadcast(World& world, GroupView group, const Tensor& tensor, int root);

// Send waits for the Receive of `peer`, so two ranks can't both send first: use SendReceive.
absl::Status Send(World& world, const Tensor& input, int peer);
absl::Status Receive(World& world, const Tensor& output, int peer);
// Both at once, as for a shift around a ring. It waits for both peers before it moves anything, so
// neither may be waiting for the other. If `to` equals `from`, that peer calls SendReceive too.
absl::Status SendReceive(World& world, const Tensor& input, int to, const Tensor& output, int from);

// Returns when every member has called it.
absl::Status Barrier(World& world, GroupView group);

// The same calls, into the caller's `output`, which has the result's shape and dtype and any
// strides. It may overlap `input`, which is then copied aside.
absl::Status AllGatherInto(World& world, GroupView group, const Tensor& input, const Tensor& output,
                           int dim = 0, absl::Span<const int64_t> sizes = {});
absl::Status ReduceScatterInto(World& world, GroupView group, const Tensor& input,
                               const Tensor& output, Reduction reduction = Reduction::kSum,
                               int dim = 0, absl::Span<const int64_t> sizes = {});
absl::Status AllToAllSingleInto(World& world, GroupView group, const Tensor& input,
                                const Tensor& output,
                                absl::Span<const int64_t> input_split_sizes = {},
                                absl::Span<const int64_t> output_split_sizes = {});

// And started in the background, in the order issued.
Handle AllGatherAsync(World& world, GroupView group, const Tensor& input, const Tensor& output,
                      int dim = 0, absl::Span<const int64_t> sizes = {});
Handle ReduceScatterAsync(World& world, GroupView group, const Tensor& input, const Tensor& output,
                          Reduction reduction = Reduction::kSum, int dim = 0,
                          absl::Span<const int64_t> sizes = {});
Handle AllReduceAsync(World& world, GroupView group, const Tensor& input, const Tensor& output,
                      Reduction reduction = Reduction::kSum);
Handle AllReduceInPlaceAsync(World& world, GroupView group, const Tensor& tensor,
                             Reduction reduction = Reduction::kSum);
Handle AllToAllSingleAsync(World& world, GroupView group, const Tensor& input, const Tensor& output,
                           absl::Span<const int64_t> input_split_sizes = {},
                           absl::Span<const int64_t> output_split_sizes = {});
Handle AllToAllAsync(World& world, GroupView group, std::vector<Tensor> inputs,
                     std::vector<Tensor> outputs);
Handle BroadcastAsync(World& world, GroupView group, const Tensor& tensor, int root);
Handle SendAsync(World& world, const Tensor& input, int peer);
Handle ReceiveAsync(World& world, const Tensor& output, int peer);
Handle SendReceiveAsync(World& world, const Tensor& input, int to, const Tensor& output, int from);
Handle BarrierAsync(World& world, GroupView group);

}  // namespace dtensor

#pragma GCC visibility pop
