"""The two ends of weight sync."""

import atexit
import operator
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch

from dtensor import _native
from dtensor._arguments import (
    LayoutLike,
    PathLike,
    Size,
    TransformLike,
    optional_text,
    transforms_of,
)
from dtensor._errors import Error, InvalidInputError
from dtensor.torch import _worlds
from dtensor.torch._checkpoint_ranks import Ranks
from dtensor.torch._sync_tensors import SyncedState


def _seconds(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise InvalidInputError(f"timeout is {timeout}; give seconds, 0 or more")
    return float("inf") if timeout is None else timeout


class _Side:
    _native: _native.Publisher | _native.Subscriber

    @contextmanager
    def _starting(self, state: Mapping[str, Any], group: Any) -> Iterator[None]:
        self._ranks = Ranks(group)
        self._calls = 0
        self._is_closed = False
        with self._ranks.together():
            self._state = SyncedState(self._ranks, state)
        try:
            yield
        except BaseException:
            _worlds.close([self._ranks.world])
            raise
        _open.add(self)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        if self._is_closed:
            raise Error(f"the {type(self).__name__.lower()} is closed")
        with self._ranks.together():
            self._check_unmoved()
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    def _check_unmoved(self) -> None:
        self._state.check_unmoved()

    def close(self) -> None:
        """It is not collective. It stops a call that another thread is in."""
        self._is_closed = True
        if self._calls > 0:
            self._ranks.world.poison("it was closed")
        _worlds.close([self._ranks.world])
        self._native.close()
        _open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Publisher(_Side):
    """Offers a trainer's tensors to the subscribers of `name`, and serves them in the background.

    Every rank of `group`, by default the job, makes it and calls `publish`. It keeps references to
    the tensors: DTensors, or each rank's plain parts of a `layout`, or whole ones.

    For subscribers on other hosts, `meet` is a shared folder or "tcp://HOST:PORT". A rank keeps
    `snapshots` copies of its shard in host memory. With 0, `publish` waits for the subscribers
    instead: all that have ever pulled and still run, and at least `subscribers`.
    """

    _native: _native.Publisher

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, Any],
        *,
        layout: LayoutLike | None = None,
        config: PathLike | None = None,
        meet: PathLike | None = None,
        group: Any = None,
        snapshots: int = 2,
        subscribers: int = 1,
        memory: Size | None = None,
    ) -> None:
        with self._starting(tensors, group):
            self._waits = snapshots == 0
            self._read = None
            if not self._state.is_in_reach:
                self._read = self._state.read
                self._state.stand_in(
                    lambda local: torch.empty((), dtype=local.dtype, device="cpu").expand(
                        local.shape
                    )
                )
            self._native = _native.Publisher.create(
                self._ranks.world,
                name,
                self._state.entries(),
                os.fspath(meet or ""),
                optional_text(layout),
                optional_text(config),
                operator.index(snapshots),
                operator.index(subscribers),
                _worlds.budget(memory),
                self._read,
            )

    def publish(self, step: int, timeout: float | None = 60) -> int | None:
        """Makes the tensors' values the latest version. They may change once it returns.

        With no snapshots it waits up to `timeout` seconds, and returns how many have taken it.
        """
        if operator.index(step).bit_length() > 63:
            raise InvalidInputError(f"the step is {step}, which doesn't fit 64 bits")
        with self._calling():
            takers = self._native.publish(operator.index(step), _seconds(timeout))
        return takers if self._waits else None


class SubscriberStats(NamedTuple):
    """One rank's totals."""

    # Read in place from the publisher's snapshots.
    bytes_copied: int
    # From the publisher as messages: whole elements, or their changes.
    bytes_received: int
    # From replicas in this job.
    bytes_relayed: int


class Subscriber(_Side):
    """Fills a server's tensors from the publisher of `name`, which may start later, or again.

    Every rank of `group`, by default the job, makes it and calls `pull`. `into` has DTensors, or
    each rank's plain parts of a `layout`, or whole tensors, all as they are after `transform`.

    `memory` is what a rank may use beyond them. If what it receives fits there, it keeps its old
    version when the publisher dies. With `changes`, only what changed travels between hosts.
    """

    _native: _native.Subscriber

    def __init__(
        self,
        name: str,
        into: Mapping[str, Any],
        *,
        layout: LayoutLike | None = None,
        transform: TransformLike | None = None,
        config: PathLike | None = None,
        meet: PathLike | None = None,
        group: Any = None,
        memory: Size | None = None,
        changes: bool = True,
    ) -> None:
        with self._starting(into, group):
            self._version: int | None = None
            self._stats = SubscriberStats(0, 0, 0)
            if not self._state.is_in_reach:
                self._state.stand_in(
                    lambda local: torch.empty(
                        local.shape, dtype=local.dtype, device="cpu", pin_memory=local.is_cuda
                    )
                )
            self._native = _native.Subscriber.create(
                self._ranks.world,
                name,
                self._state.entries(),
                os.fspath(meet or ""),
                optional_text(layout),
                transforms_of(transform),
                optional_text(config),
                _worlds.budget(memory),
                changes,
            )

    def _check_unmoved(self) -> None:
        try:
            super()._check_unmoved()
        except InvalidInputError:
            self._version = None
            raise

    def pull(self, timeout: float | None = 600) -> int:
        """Waits for a version published after its own, takes the latest, and returns its step.

        TimeoutError says that none came in `timeout` seconds, and that the tensors are as they
        were. After any other error, look at `version`.
        """
        with self._calling():
            try:
                step, *stats = self._native.pull(_seconds(timeout))
            except BaseException:
                self._version = self.version
                raise
            self._version = None
            self._state.finish_writing()
            self._version, self._stats = step, SubscriberStats(*stats)
        return step

    @property
    def version(self) -> int | None:
        """The step that the tensors hold, or None if they hold none whole."""
        if self._state.is_in_reach and self._calls > 0:
            return None if self._is_closed else self._native.version()
        return self._version

    @property
    def stats(self) -> SubscriberStats:
        """Up to the end of the last pull that succeeded."""
        return self._stats


_open: weakref.WeakSet[_Side] = weakref.WeakSet()
os.register_at_fork(after_in_child=_open.clear)


@atexit.register
def _close_all() -> None:
    for side in list(_open):
        side.close()
