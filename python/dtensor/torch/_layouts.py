"""PyTorch's meshes, placements and dtypes in dtensor's terms."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial, Shard

from dtensor import _native
from dtensor._errors import InvalidInputError
from dtensor.torch import _private

DTYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
}
INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_REDUCTIONS = {"sum": "P", "avg": "P(avg)", "max": "P(max)", "min": "P(min)", "product": "P(prod)"}


def as_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    # A dim of one may have any stride.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


class MeshLayout(NamedTuple):
    """Plain data, which ranks can compare. A shard with sections is its dim and their sizes."""

    ranks: tuple[int, ...]
    mesh_shape: tuple[int, ...]
    placements: tuple[str | tuple[int, tuple[int, ...]], ...]
    order: tuple[int, ...]

    @staticmethod
    def whole_on(rank: int) -> "MeshLayout":
        return MeshLayout((rank,), (1,), ("R",), (0,))

    def is_partial(self) -> bool:
        return any(str(placement).startswith("P") for placement in self.placements)

    def bound(self, shape: tuple[int, ...], numbers: Mapping[int, int]) -> _native.Layout:
        """`numbers` has the world's number for each global rank."""
        names = [f"dim{axis}" for axis in range(len(self.mesh_shape))]
        layout = {
            "mesh": {
                "names": names,
                "shape": self.mesh_shape,
                "ranks": [numbers[rank] for rank in self.ranks],
            },
            "placements": [
                each if isinstance(each, str) else {"shard": each[0], "sections": each[1]}
                for each in self.placements
            ],
            "order": [names[axis] for axis in self.order],
        }
        return _native.Layout.parse(json.dumps(layout), shape)


def is_plain_partial(placement: Any) -> bool:
    """Others, like the partial norm, are reduced by code of their own."""
    return type(placement) is Partial and placement.reduce_op in _REDUCTIONS


def _order_of_strides(
    dims: list[int | None], factors: list[int], sizes: tuple[int, ...]
) -> list[int] | None:
    """FSDP2 says that other axes cut a dim before its own by striding over their shards."""
    order: list[int] = []
    for dim in dict.fromkeys(dim for dim in dims if dim is not None):
        cuts: list[int] = []
        for axis in reversed([axis for axis, own in enumerate(dims) if own == dim]):
            before, shards = 0, 1
            while shards < factors[axis] and before < len(cuts):
                shards *= sizes[cuts[before]]
                before += 1
            if shards != factors[axis]:
                return None
            cuts.insert(before, axis)
        order += cuts
    return order


@functools.lru_cache(maxsize=256)
def _ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(mesh.mesh.flatten().tolist())


def layout_of(spec: _private.Spec) -> MeshLayout:
    shape, sizes = tuple(spec.shape), tuple(spec.mesh.shape)
    dims: list[int | None] = []
    factors = []
    placements: list[str | tuple[int, tuple[int, ...]]] = []
    for placement in spec.placements:
        factor = _private.split_factor(placement)
        is_shard = factor is not None or type(placement) is Shard
        if is_shard and not -len(shape) <= placement.dim < len(shape):
            raise InvalidInputError(f"{placement!r} doesn't fit a tensor of shape {list(shape)}")
        dims.append(placement.dim % len(shape) if is_shard else None)
        factors.append(factor or 1)
        if is_shard or placement.is_replicate():
            placements.append(f"S({dims[-1]})" if is_shard else "R")
        elif is_plain_partial(placement):
            placements.append(_REDUCTIONS[placement.reduce_op])
        else:
            raise InvalidInputError(f"dtensor has no placement like {placement!r}")

    order: list[int] | None = _private.shard_order(spec)
    if max(factors) > 1:
        order = (
            _order_of_strides(dims, factors, sizes) if _private.strides_mean_order(spec) else None
        )
    if order is None:
        order = []
        lengths = list(shape)
        for axis, dim in enumerate(dims):
            if dim is None:
                continue
            if factors[axis] > 1 and lengths[dim] > 0:
                step = -(-lengths[dim] // factors[axis])
                placements[axis] = (
                    dim,
                    tuple(min(step, lengths[dim] - at) for at in range(0, lengths[dim], step)),
                )
            lengths[dim] //= sizes[axis]
    order += [axis for axis in range(len(sizes)) if axis not in order]
    return MeshLayout(_ranks_of(spec.mesh), sizes, tuple(placements), tuple(order))
