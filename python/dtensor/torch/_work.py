"""The results of the backend's calls, as PyTorch's Work."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dtensor import _native
from dtensor._errors import Error
from dtensor.torch import _private, _worlds

_LONGEST_CALLBACK_SECONDS = 1


class _Latest(threading.local):
    work: Any = None
    is_in_callback = False


# The Work that the backend made last on this thread.
latest = _Latest()


def _call_back(callback: Callable[[], None]) -> None:
    latest.is_in_callback = True
    callback()


def backend_error(error: Error, ranks: Sequence[int]) -> Exception:
    """What PyTorch programs expect to catch."""
    failure: Exception = dist.DistBackendError(f"dtensor: {_worlds.renumbered(error, ranks)}")
    return failure


def seconds_in(timeout: timedelta | None) -> float | None:
    """PyTorch writes "none" as zero, or as a negative time."""
    return timeout.total_seconds() if timeout is not None and timeout > timedelta() else None


def future_of(work: Any, when_done: Callable[[Callable[[], None]], None]) -> Any:
    def outcome(_: object) -> Any:
        work.wait()
        return work.result()

    # Only a callback's exception is an error to C++ too, as in DDP.
    done: Any = torch.futures.Future()
    future = done.then(outcome)
    when_done(lambda: done.set_result(None))
    return future


class Work(_private.Work):  # type: ignore[misc]
    """A collective. `finish` makes its results from what the native calls have brought."""

    def __init__(
        self,
        pending: "Pending",
        results: list[torch.Tensor],
        calls: Sequence[_native.Call] = (),
        kept: object = None,
        finish: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self._pending = pending
        self._results = results
        self._calls = calls
        self._kept = kept
        self._finish = finish
        self._finishing = threading.Lock()
        self._future: Any = None
        self._has_succeeded = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._has_succeeded:
            return True
        if timeout and (seconds := seconds_in(timeout)):
            self._poll(seconds)
        try:
            for call in self._calls:
                call.wait()
        except Error as error:
            raise backend_error(error, self._pending.ranks) from None
        if self._finish is not None:
            with self._finishing:
                if self._finish is not None:
                    self._finish()
                self._finish = None
        self._kept = None
        self._has_succeeded = True
        self._pending.forget(self)
        return True

    def _poll(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        nap = 2e-5
        while not self._have_calls_ended():
            if time.monotonic() > deadline:
                raise dist.DistBackendError(
                    f"dtensor: timed out after {seconds:g} s; the collective goes on"
                )
            time.sleep(nap)
            nap = min(1.5 * nap, 0.005)

    def _have_calls_ended(self) -> bool:
        # They run in order.
        return not self._calls or self._calls[-1].is_done()

    def is_completed(self) -> bool:
        if not self._have_calls_ended():
            return False
        self.exception()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self._have_calls_ended():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        return self._results

    def get_future(self) -> Any:
        if self._future is None:
            self._future = future_of(self, lambda callback: self._pending.when_done(self, callback))
        return self._future


class Pending:
    """A group's unfinished collectives. It keeps their tensors, and completes their futures."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self._works: dict[Work, None] = {}
        self._lock = threading.Lock()
        self._watched: queue.SimpleQueue[tuple[Work, Callable[[], None]] | None] = (
            queue.SimpleQueue()
        )
        self._watcher: threading.Thread | None = None
        self._callbacks: list[threading.Thread] = []

    def add(self, work: Work) -> None:
        # Those that nobody waits for go here.
        for earlier in self._works.copy():
            if not earlier.is_completed():
                break
            self.forget(earlier)
        self._works[work] = None

    def forget(self, work: Work) -> None:
        self._works.pop(work, None)

    def when_done(self, work: Work, callback: Callable[[], None]) -> None:
        if latest.is_in_callback:
            with contextlib.suppress(RuntimeError):
                work.wait()
        if work.is_completed():
            return callback()
        with self._lock:
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, name="dtensor", daemon=True)
                self._watcher.start()
        self._watched.put((work, callback))

    def limit(self, work: Work, seconds: float, world: _native.World) -> None:
        """Fails the group unless `work` ends in time."""

        def give_up() -> None:
            world.poison(f"its asynchronous collective timed out after {seconds:g} s")

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        self.when_done(work, timer.cancel)

    def _watch(self) -> None:
        while (item := self._watched.get()) is not None:
            with contextlib.suppress(RuntimeError):  # The future has it.
                item[0].wait()
            # Callbacks run in order, unless one blocks: it may be waiting for a later future.
            self._callbacks = [each for each in self._callbacks if each.is_alive()]
            self._callbacks.append(
                threading.Thread(target=_call_back, args=(item[1],), daemon=True)
            )
            self._callbacks[-1].start()
            self._callbacks[-1].join(_LONGEST_CALLBACK_SECONDS)
            del item

    def wait(self) -> None:
        """Their failures stay theirs to raise."""
        for work in self._works.copy():
            with contextlib.suppress(RuntimeError):
                work.wait()

    def stop(self) -> None:
        self._watched.put(None)
        if self._watcher is not None and not latest.is_in_callback:
            self._watcher.join()
            for callback in self._callbacks:
                callback.join(_worlds.CLOSING_SECONDS)
