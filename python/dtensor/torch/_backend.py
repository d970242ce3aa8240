"""The backend "dtensor": a native world for each process group."""

import contextlib
import os
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dtensor._errors import Error, InvalidInputError
from dtensor.torch import _group_methods, _private, _worlds
from dtensor.torch._collectives import Collectives, usable
from dtensor.torch._point_to_point import PointToPoint, Transfer
from dtensor.torch._work import Pending, Work, backend_error

NAME = "dtensor"
_LONGEST_LINGER_SECONDS = 10
_SUMMED = {torch.float32, torch.bfloat16, torch.float16, torch.float64}


class _Group(Collectives):
    """What the two forms below share."""

    supports_coalescing = False
    supports_splitting = False

    def _join(self, given: Any) -> None:
        self._rank, self._size = given.group_rank, given.group_size
        self._key = given.group_id if given.global_ranks_in_group else ""
        self._store = given.store
        self.timeout = given.timeout.total_seconds()
        ranks = list(given.global_ranks_in_group) or list(range(self._size))
        try:
            self._world = _worlds.join(
                self._store,
                self._rank,
                self._size,
                self.timeout,
                check=lambda: _worlds.check_present(ranks if self._key else ()),
            )
        except Error as error:
            raise backend_error(error, ranks) from None
        self.has_gone = self._world.has_gone
        self._pending = Pending(ranks)
        self._finished = Work(self._pending, [])
        self._post = PointToPoint(self._store, self._rank, ranks, self.timeout, self.has_gone)
        _worlds.backends[self._key] = self
        _worlds.before_exit(self._close)

    def sum_now(self, tensor: torch.Tensor) -> bool:
        """False if the tensor needs more than the engine does by itself."""
        try:
            return self._world.sum_if_plain(tensor)
        except Error as error:
            raise backend_error(error, self._pending.ranks) from None

    def allocate(self, size: int) -> torch.Tensor:
        return torch.from_dlpack(self._world.allocate(size))

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        """PyTorch's debug mode compares these. The engine compares the calls themselves."""
        return 0

    def _set_sequence_number_for_group(self) -> None:
        pass

    def _transferred(self, tensors: list[torch.Tensor], peer: int | None) -> torch.Tensor:
        if self._post.is_closed:
            raise dist.DistBackendError("dtensor: the process group has been destroyed")
        if len(tensors) != 1 or not (peer is None or 0 <= peer < self._size):
            raise InvalidInputError(f"give one tensor, and one of the group's {self._size} ranks")
        return usable(tensors[0])

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int) -> Transfer:
        return self._post.send(self._transferred(tensors, peer), peer, tag)

    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int) -> Transfer:
        return self._post.receive(self._transferred(tensors, peer), peer, tag)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> Transfer:
        return self._post.receive(self._transferred(tensors, None), None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._world.set_timeout(timeout.total_seconds())
        self.timeout = self._post.timeout = timeout.total_seconds()
        for (ranks, _), world in list(_worlds.for_moves.items()):
            if not self._key or set(ranks) == set(self._pending.ranks):
                world.set_timeout(self.timeout)

    def abort(self) -> None:
        self._world.poison("it aborted the process group")
        self._close()

    def shutdown(self) -> None:
        self._pending.wait()
        self._post.flush()
        self._close()

    def _close(self) -> None:
        if self._post.is_closed:
            return
        if _worlds.backends.get(self._key) is self:
            del _worlds.backends[self._key]
        _group_methods.disown(self)
        self._post.close()
        _worlds.close([self._world])
        self._pending.stop()
        if not self._key:
            _worlds.close_moves()
            self._keep_store_for_others()
        self._store = self._post.store = None

    def _keep_store_for_others(self) -> None:
        """Rank 0 may serve the store, where others may yet meet for their first send."""
        is_served = isinstance(_private.innermost_store(self._store), dist.TCPStore)
        if not is_served or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return
        deadline = time.monotonic() + min(self.timeout, _LONGEST_LINGER_SECONDS)
        with contextlib.suppress(dist.DistError):
            left = self._store.add("left", 1)
            while self._rank == 0 and left % self._size and time.monotonic() < deadline:
                time.sleep(0.002)
                left = self._store.add("left", 0)


class Backend(_Group, _private.Backend):  # type: ignore[misc]
    def __init__(self, given: Any) -> None:
        _private.Backend.__init__(self, given.group_rank, given.group_size)
        self._join(given)
        _group_methods.adopt(given.process_group, self)

    @property
    def options(self) -> Any:
        return _private.Backend.Options(NAME, timedelta(seconds=self.timeout))


class ProcessGroup(_Group, dist.ProcessGroup):  # type: ignore[misc]
    """For a PyTorch that has no backends in Python. It stands in for the group and its backend."""

    _device_types = (torch.device("cpu"),)

    def __init__(self, given: Any) -> None:
        dist.ProcessGroup.__init__(self, given.group_rank, given.group_size)
        self._name = self._description = ""
        self._join(given)

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def all_reduce(tensor: torch.Tensor, *, group: Any = None) -> None:
    """Sums in place, as torch.distributed.all_reduce, with less on the way to this backend."""
    backend = _worlds.backend_of(group)
    is_ordinary = (
        backend is not None
        and type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.dtype in _SUMMED
        and tensor.layout is torch.strided
    )
    if not is_ordinary or torch.compiler.is_compiling() or not backend.sum_now(tensor):
        dist.all_reduce(tensor, group=group)


def empty(
    shape: Sequence[int], dtype: torch.dtype | None = None, *, group: Any = None
) -> torch.Tensor:
    """An uninitialised CPU tensor that the group's collectives copy once, and not twice.

    It lies in memory that the group's ranks on this host share. On another backend it is ordinary.
    """
    backend = _worlds.backend_of(group)
    outline = torch.empty(shape, dtype=dtype, device="meta")
    if backend is None or outline.nbytes == 0:
        return torch.empty_like(outline, device="cpu")
    memory: torch.Tensor = backend.allocate(outline.nbytes)
    return memory.view(outline.dtype).view(outline.shape).detach()


def _create(given: Any, options: object) -> _Group:
    return Backend(given) if _private.HAS_PYTHON_BACKENDS else ProcessGroup(given)


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
