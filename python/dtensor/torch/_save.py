"""Saves PyTorch's state as a DCP."""

import io
import logging
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

import torch
from torch.distributed.tensor import DTensor

from dtensor import _native
from dtensor._arguments import PathLike
from dtensor._errors import InvalidInputError
from dtensor.torch import _worlds
from dtensor.torch._checkpoint_ranks import CARRIED_TYPES, Ranks, local_part
from dtensor.torch._redistribute import with_one_reduction
from dtensor.torch._state import flatten, with_state_dicts


def _serialised(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _begin(
    ranks: Ranks,
    state: Mapping[str, Any],
    path: str,
    overwrite: bool,
    sync: bool,
    in_background: bool,
) -> _native.PendingSave | None:
    entries = flatten(with_state_dicts(state))
    tensors = {
        name: with_one_reduction(entry.value.detach())
        if isinstance(entry.value, DTensor)
        else entry.value
        for name, entry in sorted(entries.items())
        if isinstance(entry.value, torch.Tensor)
    }
    held, unlike = ranks.with_replicas(
        {name: ranks.describe(name, each) for name, each in tensors.items()}
    )
    if unlike:
        raise InvalidInputError(
            f"ranks hold {unlike[0]!r} with different shapes, dtypes or placements; give each tensor its own name"
        )

    own_types = {
        name: each.stored_type
        for name, each in held.items()
        if each.stored_type in CARRIED_TYPES.values()
    }
    outlines = ranks.gather(
        ({name: list(entry.path) for name, entry in entries.items()}, own_types)
    )
    if any(isinstance(each, torch.optim.Optimizer) for each in state.values()):
        _check_one_model(state, [paths for paths, _ in outlines])
    # The first rank that has an entry saves it.
    earlier = {name for paths, _ in outlines[: ranks.numbers[ranks.own]] for name in paths}
    own = {
        name: _serialised(entry.value)
        for name, entry in entries.items()
        if name not in tensors and name not in earlier
    }
    others = {name: data for part in ranks.gather(own) for name, data in part.items()}
    paths = {name: each for part, _ in outlines for name, each in part.items()}
    stored_types = {name: each for _, part in outlines for name, each in part.items()}

    locals_ = {
        name: local_part(each).resolve_conj().resolve_neg().cpu() for name, each in tensors.items()
    }
    with ranks.in_engine():
        return _native.save(
            ranks.world,
            path,
            ranks.laid_out(held, locals_),
            others,
            paths,
            stored_types,
            overwrite,
            sync,
            in_background,
        )


def _check_one_model(
    state: Mapping[str, Any], paths_by_rank: list[dict[str, list[str | int]]]
) -> None:
    """An optimiser numbers its parameters, so pipeline stages' states would pass for copies."""
    models = {
        str(key) for key, value in state.items() if isinstance(value, torch.nn.Module | Mapping)
    }
    names = [{name for name, path in paths.items() if path[0] in models} for paths in paths_by_rank]
    if any(each != names[0] for each in names):
        raise InvalidInputError(
            "the ranks hold different parts of the model, so their optimisers' numbers would clash;"
            " save torch.distributed.checkpoint.state_dict.get_optimizer_state_dict in its place"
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
    group: Any = None,
) -> Future[None]: ...
def save(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    background: bool = False,
    overwrite: bool = False,
    sync: bool = True,
    group: Any = None,
) -> Future[None] | None:
    """Writes a checkpoint that torch.distributed.checkpoint loads, whole or not at all.

    Every rank of `group`, by default the job, makes the call. `state` may be nested, and may have
    objects with a `state_dict` at its top. Entries of one name on several ranks count as copies.

    With `background`, it returns a future once the state is copied, which may then change.
    Without `sync`, it doesn't wait until the files are on the disk.
    """
    ranks = Ranks(group)
    with ranks.together():
        pending = _begin(ranks, state, os.path.abspath(path), overwrite, sync, background)
    if pending is None:
        return _worlds.close([ranks.world])
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(
        target=_finish, args=(ranks, pending, future), name="dtensor", daemon=False
    ).start()
    return future
