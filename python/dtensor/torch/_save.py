"""Saves PyTorch's state as a DCP."""

import io
import json
import logging
import os
import threading
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

import torch
from torch.distributed.tensor import DTensor

from dtensor import _native
from dtensor._arguments import PathLike
from dtensor._errors import InvalidInputError
from dtensor.torch import _worlds
from dtensor.torch._checkpoint_ranks import CARRIED_TYPES, Held, Ranks, local_part
from dtensor.torch._layouts import as_bytes
from dtensor.torch._redistribute import with_one_reduction
from dtensor.torch._state import checkpoint_entries, with_state_dicts


def _absolute(path: PathLike) -> str:
    """A save in the background must not follow a change of the current folder."""
    text = os.fspath(path)
    return text if text.startswith("s3://") else os.path.abspath(text)


def _serialised(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _digest(value: Any, layout: Held | None, rank: int) -> tuple[int, int]:
    """Which part of an entry this rank holds, and a hash of that."""
    if layout is not None:
        ranks = layout.layout.ranks
        return ranks.index(rank) if rank in ranks else -1, _native.hash_of(
            as_bytes(value.contiguous())
        )
    try:
        # Equal values may be pickled differently.
        return 0, zlib.crc32(json.dumps(value, sort_keys=True).encode())
    except (TypeError, ValueError):
        return 0, zlib.crc32(_serialised(value))


def _differing_copies(ranks: Ranks, digests: dict[str, tuple[int, int]]) -> set[str]:
    """Collective."""
    first: dict[tuple[str, int], int] = {}
    return {
        name
        for theirs in ranks.gather(digests)
        for name, (part, digest) in theirs.items()
        if first.setdefault((name, part), digest) != digest
    }


def _begin(
    ranks: Ranks, state: Mapping[str, Any], path: str, first_replica: bool, *options: bool
) -> _native.PendingSave | None:
    entries = checkpoint_entries(with_state_dicts(state))
    tensors = {
        name: with_one_reduction(entry.value.detach())
        if isinstance(entry.value, DTensor)
        else entry.value
        for name, entry in sorted(entries.items())
        if isinstance(entry.value, torch.Tensor)
    }
    own = {name: ranks.describe(name, each) for name, each in tensors.items()}
    held, unlike = ranks.with_replicas(own)
    if unlike:
        raise InvalidInputError(
            f"ranks hold {unlike[0]!r} with different shapes, dtypes or placements;"
            " give each tensor its own name"
        )
    locals_ = {
        name: local_part(each).resolve_conj().resolve_neg().cpu() for name, each in tensors.items()
    }

    # No placement says that these are the same everywhere.
    copies = [name for name in entries if name not in own or held[name] != own[name]]
    digests = {
        name: _digest(locals_.get(name, entries[name].value), own.get(name), ranks.own)
        for name in copies
    }
    differing = _differing_copies(ranks, digests)
    if differing and not first_replica:
        raise InvalidInputError(
            f"the ranks have different values for {min(differing)!r}, and a checkpoint holds one;"
            " give each rank's its own name, or keep the first rank's with first_replica=True"
        )
    for name in differing & own.keys():
        if held[name].layout.ranks[0] == own[name].layout.ranks[0]:
            held[name] = own[name]
        else:
            del locals_[name]

    own_types = {
        name: each.stored_type
        for name, each in own.items()
        if each.stored_type in CARRIED_TYPES.values()
    }
    outlines = ranks.gather(
        ({name: list(entry.path) for name, entry in entries.items()}, own_types)
    )
    # The first rank that has an entry saves it.
    earlier = {name for paths, _ in outlines[: ranks.numbers[ranks.own]] for name in paths}
    pickled = {
        name: _serialised(entry.value)
        for name, entry in entries.items()
        if name not in tensors and name not in earlier
    }
    others = {name: data for part in ranks.gather(pickled) for name, data in part.items()}
    paths = {name: each for part, _ in outlines for name, each in part.items()}
    stored_types = {name: each for _, part in outlines for name, each in part.items()}
    with ranks.in_engine():
        return _native.save(
            ranks.world, path, ranks.laid_out(held, locals_), others, paths, stored_types, *options
        )


def _finish(ranks: Ranks, pending: _native.PendingSave, future: Future[None]) -> None:
    try:
        with ranks.together(), ranks.in_engine():
            pending.wait(ranks.world)
    except Exception as error:
        # Nobody may ever ask the future.
        logging.getLogger("dtensor").error("dtensor: a checkpoint was not saved: %s", error)
        return future.set_exception(error)
    _worlds.close([ranks.world])
    future.set_result(None)


@overload
def save(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    background: Literal[False] = False,
    overwrite: bool = False,
    sync: bool = True,
    first_replica: bool = False,
    group: Any = None,
) -> None: ...
@overload
def save(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    background: Literal[True],
    overwrite: bool = False,
    sync: bool = True,
    first_replica: bool = False,
    group: Any = None,
) -> Future[None]: ...
def save(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    background: bool = False,
    overwrite: bool = False,
    sync: bool = True,
    first_replica: bool = False,
    group: Any = None,
) -> Future[None] | None:
    """Writes a checkpoint that torch.distributed.checkpoint loads, whole or not at all.

    Every rank of `group`, by default the job, makes the call. `state` may be nested, and may have
    objects with a `state_dict` at its top. Entries of one name on several ranks must be equal,
    unless `first_replica` says to keep the first rank's.

    With `background`, it returns a future once the state is copied, which may then change.
    Without `sync`, it doesn't wait until the files are on the disk.
    """
    ranks = Ranks(group)
    with ranks.together():
        pending = _begin(ranks, state, _absolute(path), first_replica, overwrite, sync, background)
    if pending is None:
        _worlds.close([ranks.world])
        return None
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(
        target=_finish, args=(ranks, pending, future), name="dtensor", daemon=False
    ).start()
    return future
