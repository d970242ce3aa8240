#include "dtensor/collectives/collectives.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/group_call.h"

namespace dtensor {
namespace {

using group_call::Builder, group_call::CallKey, group_call::Collective, group_call::kInput,
    group_call::kOutput;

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

// Reduces `from` into the output. Each member reduces one share, and then reads the others'.
absl::Status BuildAllReduce(Builder& call, Exchange::SlotId from, const Tensor& tensor,
                            Reduction reduction) {
  DT_RETURN_IF_ERROR(CheckReduction(reduction, tensor.dtype()));
  call.Identify(absl::StrCat(" (", ToString(reduction), ")", call.Of(tensor.shape())));
  if (from.role == kInput.role) call.AddInput(tensor.shape());
  call.AddOutput(tensor.shape());
  call.MarkAs({.kind = Collective::kAllReduce, .reduction = reduction});
  const Box whole = Box::Whole(tensor.shape());
  call.BeginPhase(whole.volume());
  if (call.size() == 2 && from.role == kInput.role) {
    // For two, each reading all of the other moves the same bytes, in one phase.
    call.Send(1 - call.index(), from, whole);
    call.ReduceAll(whole, {from, whole}, reduction);
    return absl::OkStatus();
  }
  const auto each_box_of = [&](int member, absl::FunctionRef<void(const Box&)> visit) {
    ForEachBoxOfRange(whole, EvenPart(whole.volume(), call.size(), member), visit);
  };
  for (int member = 0; member < call.size(); ++member) {
    each_box_of(member, [&](const Box& box) { call.Send(member, from, box); });
  }
  each_box_of(call.index(), [&](const Box& box) { call.ReduceAll(box, {from, box}, reduction); });
  call.BeginPhase(whole.volume());
  for (int member = 0; member < call.size(); ++member) {
    if (member == call.index()) continue;
    each_box_of(call.index(), [&](const Box& box) { call.Send(member, kOutput, box); });
    each_box_of(member, [&](const Box& box) { call.Receive(member, box); });
  }
  return absl::OkStatus();
}

// Either side may be absent. The fingerprint is shared, since the sizes are compared pair by pair.
absl::Status PointToPoint(World& world, absl::Span<const Tensor> inputs, int to,
                          absl::Span<const Tensor> outputs, int from) {
  Exchange exchange{.fingerprint = Hasher().AddBytes("point to point").value()};
  Exchange::Phase& phase = exchange.phases.emplace_back();
  const auto describe = [&](std::string_view verb, const Tensor& tensor, std::string_view way,
                            int peer) {
    absl::StrAppend(&exchange.description, exchange.description.empty() ? "" : " and ", verb,
                    " of ", ToString(tensor.dtype()), "[", ShapeToString(tensor.shape()), "] ", way,
                    " rank ", peer);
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
  DT_ASSIGN_OR_RETURN(const auto prepared, world.communicator().Prepare(std::move(exchange)));
  return world.communicator().Run(*prepared, inputs, outputs);
}

}  // namespace

absl::StatusOr<Tensor> AllGather(World& world, GroupView group, const Tensor& input, int dim,
                                 absl::Span<const int64_t> sizes) {
  return RunToNewTensor(
      world, CallKey("all_gather", group, input).Add(dim).Add(sizes), group, input,
      [&](Builder& call) -> absl::Status {
        DT_ASSIGN_OR_RETURN(dim, ResolveDim(dim, input.shape()));
        const std::vector<int64_t> equal(call.size(), input.shape()[dim]);
        if (sizes.empty()) sizes = equal;
        DT_ASSIGN_OR_RETURN(const Parts parts, Parts::Create(input, dim, sizes, call.size()));
        if (sizes[call.index()] != input.shape()[dim]) {
          return call.Poison(Invalid("this rank's size is given as ", sizes[call.index()],
                                     ", but dim ", dim, " of its tensor has ", input.shape()[dim]));
        }
        call.Identify(call.Of(parts.shape) + InParts(dim, sizes));
        call.AddInput(input.shape());
        call.AddOutput(parts.shape);
        call.MarkAs({.kind = Collective::kAllGather, .parts = parts.boxes});
        call.BeginPhase(NumElements(parts.shape));
        for (int member = 0; member < call.size(); ++member) {
          call.Send(member, kInput, Box::Whole(input.shape()));
          call.Receive(member, parts.boxes[member], Box::Whole(input.shape()));
        }
        return absl::OkStatus();
      });
}

absl::StatusOr<Tensor> ReduceScatter(World& world, GroupView group, const Tensor& input,
                                     Reduction reduction, int dim,
                                     absl::Span<const int64_t> sizes) {
  return RunToNewTensor(
      world, CallKey("reduce_scatter", group, input).Add(reduction).Add(dim).Add(sizes), group,
      input, [&](Builder& call) -> absl::Status {
        DT_RETURN_IF_ERROR(CheckReduction(reduction, input.dtype()));
        DT_ASSIGN_OR_RETURN(dim, ResolveDim(dim, input.shape()));
        std::vector<int64_t> chunks(call.size());
        for (int member = 0; member < call.size(); ++member) {
          chunks[member] = ChunkPart(input.shape()[dim], call.size(), member).size();
        }
        if (sizes.empty()) sizes = chunks;
        DT_ASSIGN_OR_RETURN(const Parts parts, Parts::Of(input, dim, sizes, call.size()));
        const Box& own = parts.boxes[call.index()];
        call.Identify(absl::StrCat(" (", ToString(reduction), ")", call.Of(parts.shape),
                                   InParts(dim, sizes)));
        call.AddInput(input.shape());
        call.AddOutput(own.sizes);
        call.MarkAs(
            {.kind = Collective::kReduceScatter, .reduction = reduction, .parts = parts.boxes});
        call.BeginPhase(call.size() *
                        parts.boxes[std::ranges::max_element(sizes) - sizes.begin()].volume());
        for (int member = 0; member < call.size(); ++member) {
          call.Send(member, kInput, parts.boxes[member]);
        }
        call.ReduceAll(Box::Whole(own.sizes), {kInput, own}, reduction);
        return absl::OkStatus();
      });
}

absl::StatusOr<Tensor> AllReduce(World& world, GroupView group, const Tensor& input,
                                 Reduction reduction) {
  return RunToNewTensor(
      world, CallKey("all_reduce", group, input).Add(reduction), group, input,
      [&](Builder& call) { return BuildAllReduce(call, kInput, input, reduction); });
}

absl::Status AllReduceInPlace(World& world, GroupView group, const Tensor& tensor,
                              Reduction reduction) {
  return RunInPlace(
      world, CallKey("all_reduce in place", group, tensor).Add(reduction), group, tensor,
      [&](Builder& call) { return BuildAllReduce(call, kOutput, tensor, reduction); });
}

absl::StatusOr<Tensor> AllToAllSingle(World& world, GroupView group, const Tensor& input,
                                      absl::Span<const int64_t> input_split_sizes,
                                      absl::Span<const int64_t> output_split_sizes) {
  const auto build = [&](Builder& call) -> absl::Status {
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
                    absl::StrJoin(input_split_sizes.empty() ? equal : input_split_sizes, ","),
                    " to ",
                    absl::StrJoin(output_split_sizes.empty() ? equal : output_split_sizes, ","),
                    call.Of(input.shape()));
    call.AddInput(input.shape());
    call.AddOutput(received.shape);
    call.BeginPhase();
    for (int member = 0; member < call.size(); ++member) {
      call.Send(member, kInput, sent.boxes[member]);
      call.Receive(member, received.boxes[member], sent.boxes[member]);
    }
    return absl::OkStatus();
  };
  // Every argument here is this rank's own, so the others can't know of a mistake in any of them.
  return RunToNewTensor(
      world,
      CallKey("all_to_all_single", group, input).Add(input_split_sizes).Add(output_split_sizes),
      group, input, [&](Builder& call) {
        const absl::Status built = build(call);
        return built.ok() ? built : call.Poison(built);
      });
}

absl::Status Broadcast(World& world, GroupView group, const Tensor& tensor, int root) {
  return RunInPlace(
      world, CallKey("broadcast", group, tensor).Add(root), group, tensor,
      [&](Builder& call) -> absl::Status {
        const int source = static_cast<int>(std::ranges::find(group, root) - group.begin());
        if (source == call.size()) {
          return Invalid("the root, rank ", root, ", is not in the group");
        }
        call.Identify(absl::StrCat(call.Of(tensor.shape()), " from rank ", root));
        source == call.index() ? call.AddInput(tensor.shape()) : call.AddOutput(tensor.shape());
        call.MarkAs({.kind = Collective::kBroadcast, .root = root});
        call.BeginPhase(tensor.num_elements());
        if (source == call.index()) {
          for (int member = 0; member < call.size(); ++member) {
            call.Send(member, kInput, Box::Whole(tensor.shape()));
          }
        } else {
          call.Receive(source, Box::Whole(tensor.shape()));
        }
        return absl::OkStatus();
      });
}

absl::Status Send(World& world, const Tensor& input, int peer) {
  return PointToPoint(world, {&input, 1}, peer, {}, -1);
}

absl::Status Receive(World& world, const Tensor& output, int peer) {
  return PointToPoint(world, {}, -1, {&output, 1}, peer);
}

absl::Status SendReceive(World& world, const Tensor& input, int to, const Tensor& output,
                         int from) {
  return PointToPoint(world, {&input, 1}, to, {&output, 1}, from);
}

absl::Status Barrier(World& world, GroupView group) {
  const Tensor none;
  return RunInPlace(world, CallKey("barrier", group, none), group, none, [](Builder& call) {
    call.Identify("");
    call.MarkAs({.kind = Collective::kBarrier});
    call.BeginPhase();
    return absl::OkStatus();
  });
}

}  // namespace dtensor
