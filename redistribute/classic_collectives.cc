// The calls of collectives/collectives.h. They are here because most are plans.

#include "absl/strings/str_join.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/redistribute/internal/group_call.h"

namespace dtensor {
namespace {

using group_call::Builder, group_call::CallKey, group_call::Collective, group_call::kInput,
    group_call::kOutput, group_call::Prepared;

// A tensor's parts along one dim, one per member.
struct Parts {
  // The tensor is like `like` in its other dims.
  static absl::StatusOr<Parts> Create(const Tensor& like, int dim, absl::Span<const int64_t> sizes,
                                      int members) {
    if (std::ssize(sizes) != members) {
      return Invalid("there are ", sizes.size(), " sizes for a group of ", members,
                     "; give one per member");
    }
    Parts parts{like.shape()};
    parts.shape[dim] = 0;
    for (const int64_t size : sizes) {
      Box& box = parts.boxes.emplace_back(Box::Whole(like.shape()));
      box.offsets[dim] = parts.shape[dim];
      box.sizes[dim] = size;
      if (size < 0 || __builtin_add_overflow(parts.shape[dim], size, &parts.shape[dim])) {
        return Invalid("the size ", size, " is negative or overflows");
      }
    }
    DT_RETURN_IF_ERROR(CheckShape(parts.shape, like.dtype()));
    return parts;
  }

  // The same, for sizes that must cover `whole`.
  static absl::StatusOr<Parts> Of(const Tensor& whole, int dim, absl::Span<const int64_t> sizes,
                                  int members) {
    DT_ASSIGN_OR_RETURN(Parts parts, Create(whole, dim, sizes, members));
    if (parts.shape == whole.shape()) return parts;
    return Invalid("the sizes add up to ", parts.shape[dim], ", but dim ", dim, " has ",
                   whole.shape()[dim]);
  }

