"""Joins native worlds at PyTorch's store, and ends them."""

import atexit
import os
import re
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from dtensor import _native
from dtensor._arguments import Size, bytes_of
from dtensor._errors import Error, InvalidInputError
from dtensor.torch import _private

DEFAULT_MEMORY = 256 << 20
_SMALLEST_MEMORY = 1 << 10
# Addresses, not memory. It holds copies of inputs that overlap their outputs.
ARENA_BYTES = 64 << 30
# What a closing world gives its pending calls, and other hosts' goodbyes.
CLOSING_SECONDS = 2.0

# The backends of this process by the names of their groups, with the default group's under "".
backends: dict[str, Any] = {}
# The worlds that redistributions run on, by their ranks and memory budgets.
for_moves: dict[tuple[tuple[int, ...], int], _native.World] = {}
_open: weakref.WeakSet[_native.World] = weakref.WeakSet()
_before_exit: list[weakref.WeakMethod[Callable[[], None]]] = []


class _Store:
    """It polls, since a wait would block the store for other threads, and Ctrl-C."""

    def __init__(self, store: Any, check: Callable[[], None]) -> None:
        self._store = store
        self._check = check

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str, seconds: float) -> bytes | None:
        deadline = time.monotonic() + seconds
        nap = 1e-4
        while not self._store.check([key]):
            try:
                self._check()
            except Error:
                if self._store.check([key]):
                    break
                raise
            if time.monotonic() >= deadline:
                return None
            time.sleep(nap)
            nap = min(1.5 * nap, 0.02)
        return bytes(self._store.get(key))

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))


def budget(memory: Size | None) -> int:
    size = DEFAULT_MEMORY if memory is None else bytes_of(memory)
    if size < _SMALLEST_MEMORY:
        raise InvalidInputError(f"memory is {size} bytes; give at least {_SMALLEST_MEMORY}")
    return size


def wait_for(store: Any, key: str, seconds: float) -> bytes | None:
    return _Store(store, lambda: None).get(key, seconds)


def join(
    store: Any,
    rank: int,
    size: int,
    seconds: float,
    *,
    check: Callable[[], None] = lambda: None,
    arena_bytes: int = ARENA_BYTES,
    memory: int = DEFAULT_MEMORY,
) -> _native.World:
    """`check` may raise, to give up waiting for the others."""
    world = _native.World.join(rank, size, _Store(store, check), seconds, arena_bytes, memory)
    _open.add(world)
    return world


def join_ranks(
    ranks: Sequence[int], purpose: str, seconds: float, memory: int = DEFAULT_MEMORY
) -> _native.World:
    """A world of these global ranks, numbered in this order. No other rank takes part."""
    store = dist.PrefixStore(f"dtensor/{purpose}/{hash(tuple(ranks))}", _private.default_store())
    try:
        return join(
            store,
            ranks.index(dist.get_rank()),
            len(ranks),
            seconds,
            check=lambda: check_present(ranks),
            memory=memory,
        )
    except Error as error:
        raise renumbered(error, ranks) from None


def check_present(ranks: Sequence[int]) -> None:
    """Raises if one of these is known to have gone, which it names by its place in the list."""
    default = backends.get("")
    for place, rank in enumerate(ranks):
        if default is not None and default.has_gone(rank):
            raise Error(f"rank {place} has died, or has finished without making this call")


def backend_of(group: Any) -> Any:
    """None unless the group is on this backend."""
    is_default = group is None or group is dist.group.WORLD
    return backends.get("" if is_default else getattr(group, "group_name", "none"))


def timeout_of(group: Any) -> float:
    own = backend_of(group)
    return float(own.timeout if own is not None else _private.timeout_of(group).total_seconds())


def renumbered(error: Error, ranks: Sequence[int]) -> Error:
    """The same error, with the global ranks in place of a world's own numbers."""

    def numbers(match: re.Match[str]) -> str:
        places = [int(place) for place in match[2].split(",")]
        if max(places) >= len(ranks):
            return match[0]
        return match[1] + ",".join(str(ranks[place]) for place in places)

    text = re.sub(r"call JoinWorld.*", "make this call", str(error))
    return type(error)(re.sub(r"(?<!local )\b(ranks? )(\d+(?:,\d+)*)", numbers, text))


def close(worlds: Sequence[_native.World]) -> None:
    _native.close_worlds(worlds, CLOSING_SECONDS)


def close_moves() -> None:
    close(list(for_moves.values()))
    for_moves.clear()


def before_exit(method: Callable[[], None]) -> None:
    """Calls it once the worlds are closed, if its object still exists."""
    _before_exit[:] = [each for each in _before_exit if each() is not None]
    _before_exit.append(weakref.WeakMethod(method))


@atexit.register
def _close_all() -> None:
    close(list(_open))
    for reference in reversed(_before_exit):
        if (method := reference()) is not None:
            method()


def _forget_all() -> None:
    _open.clear()
    _before_exit.clear()


os.register_at_fork(after_in_child=_forget_all)
