"""Layouts and plans, which need no ranks."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from dtensor import _native
from dtensor._arguments import LayoutLike, Size, bytes_of, text_of
from dtensor._errors import InvalidInputError


class Layout:
    """Who holds what of a tensor of one shape. It prints as a grid, and a notebook draws it."""

    def __init__(self, native: _native.Layout, shape: tuple[int, ...]) -> None:
        self._native = native
        self.shape = shape

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._native.ranks()

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return self._native.local_shape(rank)

    def pieces(self, rank: int) -> list[tuple[slice, ...]]:
        """The boxes of the whole tensor that `rank` holds, each as an index."""
        return [
            tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
            for offsets, sizes in self._native.pieces(rank)
        ]

    def to_json(self) -> str:
        return self._native.json()

    def to_svg(self) -> str:
        return self._native.svg("x".join(map(str, self.shape)))

    _repr_svg_ = to_svg

    def __repr__(self) -> str:
        return f"{self.shape} on {self._native.text()}\n\n{self._native.grid().rstrip()}"


class Plan:
    """How one layout becomes another. It prints as its steps, and a notebook draws it."""

    def __init__(self, native: _native.ReportedPlan) -> None:
        self._native = native

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The plan file's summary: `bytes_received`, `lower_bound` and so on."""
        return dict(json.loads(self.to_json())["summary"])

    def to_json(self, *, transfers: bool = False) -> str:
        """The plan file. With `transfers`, it has all that another tool needs to carry it out."""
        return self._native.json(transfers)

    def to_svg(self) -> str:
        return self._native.svg()

    def _repr_svg_(self) -> str | None:
        # A notebook shows the text of a plan with too many ranks to draw.
        try:
            return self.to_svg()
        except InvalidInputError:
            return None

    def __repr__(self) -> str:
        return self._native.text().rstrip()


def layout(shape: Sequence[int], layout: LayoutLike) -> Layout:
    """Applies a layout, like "dp=2,tp=4:S(0),R", to a shape."""
    return Layout(_native.Layout.choose(text_of(layout), shape), tuple(shape))


def plan(
    shape: Sequence[int],
    dtype: object,
    source: LayoutLike,
    target: LayoutLike,
    *,
    ranks_per_host: int | None = None,
    memory: Size | None = None,
) -> Plan:
    """Plans a move with the fewest bytes. `dtype` is like "bf16", or PyTorch's or NumPy's."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    budget = None if memory is None else bytes_of(memory)
    return Plan(
        _native.ReportedPlan.create(
            shape, name, text_of(source), text_of(target), ranks_per_host, budget
        )
    )
