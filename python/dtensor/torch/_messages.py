"""Carries out one rank's plan over a PyTorch process group, with only PyTorch's operations."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from dtensor import _native
from dtensor.torch._layouts import DTYPES, as_bytes

Tensor: TypeAlias = Any
# The inputs, the outputs and the scratch tensors.
Slots: TypeAlias = tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]

_BY_NAME = {name: dtype for dtype, name in DTYPES.items()}
_COMBINE = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
_OPS = {"sum": "SUM", "avg": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN"}
_OWN = -1
_groups_with_communicator: weakref.WeakSet[Any] = weakref.WeakSet()


class Region(NamedTuple):
    """As Exchange::Region."""

    role: int
    slot: int
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    strides: tuple[int, ...] | None

    def view(self, slots: Slots) -> Tensor:
        tensor = slots[self.role][self.slot]
        own = tensor.stride()
        start = tensor.storage_offset() + sum(
            at * stride for at, stride in zip(self.offsets, own, strict=True)
        )
        strides = own if self.strides is None else [stride * own[0] for stride in self.strides]
        return tensor.as_strided(self.sizes, strides, start)


class Write(NamedTuple):
    region: Region
    # Each is one of the round's receives, or _OWN, and a byte offset in it.
    operands: list[tuple[int, int]]
    own: Region | None
    reduction: str
    divisor: int


def _within(message: Tensor, offset: int, like: Tensor) -> Tensor:
    return message[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


def _reduce(operands: Sequence[Tensor], write: Write, result: Tensor) -> None:
    """In order, and with floats of under 32 bits rounded once, as the engine does."""
    combine = _COMBINE[write.reduction]
    divisor = (write.divisor or len(operands)) if write.reduction == "avg" else 1
    is_one_step = len(operands) == 2 and divisor == 1 and result.itemsize > 1
    if result.is_floating_point() and result.itemsize < 4 and not is_one_step:
        total = operands[0].float()
        for operand in operands[1:]:
            combine(total, operand.float(), out=total)
    elif len(operands) == 1:
        total = operands[0].clone()
    else:
        # Scratch memory may be both an operand and the result.
        is_read_later = any(operand.data_ptr() == result.data_ptr() for operand in operands[2:])
        total = combine(operands[0], operands[1], out=None if is_read_later else result)
        for operand in operands[2:]:
            combine(total, operand, out=total)
    if divisor != 1:
        total.div_(divisor)
    if total is not result:
        result.copy_(total)


class Wire:
    """Sends and receives among `ranks`, which are global, over a group that has them all."""

    def __init__(
        self, group: Any, ranks: Sequence[int], backend: str, device: torch.device, tag: int
    ) -> None:
        self._group = weakref.ref(group)
        self.ranks = ranks
        self.rank = ranks.index(dist.get_rank())
        self.backend = backend
        # gloo can send nothing else.
        self.device = torch.device("cpu") if backend == "gloo" else device
        self._tag = tag
        # A batch on NCCL needs the group's communicator, which all its ranks must make together.
        self._batches = backend != "gloo" and len(ranks) == dist.get_world_size(group)

    def prepare(self) -> None:
        """Collective."""
        if self._batches and (group := self._group()) not in _groups_with_communicator:
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            _groups_with_communicator.add(group)

    def start(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> list[Any]:
        # On NCCL a call may block until its peer makes it, so all ranks follow one order.
        calls = [(peer, peer < self.rank, dist.isend, message) for peer, message in sends]
        calls += [(peer, peer > self.rank, dist.irecv, message) for peer, message in receives]
        calls.sort(key=lambda call: call[:2])
        group = self._group()
        if not self._batches or not calls:
            return [
                op(message, self.ranks[peer], group, self._tag) for peer, _, op, message in calls
            ]
        return list(
            dist.batch_isend_irecv(
                [
                    dist.P2POp(op, message, self.ranks[peer], group, self._tag)
                    for peer, _, op, message in calls
                ]
            )
        )


class Round:
    def __init__(self, sends: Any, receives: Any, writes: Any) -> None:
        self._sends = [
            (peer, size, [(Region(*region), at) for region, at in parts])
            for peer, size, parts in sends
        ]
        self._receives = receives
        every = [
            Write(Region(*region), operands, own and Region(*own), *rest)
            for region, operands, own, *rest in writes
        ]
        self._local = [
            write for write in every if all(source == _OWN for source, _ in write.operands)
        ]
        self._remote = [
            write for write in every if any(source != _OWN for source, _ in write.operands)
        ]

    def run(self, slots: Slots, wire: Wire) -> None:
        targets = [write.region.view(slots) for write in self._remote]
        messages: list[Tensor] = [None] * len(self._receives)
        arrive_in_place = set()
        for at, (write, target) in enumerate(zip(self._remote, targets, strict=True)):
            source = write.operands[0][0]
            is_copy = len(write.operands) == 1 and write.divisor <= 1
            if (
                is_copy
                and self._receives[source][1] == target.nbytes
                and target.is_contiguous()
                and target.device == wire.device
            ):
                messages[source] = as_bytes(target)
                arrive_in_place.add(at)
        for source, (_, size) in enumerate(self._receives):
            if messages[source] is None:
                messages[source] = torch.empty(size, dtype=torch.uint8, device=wire.device)

        sends = [
            (peer, self._pack(size, parts, slots, wire.device)) for peer, size, parts in self._sends
        ]
        works = wire.start(
            sends,
            [(peer, message) for (peer, _), message in zip(self._receives, messages, strict=True)],
        )
        for write in self._local:
            self._write(write, write.region.view(slots), slots, messages)
        for work in works:
            work.wait()
        for at, (write, target) in enumerate(zip(self._remote, targets, strict=True)):
            if at not in arrive_in_place:
                self._write(write, target, slots, messages)

    @staticmethod
    def _pack(
        size: int, parts: list[tuple[Region, int]], slots: Slots, device: torch.device
    ) -> Tensor:
        views = [region.view(slots) for region, _ in parts]
        if views[0].nbytes == size and views[0].is_contiguous():
            return as_bytes(views[0]).to(device)
        message = torch.empty(size, dtype=torch.uint8, device=device)
        for view, (_, offset) in zip(views, parts, strict=True):
            _within(message, offset, view).copy_(view)
        return message

    @staticmethod
    def _write(write: Write, target: Tensor, slots: Slots, messages: list[Tensor]) -> None:
        operands = [
            write.own.view(slots)
            if write.own and source == _OWN
            else _within(messages[source], offset, target)
            for source, offset in write.operands
        ]
        if len(operands) == 1 and write.divisor <= 1:
            target.copy_(operands[0])
        else:
            _reduce([operand.to(target.device) for operand in operands], write, target)


class Collective:
    """A plan that is one of PyTorch's own collectives, on a group that it has already."""

    def __init__(self, kind: str, group: Any, reduction: str, parts: list[Region]) -> None:
        self._kind = kind
        self._group = weakref.ref(group)
        self._op = getattr(dist.ReduceOp, _OPS[reduction])
        # NCCL's own average rounds each addend's share.
        self._divides = kind != "all_gather" and reduction == "avg"
        # Of the output or the input, in the group's order.
        self._parts = parts
        self.needs_buffer = any(
            part.offsets != (at * part.sizes[0], *[0] * (len(part.sizes) - 1))
            for at, part in enumerate(parts)
        )

    def run(self, source: Tensor, result: Tensor) -> None:
        slots: Slots = ([source], [result], [])
        if self._kind == "all_reduce":
            dist.all_reduce(result.copy_(source), self._op, self._group())
        elif self._kind == "reduce_scatter":
            whole = (
                torch.stack([part.view(slots) for part in self._parts])
                if self.needs_buffer
                else source
            )
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            scatter(result.view(-1), whole.contiguous().view(-1), self._op, self._group())
        else:
            whole = (
                source.new_empty(len(self._parts), *source.shape) if self.needs_buffer else result
            )
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            gather(as_bytes(whole), as_bytes(source.contiguous()), self._group())
            for part, values in zip(self._parts, whole, strict=True) if self.needs_buffer else ():
                part.view(slots).copy_(values)
        if self._divides:
            result.div_(dist.get_world_size(self._group()))


