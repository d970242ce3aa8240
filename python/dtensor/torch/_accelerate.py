"""Puts the planner behind PyTorch's own redistributions."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch

from dtensor._arguments import Size
from dtensor._errors import InvalidInputError
from dtensor.torch import _private, _worlds
from dtensor.torch._backend import NAME
from dtensor.torch._moves import Batch, batch_for

_BACKENDS = {NAME, "gloo", "nccl"}


def _batch_if_better(
    local: Any, source: _private.Spec, target: _private.Spec, is_async: bool, memory: int
) -> Batch | None:
    """None where PyTorch should do it. That depends only on what is the same on all ranks."""
    if source.mesh != target.mesh or source.tensor_meta is None or local.is_meta:
        return None
    for before, after in zip(source.placements, target.placements, strict=True):
        # PyTorch shares a value among new addends in its own way, which programs may rely on.
        if after.is_partial() and after != before:
            return None
    try:
        batch = batch_for(((source, target),), [local], memory)
    except InvalidInputError:
        return None
    if batch.is_local or batch.backend not in _BACKENDS or not batch.has_this_rank:
        return None
    # PyTorch makes the same call, and overlaps it with what follows.
    if is_async and batch.backend != NAME and batch.is_one_collective:
        return None
    return batch


def _with_planner(original: Callable[..., Any], memory: int) -> Callable[..., Any]:
    @functools.wraps(original)
    def redistribute_local_tensor(
        local_tensor: Any, current_spec: _private.Spec, target_spec: _private.Spec, **options: Any
    ) -> Any:
        if not _private.is_transformed() and not (
            local_tensor.requires_grad and torch.is_grad_enabled()
        ):
            local = _private.arrived(local_tensor)
            if type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout is torch.strided:
                batch = _batch_if_better(
                    local, current_spec, target_spec, options.get("async_op", False), memory
                )
                if batch is not None:
                    return batch.run([local])[0]
        return original(local_tensor, current_spec, target_spec, **options)

    return redistribute_local_tensor


class Acceleration:
    """What `accelerate` has done. As a context manager, it undoes that at the end."""

    def __init__(self, memory: int) -> None:
        self._modules = _private.hook_users()
        self._original = _private.hook_in(self._modules)
        _private.replace_hook(self._modules, _with_planner(self._original, memory))

    def undo(self) -> None:
        """Gives PyTorch its own function back. Every rank calls it at the same point."""
        global _current
        if _current is self:
            _private.replace_hook(self._modules, self._original)
            _current = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


_current: Acceleration | None = None


def accelerate(*, memory: Size | None = None) -> Acceleration:
    """Makes PyTorch's redistributions, the implicit ones too, use the planner. Every rank calls it.

    A second call replaces the first. It raises dtensor.Error on a PyTorch that it doesn't know.
    """
    global _current
    budget = _worlds.budget(memory)
    if _current is not None:
        _current.undo()
    _current = Acceleration(budget)
    return _current