  Shape shape;
  std::vector<Box> boxes = {};
};

std::string InParts(int dim, absl::Span<const int64_t> sizes) {
  return absl::StrCat(" along dim ", dim, " in sizes ", absl::StrJoin(sizes, ","));
}

// Either side may be absent. The fingerprint is shared, since the sizes are compared pair by pair.
absl::StatusOr<std::shared_ptr<const PreparedExchange>> PointToPoint(
    World& world, absl::Span<const Tensor> inputs, int to, absl::Span<const Tensor> outputs,
    int from) {
  Exchange exchange{.fingerprint = Hasher().AddBytes("point to point").value()};
  Exchange::Phase& phase = exchange.phases.emplace_back();
  const auto describe = [&](std::string_view verb, const Tensor& tensor, std::string_view way,
                            int peer) {
    absl::StrAppend(&exchange.description, exchange.description.empty() ? "" : " and ", verb,
                    " of ", TypeToString(tensor.dtype(), tensor.shape()), " ", way, " rank ", peer);
  };
  for (const Tensor& output : outputs) {
    describe("receive", output, "from", from);
    exchange.outputs.push_back({output.dtype(), output.shape()});
    phase.receives.push_back({{kOutput, Box::Whole(output.shape())}, {from}});
  }
  for (const Tensor& input : inputs) {
    describe("send", input, "to", to);
    exchange.inputs.push_back({input.dtype(), input.shape()});
    const Exchange::Region region{kInput, Box::Whole(input.shape())};
    if (to == world.rank() && from == to && !outputs.empty()) {
      phase.receives.front().own = region;
    } else {
      phase.sends.push_back({to, region});
    }
  }
  return world.communicator().Prepare(std::move(exchange));
}

absl::Status RunPointToPoint(World& world, absl::Span<const Tensor> inputs, int to,
                             absl::Span<const Tensor> outputs, int from) {
  DT_ASSIGN_OR_RETURN(const auto prepared, PointToPoint(world, inputs, to, outputs, from));
  return world.communicator().Run(*prepared, inputs, outputs);
}

Handle StartPointToPoint(World& world, std::vector<Tensor> inputs, int to,
                         std::vector<Tensor> outputs, int from) {
  auto prepared = PointToPoint(world, inputs, to, outputs, from);
  if (!prepared.ok()) return Handle(prepared.status());
  return world.communicator().Start(*std::move(prepared), std::move(inputs), std::move(outputs));
}

Prepared PrepareAllGather(World& world, GroupView group, const Tensor& input, int dim,
                          absl::Span<const int64_t> sizes) {
  return FindOrBuild(
      world, CallKey("all_gather", group, input).Add(dim).Add(sizes), group, input.dtype(),
      [&](Builder& call) -> absl::Status {
        DT_ASSIGN_OR_RETURN(dim, ResolveDim(dim, input.shape()));
        std::vector<int64_t> all(sizes.begin(), sizes.end());
        if (all.empty()) all.assign(call.size(), input.shape()[dim]);
        DT_ASSIGN_OR_RETURN(const Parts parts, Parts::Create(input, dim, all, call.size()));
        if (all[call.index()] != input.shape()[dim]) {
          return call.Poison(Invalid("this rank's size is given as ", all[call.index()],
                                     ", but dim ", dim, " of its tensor has ", input.shape()[dim]));
        }
        call.Identify(call.Of(parts.shape) + InParts(dim, all));
        return call.Move(parts.shape, call.Over(Shard{.dim = dim, .sizes = all}),
                         call.Over(Replicate{}),
                         {.kind = Collective::kAllGather, .parts = parts.boxes});
      });
}

Prepared PrepareReduceScatter(World& world, GroupView group, const Tensor& input,
                              Reduction reduction, int dim, absl::Span<const int64_t> sizes) {
  return FindOrBuild(
      world, CallKey("reduce_scatter", group, input).Add(reduction).Add(dim).Add(sizes), group,
      input.dtype(), [&](Builder& call) -> absl::Status {
        DT_RETURN_IF_ERROR(CheckReduction(reduction, input.dtype()));
        DT_ASSIGN_OR_RETURN(dim, ResolveDim(dim, input.shape()));
        std::vector<int64_t> all(sizes.begin(), sizes.end());
        for (int member = 0; sizes.empty() && member < call.size(); ++member)
          all.push_back(ChunkPart(input.shape()[dim], call.size(), member).size());
        DT_ASSIGN_OR_RETURN(const Parts parts, Parts::Of(input, dim, all, call.size()));
        call.Identify(
            absl::StrCat(" (", ToString(reduction), ")", call.Of(parts.shape), InParts(dim, all)));
        return call.Move(
            parts.shape, call.Over(Partial{reduction}), call.Over(Shard{.dim = dim, .sizes = all}),
            {.kind = Collective::kReduceScatter, .reduction = reduction, .parts = parts.boxes});
      });
}

Prepared PrepareAllReduce(World& world, GroupView group, const Tensor& tensor, Reduction reduction,
                          bool is_in_place) {
  return FindOrBuild(
      world,
      CallKey(is_in_place ? "all_reduce in place" : "all_reduce", group, tensor).Add(reduction),
      group, tensor.dtype(), [&](Builder& call) -> absl::Status {
        DT_RETURN_IF_ERROR(CheckReduction(reduction, tensor.dtype()));
        call.Identify(absl::StrCat(" (", ToString(reduction), ")", call.Of(tensor.shape())));
        const bool reads_copy = world.allocator().device().is_cpu() &&
                                tensor.num_bytes() <= group_call::kMostCopiedBytes;
        return call.Move(tensor.shape(), call.Over(Partial{reduction}), call.Over(Replicate{}),
                         {.kind = Collective::kAllReduce, .reduction = reduction},
                         is_in_place && !reads_copy);
      });
}

// It has no plan: a rank knows only its own sizes, and each byte has one way to go.
absl::Status BuildAllToAll(Builder& call, GroupView group, const Tensor& input,
                           absl::Span<const int64_t> input_split_sizes,
                           absl::Span<const int64_t> output_split_sizes) {
  DT_RETURN_IF_ERROR(ResolveDim(0, input.shape()).status());
  const int64_t rows = input.shape()[0];
  if ((input_split_sizes.empty() || output_split_sizes.empty()) && rows % call.size() != 0) {
    return Invalid(rows, " rows can't be shared equally by ", call.size(),
                   " ranks; give both lists of split sizes");
  }
  const std::vector<int64_t> equal(call.size(), rows / call.size());
  DT_ASSIGN_OR_RETURN(
      const Parts sent,
      Parts::Of(input, 0, input_split_sizes.empty() ? equal : input_split_sizes, call.size()));
  DT_ASSIGN_OR_RETURN(
      const Parts received,
      Parts::Create(input, 0, output_split_sizes.empty() ? equal : output_split_sizes,
                    call.size()));
  if (sent.boxes[call.index()].sizes != received.boxes[call.index()].sizes) {
    return Invalid("the two lists of split sizes disagree on this rank's own share");
  }
  call.Identify(absl::StrCat(" of ", ToString(input.dtype()), " rows"));
  absl::StrAppend(&call.exchange().description, " with split sizes ",
                  absl::StrJoin(input_split_sizes.empty() ? equal : input_split_sizes, ","), " to ",
                  absl::StrJoin(output_split_sizes.empty() ? equal : output_split_sizes, ","),
                  call.Of(input.shape()));
  Exchange& exchange = call.exchange();
  exchange.inputs = {{input.dtype(), input.shape()}};
  exchange.outputs = {{input.dtype(), received.shape}};
  Exchange::Phase& phase = exchange.phases.emplace_back();
  phase.meet.assign(group.begin(), group.end());
  for (int member = 0; member < call.size(); ++member) {
    const Exchange::Region part{kInput, sent.boxes[member]};
    phase.receives.push_back({{kOutput, received.boxes[member]}, {group[member]}});
    if (member == call.index()) {
      phase.receives.back().own = part;
    } else {
      phase.sends.push_back({group[member], part});
    }
  }
  return absl::OkStatus();
}

// Every argument here is this rank's own, so the others can't know of a mistake in any of them.
Prepared PrepareAllToAllSingle(World& world, GroupView group, const Tensor& input,
                               absl::Span<const int64_t> sent, absl::Span<const int64_t> received) {
  return FindOrBuild(world, CallKey("all_to_all_single", group, input).Add(sent).Add(received),
                     group, input.dtype(), [&](Builder& call) {
                       const absl::Status built = BuildAllToAll(call, group, input, sent, received);
                       return built.ok() ? built : call.Poison(built);
                     });
}

Prepared PrepareAllToAll(World& world, GroupView group, absl::Span<const Tensor> inputs,
                         absl::Span<const Tensor> outputs) {
  CallKey key("all_to_all", group, Tensor());
  for (const absl::Span<const Tensor> tensors : {inputs, outputs}) {
    for (const Tensor& one : tensors) key.Add(one.shape()).Add(static_cast<int64_t>(one.dtype()));
    key.Add(std::ssize(tensors));
  }
  return FindOrBuild(world, key, group, DType::kU8, [&](Builder& call) {
    if (inputs.size() != group.size() || outputs.size() != group.size())
      return call.Poison(
          Invalid("give one input and one output for each of the ", call.size(), " members"));
    const Tensor &kept = inputs[call.index()], &own = outputs[call.index()];
    if (kept.shape() != own.shape() || kept.dtype() != own.dtype())
      return call.Poison(Invalid("this rank's own input and output differ in shape or dtype"));
    call.Identify("");
    Exchange& exchange = call.exchange();
    Exchange::Phase& phase = exchange.phases.emplace_back();
    phase.meet.assign(group.begin(), group.end());
    for (int member = 0; member < call.size(); ++member) {
      const Tensor &input = inputs[member], &output = outputs[member];
      absl::StrAppend(&exchange.description, member == 0 ? ", sending " : ", ",
                      TypeToString(input.dtype(), input.shape()), " for ",
                      TypeToString(output.dtype(), output.shape()));
      exchange.inputs.push_back({input.dtype(), input.shape()});
      exchange.outputs.push_back({output.dtype(), output.shape()});
      const Exchange::Region part{{Exchange::SlotId::kInput, member}, Box::Whole(input.shape())};
      if (member != call.index() && input.num_elements() > 0)
        phase.sends.push_back({group[member], part});
      if (output.num_elements() == 0) continue;
      phase.receives.push_back(
          {{{Exchange::SlotId::kOutput, member}, Box::Whole(output.shape())}, {group[member]}});
      if (member == call.index()) phase.receives.back().own = part;
    }
    return absl::OkStatus();
  });
}

Prepared PrepareBroadcast(World& world, GroupView group, const Tensor& tensor, int root) {
  return FindOrBuild(world, CallKey("broadcast", group, tensor).Add(root), group, tensor.dtype(),
                     [&](Builder& call) -> absl::Status {
                       std::vector<int> others(group.begin(), group.end());
                       if (std::erase(others, root) == 0)
                         return Invalid("the root, rank ", root, ", is not in the group");
                       call.Identify(absl::StrCat(call.Of(tensor.shape()), " from rank ", root));
                       if (others.empty()) return absl::OkStatus();
                       return call.Move(
                           tensor.shape(), *Layout::Replicated({root}), *Layout::Replicated(others),
                           {.kind = Collective::kBroadcast, .root = root}, /*is_in_place=*/true);
                     });
}

Prepared PrepareBarrier(World& world, GroupView group) {
  return FindOrBuild(
      world, CallKey("barrier", group, Tensor()), group, DType::kU8, [&](Builder& call) {
        call.Identify("");
        call.exchange().collectives = {{Collective::kBarrier, {group.begin(), group.end()}}};
        call.exchange().phases = {{.meet = {group.begin(), group.end()}}};
        return absl::OkStatus();
      });
}

}  // namespace

absl::StatusOr<Tensor> AllGather(World& world, GroupView group, const Tensor& input, int dim,
                                 absl::Span<const int64_t> sizes) {
  return PrepareAllGather(world, group, input, dim, sizes).RunToNewTensor(input);
}

absl::StatusOr<Tensor> ReduceScatter(World& world, GroupView group, const Tensor& input,
                                     Reduction reduction, int dim,
                                     absl::Span<const int64_t> sizes) {
  return PrepareReduceScatter(world, group, input, reduction, dim, sizes).RunToNewTensor(input);
}

absl::StatusOr<Tensor> AllReduce(World& world, GroupView group, const Tensor& input,
                                 Reduction reduction) {
  return PrepareAllReduce(world, group, input, reduction, false).RunToNewTensor(input);
}

absl::Status AllReduceInPlace(World& world, GroupView group, const Tensor& tensor,
                              Reduction reduction) {
  return PrepareAllReduce(world, group, tensor, reduction, true).RunInPlace(tensor);
}

absl::StatusOr<Tensor> AllToAllSingle(World& world, GroupView group, const Tensor& input,
                                      absl::Span<const int64_t> input_split_sizes,
                                      absl::Span<const int64_t> output_split_sizes) {
  return PrepareAllToAllSingle(world, group, input, input_split_sizes, output_split_sizes)
      .RunToNewTensor(input);
}

absl::Status AllToAll(World& world, GroupView group, absl::Span<const Tensor> inputs,
                      absl::Span<const Tensor> outputs) {
  DT_ASSIGN_OR_RETURN(const auto* prepared, PrepareAllToAll(world, group, inputs, outputs).found);
  return world.communicator().Run(**prepared, inputs, outputs);
}

absl::Status Broadcast(World& world, GroupView group, const Tensor& tensor, int root) {
  return PrepareBroadcast(world, group, tensor, root).RunInPlace(tensor);
}

absl::Status Send(World& world, const Tensor& input, int peer) {
  return RunPointToPoint(world, {&input, 1}, peer, {}, -1);
}

absl::Status Receive(World& world, const Tensor& output, int peer) {
  return RunPointToPoint(world, {}, -1, {&output, 1}, peer);
}

absl::Status SendReceive(World& world, const Tensor& input, int to, const Tensor& output,
                         int from) {
  return RunPointToPoint(world, {&input, 1}, to, {&output, 1}, from);
}

absl::Status Barrier(World& world, GroupView group) {
  return PrepareBarrier(world, group).RunInPlace(Tensor());
}

absl::Status AllGatherInto(World& world, GroupView group, const Tensor& input, const Tensor& output,
                           int dim, absl::Span<const int64_t> sizes) {
  return PrepareAllGather(world, group, input, dim, sizes).RunInto(input, output);
}

absl::Status ReduceScatterInto(World& world, GroupView group, const Tensor& input,
                               const Tensor& output, Reduction reduction, int dim,
                               absl::Span<const int64_t> sizes) {
  return PrepareReduceScatter(world, group, input, reduction, dim, sizes).RunInto(input, output);
}

absl::Status AllToAllSingleInto(World& world, GroupView group, const Tensor& input,
                                const Tensor& output, absl::Span<const int64_t> input_split_sizes,
                                absl::Span<const int64_t> output_split_sizes) {
  return PrepareAllToAllSingle(world, group, input, input_split_sizes, output_split_sizes)
      .RunInto(input, output);
}

Handle AllGatherAsync(World& world, GroupView group, const Tensor& input, const Tensor& output,
                      int dim, absl::Span<const int64_t> sizes) {
  return PrepareAllGather(world, group, input, dim, sizes).Start(input, output);
}

Handle ReduceScatterAsync(World& world, GroupView group, const Tensor& input, const Tensor& output,
                          Reduction reduction, int dim, absl::Span<const int64_t> sizes) {
  return PrepareReduceScatter(world, group, input, reduction, dim, sizes).Start(input, output);
}

Handle AllReduceAsync(World& world, GroupView group, const Tensor& input, const Tensor& output,
                      Reduction reduction) {
  return PrepareAllReduce(world, group, input, reduction, false).Start(input, output);
}

Handle AllReduceInPlaceAsync(World& world, GroupView group, const Tensor& tensor,
                             Reduction reduction) {
  return PrepareAllReduce(world, group, tensor, reduction, true).Start(tensor, tensor);
}

Handle AllToAllSingleAsync(World& world, GroupView group, const Tensor& input, const Tensor& output,
                           absl::Span<const int64_t> input_split_sizes,
                           absl::Span<const int64_t> output_split_sizes) {
  return PrepareAllToAllSingle(world, group, input, input_split_sizes, output_split_sizes)
      .Start(input, output);
}

Handle AllToAllAsync(World& world, GroupView group, std::vector<Tensor> inputs,
                     std::vector<Tensor> outputs) {
  const auto prepared = PrepareAllToAll(world, group, inputs, outputs).found;
  if (!prepared.ok()) return Handle(prepared.status());
  return world.communicator().Start(**prepared, std::move(inputs), std::move(outputs));
}

Handle BroadcastAsync(World& world, GroupView group, const Tensor& tensor, int root) {
  return PrepareBroadcast(world, group, tensor, root).Start(tensor, tensor);
}

Handle SendAsync(World& world, const Tensor& input, int peer) {
  return StartPointToPoint(world, {input}, peer, {}, -1);
}

Handle ReceiveAsync(World& world, const Tensor& output, int peer) {
  return StartPointToPoint(world, {}, -1, {output}, peer);
}

Handle SendReceiveAsync(World& world, const Tensor& input, int to, const Tensor& output, int from) {
  return StartPointToPoint(world, {input}, to, {output}, from);
}

Handle BarrierAsync(World& world, GroupView group) {
  return PrepareBarrier(world, group).Start(Tensor(), Tensor());
}

}  // namespace dtensor
