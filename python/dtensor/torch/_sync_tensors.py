"""A state dict as weight sync's engine sees it: one rank's parts, in host memory."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor import _native
from dtensor._arrays import Array
from dtensor._errors import InvalidInputError
from dtensor.torch import _private
from dtensor.torch._checkpoint_ranks import CARRIED_TYPES, Held, Ranks, as_carried, local_part
from dtensor.torch._state import flatten


def is_in_reach(local: torch.Tensor) -> bool:
    """Whether the engine can use its memory as it is."""
    return local.device.type == "cpu" and not local.is_conj() and not local.is_neg()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return _private.local_of(tensor) if isinstance(tensor, DTensor) else tensor


def _view_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for tensors that are the same elements."""
    local = _local(tensor)
    return local.device, local.data_ptr(), local.shape, local.stride(), local.dtype, tensor.shape


def _parameters_by_view() -> dict[object, torch.Tensor]:
    """A state dict has only aliases, which keep the old values when a model is moved or offloaded.

    So the parameters themselves are watched. Nothing leads from an alias to its parameter.
    """
    return {
        _view_of(each): each
        for each in gc.get_objects()
        if type(each) in (torch.nn.Parameter, DTensor)
        and isinstance(each, torch.nn.Parameter)
        and type(_local(each)) in (torch.Tensor, torch.nn.Parameter)
        and each.layout is torch.strided
        and not each.is_nested
    }


class SyncedState:
    def __init__(self, ranks: Ranks, state: Mapping[str, Any]) -> None:
        self._given = {name: entry.value for name, entry in flatten(state).items()}
        self._layouts: dict[str, _native.Layout] = {}
        bound: dict[Held, _native.Layout] = {}
        parameters = _parameters_by_view()
        for name, tensor in self._given.items():
            if not isinstance(tensor, torch.Tensor):
                raise InvalidInputError(f"{name!r} is not a tensor; leave it out")
            held = ranks.describe(name, tensor)
            if isinstance(tensor, DTensor):
                if held not in bound:
                    bound[held] = held.layout.bound(held.shape, ranks.numbers)
                self._layouts[name] = bound[held]
            if _local(tensor).numel() == 0:
                continue
            if _local(tensor).data_ptr() == 0:
                raise InvalidInputError(f"the memory of {name!r} has been freed")
            if not isinstance(tensor, torch.nn.Parameter):
                self._given[name] = parameters.get(_view_of(tensor), tensor)
        self._locals = {name: local_part(tensor) for name, tensor in self._given.items()}
        self._addresses = self._find_addresses()
        self.is_in_reach = all(map(is_in_reach, self._locals.values()))
        # What the engine is given: the parts themselves, or other tensors that are tied alike.
        self.on_host = self._locals

    def stand_in(self, make: Callable[[torch.Tensor], torch.Tensor]) -> None:
        made: dict[object, torch.Tensor] = {}
        self.on_host = {}
        for name, local in self._locals.items():
            view = _view_of(local)
            if view not in made:
                made[view] = make(local)
            self.on_host[name] = made[view]
        # They are looked up at each use, so the program may move its parameters.
        self._locals = {}

    def entries(self) -> list[tuple[str, Any, _native.Layout | None, str]]:
        return [
            (name, as_carried(local), self._layouts.get(name), CARRIED_TYPES.get(local.dtype, ""))
            for name, local in self.on_host.items()
        ]

    def _find_addresses(self) -> list[int]:
        return [_local(each).data_ptr() for each in self._given.values()]

    def check_unmoved(self) -> None:
        if not self.is_in_reach:
            return
        for name, then, now in zip(
            self._given, self._addresses, self._find_addresses(), strict=True
        ):
            if then != now:
                raise InvalidInputError(
                    f"{name!r} has other memory than when it was given; change tensors in place,"
                    " or close this and make another"
                )

    def read(self, name: str, to: _native.Tensor) -> None:
        local = local_part(self._given[name])
        place = torch.from_dlpack(Array(to, ""))
        if place.shape != local.shape or self.on_host[name].dtype != local.dtype:
            raise InvalidInputError(f"{name!r} has another shape or dtype than when it was given")
        place.view(local.dtype).copy_(local)

    def finish_writing(self) -> None:
        if self.is_in_reach:
            # So that autograd refuses what it saved of the old values.
            torch.autograd.graph.increment_version(list(self._locals.values()))
            return
        with torch.inference_mode():
            for name, values in self.on_host.items():
                local_part(self._given[name]).copy_(values)