def _native_collective(
    plan: _native.Plan,
    dtype: torch.dtype,
    wire: Wire,
    groups: Sequence[Any],
    memory: int,
    is_ascending: bool,
) -> Collective | None:
    """Ranks that exchange data come to the same answer. With uneven shards, others may not."""
    found = _native.rank_plan([plan], wire.rank, len(wire.ranks))[2]
    if not found:
        return None
    kind, members, reduction, boxes = found[0]
    if wire.backend == "gloo" and (kind, reduction) != ("all_reduce", "sum"):
        return None
    ranks = [wire.ranks[member] for member in members]
    for group in groups:
        order = dist.get_process_group_ranks(group)
        if sorted(order) != sorted(ranks):
            continue
        box_of = dict(zip(ranks, boxes, strict=False))
        parts = [
            Region._make((int(kind == "all_gather"), 0, *box_of[rank], None))
            for rank in order
            if boxes
        ]
        buffer_bytes = sum(math.prod(part.sizes) for part in parts) * dtype.itemsize
        collective = Collective(kind, group, reduction, parts)
        # Only some rows of a mesh may be out of order, and all must choose alike.
        may_need_buffer = collective.needs_buffer or not is_ascending
        return None if may_need_buffer and buffer_bytes > memory else collective
    return None


class MessagePlan:
    """`groups` are those that a native collective could run on. `is_ascending` says whether the
    mesh lists its ranks in order, as groups do."""

    def __init__(
        self,
        plans: Sequence[_native.Plan],
        dtype: torch.dtype,
        wire: Wire,
        groups: Sequence[Any],
        memory: int,
        is_ascending: bool,
    ) -> None:
        self._wire = wire
        self.collective = (
            _native_collective(plans[0], dtype, wire, groups, memory, is_ascending)
            if len(plans) == 1
            else None
        )
        if self.collective is None:
            scratch, self._fills, _, rounds = _native.rank_plan(plans, wire.rank, 0)
            self._scratch = [(_BY_NAME[name], length) for name, length in scratch]
            self._rounds = [Round(*each) for each in rounds]

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        # Also before a collective, since other rows of the mesh may be sending messages instead.
        self._wire.prepare()
        if self.collective is not None:
            return self.collective.run(inputs[0], outputs[0])
        scratch = []
        if self._scratch:
            size = max(length * dtype.itemsize for dtype, length in self._scratch)
            shared = torch.empty(size, dtype=torch.uint8, device=outputs[0].device)
            scratch = [
                shared[: length * dtype.itemsize].view(dtype) for dtype, length in self._scratch
            ]
        for output, value in self._fills:
            outputs[output].fill_(value)
        for each in self._rounds:
            each.run((inputs, outputs, scratch), self._wire)
