"""Plans a batch of moves between PyTorch's layouts, once, and runs it on the ranks' backend."""

import functools
import socket
import weakref
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from dtensor import _native
from dtensor._errors import DeadlineError, Error, InvalidInputError
from dtensor.torch import _private, _worlds
from dtensor.torch._backend import NAME
from dtensor.torch._layouts import DTYPES, INTEGERS_BY_SIZE, MeshLayout, layout_of
from dtensor.torch._messages import MessagePlan, Wire
from dtensor.torch._work import backend_error

Tensor: TypeAlias = Any


class Move(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    source: MeshLayout
    target: MeshLayout

    def carried(self) -> "Move":
        """In a dtype of the engine's."""
        if self.dtype in DTYPES:
            return self
        if self.dtype.is_complex:
            if {"P(max)", "P(min)", "P(prod)"}.isdisjoint(
                self.source.placements + self.target.placements
            ):
                return self._replace(shape=(*self.shape, 2), dtype=self.dtype.to_real())
        elif not self.source.is_partial() and not self.target.is_partial():
            return self._replace(dtype=INTEGERS_BY_SIZE[self.dtype.itemsize])
        raise InvalidInputError(f"that Partial is not defined for {self.dtype}")

    def before_all_reduce(self) -> MeshLayout | None:
        """The target with the source's one Partial, if that is neither of them."""
        source, target = self.source, self.target
        axes = [at for at, each in enumerate(source.placements) if str(each).startswith("P")]
        if len(axes) != 1 or source[:2] != target[:2] or target.is_partial():
            return None
        placements = list(target.placements)
        if placements[axes[0]] != "R":
            return None
        placements[axes[0]] = source.placements[axes[0]]
        is_new = tuple(placements) != source.placements
        return target._replace(placements=tuple(placements)) if is_new else None


def _carried(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor.resolve_neg()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.view(dtype)


def backend_of(group: Any, device: torch.device) -> str:
    by_device = dict(part.split(":") for part in dist.get_backend_config(group).split(","))
    return str(by_device.get(device.type) or by_device.get("cpu"))


@functools.cache
def _hosts(ranks: tuple[int, ...], seconds: float) -> list[int]:
    """Collective the first time."""
    store = dist.PrefixStore("dtensor/host", _private.default_store())
    store.set(str(dist.get_rank()), socket.gethostname())
    numbers: dict[bytes, int] = {}
    hosts = []
    for rank in ranks:
        if (name := _worlds.wait_for(store, str(rank), seconds)) is None:
            raise DeadlineError(
                f"rank {dist.get_rank()} waited {seconds:g} s for rank {rank} to redistribute;"
                " every rank of both meshes must make the call"
            )
        hosts.append(numbers.setdefault(name, len(numbers)))
    return hosts


class Batch:
    """Only the ranks of its layouts take part. `mesh` is the one that they are all on, if any."""

    def __init__(self, moves: Sequence[Move], mesh: Any, device: torch.device, memory: int) -> None:
        self._moves = moves
        self._carried = [move.carried() for move in moves]
        self._device, self._memory = device, memory
        self.ranks = tuple(
            sorted({rank for move in moves for rank in move.source.ranks + move.target.ranks})
        )
        numbers = {rank: number for number, rank in enumerate(self.ranks)}
        self._rank = numbers.get(dist.get_rank())
        self.has_this_rank = self._rank is not None
        self._bound = [
            (move.source.bound(move.shape, numbers), move.target.bound(move.shape, numbers))
            for move in self._carried
        ]
        self._shapes = [
            [
                self._local_shape(layout, side, move)
                for layout, side in zip(pair, move[2:], strict=True)
            ]
            for pair, move in zip(self._bound, moves, strict=True)
        ]
        self._plans = self._plan([])
        self.is_identity = all(plan.is_identity() for plan in self._plans)
        self.is_local = self.is_identity or (len(moves) == 1 and self._plans[0].is_local())
        self.digest = zlib.crc32(repr((list(moves), memory)).encode()) >> 1
        self._groups = (
            [weakref.ref(group) for group in mesh.get_all_groups()]
            if mesh is not None and self._rank is not None
            else []
        )
        self.backend = backend_of(self._group(), device)
        self._messages: MessagePlan | None = None
        # A slice and then a native all-reduce is quicker than the same bytes as messages.
        self._steps: tuple[Batch, Batch] | None = None
        middle = moves[0].before_all_reduce() if len(moves) == 1 else None
        if middle is not None and self.backend != NAME and self._carried[0] == moves[0]:
            first = Batch([moves[0]._replace(target=middle)], mesh, device, memory)
            if first.is_local and not self.is_local:
                self._steps = first, Batch([moves[0]._replace(source=middle)], mesh, device, memory)

    def _local_shape(
        self, layout: _native.Layout, side: MeshLayout, move: Move
    ) -> tuple[int, ...] | None:
        if self._rank is None or dist.get_rank() not in side.ranks:
            return None
        return layout.local_shape(self._rank)[: len(move.shape)]

    def _plan(self, hosts: Sequence[int]) -> list[_native.Plan]:
        planner = _native.Planner(hosts, self._memory, len(self._moves))
        return [
            planner.plan(DTYPES[move.dtype], *pair)
            for move, pair in zip(self._carried, self._bound, strict=True)
        ]

    def _group(self) -> Any:
        return self._groups[0]() if len(self._groups) == 1 else dist.group.WORLD

    def messages(self) -> MessagePlan:
        """Collective the first time, unless the batch is local."""
        if self._messages is None:
            group = self._group()
            hosts = [] if self.is_local else _hosts(self.ranks, _worlds.timeout_of(group))
            plans = self._plan(hosts) if any(hosts) else self._plans
            # Ranks that make different calls then never take each other's messages.
            wire = Wire(
                group,
                self.ranks,
                "gloo" if self.is_local else self.backend,
                self._device,
                self.digest,
            )
            groups = [] if self.is_local else [*(each() for each in self._groups), dist.group.WORLD]
            is_ascending = self._moves[0].source.ranks == self.ranks
            self._messages = MessagePlan(
                plans, self._carried[0].dtype, wire, groups, self._memory, is_ascending
            )
        return self._messages

    @functools.cached_property
    def is_one_collective(self) -> bool:
        """On every rank. With uneven shards, it could be one on only some rows of the mesh."""
        ranks = range(len(self.ranks))
        is_even = all(len(set(map(side.local_shape, ranks))) == 1 for side in self._bound[0])
        return is_even and self.messages().collective is not None

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs, outputs, results = [], [], []
        for tensor, move, carried, (held, wanted) in zip(
            tensors, self._moves, self._carried, self._shapes, strict=True
        ):
            if held is not None and (tensor.shape != held or tensor.dtype != move.dtype):
                raise InvalidInputError(
                    f"rank {dist.get_rank()} holds"
                    f" {tensor.dtype}{list(tensor.shape)} of a tensor of shape"
                    f" {list(move.shape)}, where its placements give {move.dtype}{list(held)}; give"
                    " DTensor.from_local the shape, and shards as torch.chunk cuts them"
                )
            results.append(
                torch.empty(
                    (0,) if wanted is None else wanted, dtype=move.dtype, device=self._device
                )
            )
            nothing = (
                None
                if held is not None and wanted is not None
                else results[-1].new_empty(0, dtype=carried.dtype)
            )
            inputs.append(nothing if held is None else _carried(tensor, carried.dtype))
            outputs.append(nothing if wanted is None else _carried(results[-1], carried.dtype))
        if self._rank is None:
            return results
        if self.backend == NAME and not self.is_local:
            self._run_in_engine(inputs, outputs)
        else:
            with torch.no_grad():
                self._run_as_messages(inputs, outputs)
        return results

    def _run_as_messages(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if self._steps is None or self._steps[1].messages().collective is None:
            return self.messages().run(inputs, outputs)
        self._steps[0].messages().run(inputs, outputs)
        self._steps[1].messages().run(outputs, outputs)

    def _run_in_engine(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        # A world of its own, so that the order of the groups' other calls doesn't matter.
        key = self.ranks, self._memory
        if (world := _worlds.for_moves.get(key)) is None:
            seconds = _worlds.timeout_of(self._group())
            world = _worlds.for_moves[key] = _worlds.join_ranks(
                self.ranks, f"moves/{self._memory}", seconds, self._memory
            )
        try:
            _native.redistribute(world, self._plans, inputs, outputs)
        except Error as error:
            raise backend_error(error, self.ranks) from None

    def check_agreement(self, names: Sequence[str] = ()) -> None:
        """Collective. For calls whose arguments easily differ between ranks."""
        if self._rank is None or len(self.ranks) == 1:
            return
        own = torch.tensor([zlib.crc32(repr(names).encode(), self.digest)], device=self._device)
        digests = _gathering(self.ranks, self._device).run([own])[0].tolist()
        for rank, digest in zip(self.ranks, digests, strict=True):
            if digest != digests[0]:
                raise InvalidInputError(
                    f"rank {self.ranks[0]} and rank {rank} ask for different moves;"
                    " give every rank the same names, shapes, dtypes, meshes and placements,"
                    " also for tensors that it holds nothing of"
                )


@functools.lru_cache(maxsize=64)
def _gathering(ranks: tuple[int, ...], device: torch.device) -> Batch:
    source, target = (
        MeshLayout(ranks, (len(ranks),), (placement,), (0,)) for placement in ("S(0)", "R")
    )
    return Batch(
        [Move((len(ranks),), torch.int64, source, target)], None, device, _worlds.DEFAULT_MEMORY
    )


@functools.lru_cache(maxsize=2048)
def _batch(
    specs: tuple[tuple[_private.Spec, _private.Spec], ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    memory: int,
) -> Batch:
    moves = [
        Move(tuple(source.shape), dtype, layout_of(source), layout_of(target))
        for (source, target), dtype in zip(specs, dtypes, strict=True)
    ]
    meshes = {spec.mesh for pair in specs for spec in pair}
    return Batch(moves, meshes.pop() if len(meshes) == 1 else None, device, memory)


_job: weakref.ref[Any] | None = None


def batch_for(
    specs: tuple[tuple[_private.Spec, _private.Spec], ...], tensors: Sequence[Tensor], memory: int
) -> Batch:
    """`specs` has each local tensor's source and target."""
    global _job
    if _job is None or _job() is not dist.group.WORLD:
        # Meshes compare equal across init_process_group, but their groups have gone.
        for cached in (_batch, _gathering, _hosts):
            cached.cache_clear()
        _job = weakref.ref(dist.group.WORLD)
    return _batch(specs, tuple([tensor.dtype for tensor in tensors]), tensors[0].device, memory)
