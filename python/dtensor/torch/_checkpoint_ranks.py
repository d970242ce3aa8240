"""What saving, loading and weight sync share: a world, and the ranks' tensors in its terms."""

import io
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from dtensor import _native
from dtensor._errors import Error, InvalidInputError
from dtensor.torch import _private, _worlds
from dtensor.torch._layouts import DTYPES, INTEGERS_BY_SIZE, MeshLayout, layout_of

Value = TypeVar("Value")

# Those that the engine carries as integers of their width.
CARRIED_TYPES = {
    getattr(torch, name): stored
    for name, stored in {
        "uint16": "u16",
        "uint32": "u32",
        "uint64": "u64",
        "complex64": "c64",
        "float8_e8m0fnu": "e8m0",
        "float8_e4m3fnuz": "e4m3fnuz",
        "float8_e5m2fnuz": "e5m2fnuz",
        "float4_e2m1fn_x2": "e2m1x2",
    }.items()
}
STORED_TYPES = DTYPES | CARRIED_TYPES


# So that a rank that has given up on one call never joins a slower rank's with its next.
_calls: Counter[tuple[int, ...]] = Counter()


class Held(NamedTuple):
    """A tensor, as one rank describes it to the others."""

    shape: tuple[int, ...]
    stored_type: str
    layout: MeshLayout


class Ranks:
    """Those of `group`, or without torch.distributed this process alone."""

    def __init__(self, group: Any) -> None:
        self.own, self.ranks = 0, [0]
        if not dist.is_initialized():
            self.world = _worlds.join(None, 0, 1, 1)
        else:
            group = dist.group.WORLD if group is None else group
            if dist.get_rank(group) < 0:
                raise InvalidInputError(
                    "this rank is not in the group; only its ranks make the call"
                )
            self.own, self.ranks = dist.get_rank(), dist.get_process_group_ranks(group)
            _calls[tuple(self.ranks)] += 1
            purpose = f"checkpoint/{_calls[tuple(self.ranks)]}"
            self.world = _worlds.join_ranks(self.ranks, purpose, _worlds.timeout_of(group))
        self.numbers = {rank: number for number, rank in enumerate(self.ranks)}

    @contextmanager
    def together(self) -> Iterator[None]:
        """A failure in here is raised on all ranks, and ends the world."""
        try:
            yield
        except BaseException as error:
            self.world.poison(str(error) or type(error).__name__)
            _worlds.close([self.world])
            raise

    @contextmanager
    def in_engine(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise _worlds.renumbered(error, self.ranks) from None

    def gather(self, own: Value) -> list[Value]:
        data = torch.frombuffer(bytearray(pickle.dumps(own)), dtype=torch.uint8)
        sizes = torch.empty(len(self.ranks), dtype=torch.int64, device="cpu")
        with self.in_engine():
            self.world.all_gather(sizes, torch.tensor([len(data)], device="cpu"), False)
            buffers = [bytearray(size) for size in sizes.tolist()]
            views = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers]
            self.world.all_to_all(views, [data] * len(views), False)
        return [_PlainUnpickler(io.BytesIO(buffer)).load() for buffer in buffers]

    def describe(self, name: str, tensor: Any) -> Held:
        local = (
            _private.local_of(tensor) if isinstance(tensor, DTensor) else _private.arrived(tensor)
        )
        if (
            type(local) not in (torch.Tensor, torch.nn.Parameter)
            or local.layout is not torch.strided
            or local.is_meta
        ):
            kind = (
                "on the meta device; call to_empty first"
                if type(local) in (torch.Tensor, torch.nn.Parameter) and local.is_meta
                else "neither a dense tensor nor a DTensor of one"
            )
            raise InvalidInputError(f"{name!r} is {kind}")
        if tensor.dtype not in STORED_TYPES:
            raise InvalidInputError(f"{name!r} is {tensor.dtype}, which dtensor can't carry")
        layout = (
            layout_of(_private.spec_of(tensor))
            if isinstance(tensor, DTensor)
            else MeshLayout.whole_on(self.own)
        )
        if not self.numbers.keys() >= set(layout.ranks):
            raise InvalidInputError(f"the mesh of {name!r} has ranks outside the group")
        return Held(tuple(tensor.shape), STORED_TYPES[tensor.dtype], layout)

    def with_replicas(self, own: Mapping[str, Held]) -> tuple[dict[str, Held], list[str]]:
        """Collective. Joins each tensor's copies on different meshes into one layout.

        Returns those, and the names that ranks hold in ways that can't be joined.
        """
        kinds: dict[str, dict[Held, None]] = {}
        for described in self.gather(dict(own)):
            for name, held in described.items():
                kinds.setdefault(name, {})[held] = None
        joined, unlike = {}, []
        for name, copies in kinds.items():
            first, *others = copies
            ranks = tuple(rank for each in copies for rank in each.layout.ranks)
            if len(set(ranks)) < len(ranks) or any(
                (*each[:2], each.layout[1:]) != (*first[:2], first.layout[1:]) for each in others
            ):
                unlike.append(name)
            elif others:
                _, sizes, placements, order = first.layout
                layout = MeshLayout(
                    ranks,
                    (len(copies), *sizes),
                    ("R", *placements),
                    (0, *(axis + 1 for axis in order)),
                )
                joined[name] = first._replace(layout=layout)
        return {name: joined.get(name, held) for name, held in own.items()}, unlike

    def laid_out(
        self, held: Mapping[str, Held], locals_: Mapping[str, Any]
    ) -> list[tuple[str, Any, _native.Layout]]:
        bound = {each: each.layout.bound(each.shape, self.numbers) for each in set(held.values())}
        return [(name, as_carried(local), bound[held[name]]) for name, local in locals_.items()]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return {"Held": Held, "MeshLayout": MeshLayout}[name]


def as_carried(local: torch.Tensor) -> torch.Tensor:
    return local if local.dtype in DTYPES else local.view(INTEGERS_BY_SIZE[local.itemsize])


def local_part(tensor: Any) -> Any:
    return (
        _private.local_of(tensor) if isinstance(tensor, DTensor) else _private.arrived(tensor)
    ).detach()
