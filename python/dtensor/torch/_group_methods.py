"""Wraps ProcessGroup's collectives, for the groups whose backend is ours. Others' are as before.

PyTorch hides a Python backend's Work in one that is never completed and has no source rank, so the
wrappers return ours in its place. They also take short calls past the dispatcher.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from dtensor.torch import _private, _short_calls
from dtensor.torch._work import latest

# The backends that short calls may go straight to, by the ids of their groups.
unwatched: dict[int, Any] = {}


def _with_own_work(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    short, count = _short_calls.BY_METHOD.get(name, (None, 0))

    @functools.wraps(method)
    def call(group: Any, *arguments: Any, **options: Any) -> Any:
        if short is not None and len(arguments) == count and not options:
            backend = unwatched.get(id(group))
            if (
                backend is not None
                and not _private.is_dispatch_watched()
                and (work := short(backend, *arguments))
            ):
                return work
        latest.work = None
        holder = method(group, *arguments, **options)
        own, latest.work = latest.work, None
        return holder if holder is None or own is None else own

    return call


def _ending_short_calls(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def register(group: Any, *arguments: Any, **options: Any) -> Any:
        unwatched.pop(id(group), None)
        return method(group, *arguments, **options)

    return register


@functools.cache
def _wrap_methods() -> None:
    for name in dir(dist.ProcessGroup):
        if re.match(r"_?(all|barrier|broadcast|gather|recv|reduce|scatter|send)", name):
            setattr(dist.ProcessGroup, name, _with_own_work(name, getattr(dist.ProcessGroup, name)))
        elif re.fullmatch(r"register_(pre|post)_hook", name):
            setattr(dist.ProcessGroup, name, _ending_short_calls(getattr(dist.ProcessGroup, name)))


def adopt(group: Any, backend: Any) -> None:
    _wrap_methods()
    if not _private.checks_collectives():
        unwatched[id(group)] = backend


def disown(backend: Any) -> None:
    for key in [key for key, each in unwatched.items() if each is backend]:
        del unwatched[key]
