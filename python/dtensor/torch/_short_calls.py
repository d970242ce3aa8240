"""The usual collectives, which block and have plain tensors, taken straight to the engine.

For a small tensor, PyTorch's dispatcher and our own bookkeeping each take longer than the call.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from dtensor import _native
from dtensor._errors import Error
from dtensor.torch._layouts import DTYPES
from dtensor.torch._work import Pending, Work, backend_error

Tensor: TypeAlias = Any

_OPS = dist.ReduceOp.RedOpType
REDUCTIONS = {
    _OPS.SUM: "sum",
    _OPS.AVG: "avg",
    _OPS.PRODUCT: "prod",
    _OPS.MIN: "min",
    _OPS.MAX: "max",
}
# An enum is slow to hash.
_BY_NUMBER = {op.value: name for op, name in REDUCTIONS.items()}
_NO_TIMEOUT = timedelta()


def is_plain(tensor: Tensor) -> bool:
    """Whether the engine can take it as it is."""
    return bool(
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )


def _blocks(options: Any) -> bool:
    return not getattr(options, "asyncOp", True) and options.timeout <= _NO_TIMEOUT


class ShortCalls:
    """Each returns None, having done nothing, unless its call is of the usual kind."""

    _world: _native.World
    _pending: Pending
    _finished: Work
    _size: int

    def _call(self, method: Callable[..., object], *arguments: object) -> Work:
        try:
            method(*arguments, False)
        except Error as error:
            raise backend_error(error, self._pending.ranks) from None
        return self._finished

    def _are_parts(self, whole: Tensor, part: Tensor, count: int) -> bool:
        return (
            is_plain(whole)
            and is_plain(part)
            and whole.dtype is part.dtype
            and whole.numel() == count * part.numel()
        )

    def _short_allreduce(self, tensors: Any, opts: Any) -> Work | None:
        if not (_blocks(opts) and len(tensors) == 1 and is_plain(tensors[0])):
            return None
        name = _BY_NUMBER.get(opts.reduceOp.op.value)
        return self._call(self._world.all_reduce, tensors[0], name) if name else None

    def _short_all_gather(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        if not (_blocks(opts) and self._are_parts(output, input, self._size)):
            return None
        return self._call(self._world.all_gather, output, input)

    def _short_reduce_scatter(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        if not (_blocks(opts) and self._are_parts(input, output, self._size)):
            return None
        name = _BY_NUMBER.get(opts.reduceOp.op.value)
        return self._call(self._world.reduce_scatter, output, input, name, ()) if name else None

    def _short_all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Any, input_sizes: Any, opts: Any
    ) -> Work | None:
        if output_sizes or input_sizes or not (_blocks(opts) and self._are_parts(output, input, 1)):
            return None
        if output.shape != input.shape or not input.ndim or input.shape[0] % self._size:
            return None
        return self._call(self._world.all_to_all_single, output, input, (), ())


# By ProcessGroup's names, with the number of arguments.
BY_METHOD: dict[str, tuple[Callable[..., Work | None], int]] = {
    "allreduce": (ShortCalls._short_allreduce, 2),
    "all_gather_single": (ShortCalls._short_all_gather, 3),
    "reduce_scatter_single": (ShortCalls._short_reduce_scatter, 3),
    "all_to_all_single": (ShortCalls._short_all_to_all, 5),
}
