"""Fills PyTorch's state from a checkpoint in any format."""

import functools
import io
import os
import pickle
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from dtensor import _native
from dtensor._arguments import (
    LayoutLike,
    PathLike,
    TransformLike,
    open_options,
    transforms_of,
    warn,
)
from dtensor._errors import InvalidInputError
from dtensor.torch import _worlds
from dtensor.torch._checkpoint_ranks import STORED_TYPES, Ranks, local_part
from dtensor.torch._state import Entry, checkpoint_entries, is_stateful, name_of, with_state_dicts

_CONVERTED = {"f64", "f32", "f16", "bf16"}
_DTYPES = {name: dtype for dtype, name in STORED_TYPES.items()}


def _child(container: Any, step: str | int) -> Any:
    if isinstance(container, Mapping):
        return {str(key): each for key, each in container.items()}[str(step)]
    return container[step]


class _Source:
    """What a checkpoint has, short of its tensors' values."""

    def __init__(self, checkpoint: _native.Checkpoint, weights_only: bool) -> None:
        self._checkpoint = checkpoint
        self._weights_only = weights_only
        self.tensors = checkpoint.entries()
        self.others = set(checkpoint.other_entries())
        self._values: dict[str, Any] = {}

    def missing(self, name: str) -> InvalidInputError:
        ends = [
            other
            for other in self.tensors
            if other.endswith("." + name) or name.endswith("." + other)
        ]
        hint = (
            f"it has {ends[0]!r}, so nest the state as it was saved, or"
            if ends
            else "leave it out of the state, or"
        )
        return InvalidInputError(
            f"the checkpoint has no {name!r}; {hint} give a transform that renames"
        )

    def value(self, entry: Entry) -> Any:
        """A torch.save file keeps a whole container with no tensors as one entry."""
        for length in range(len(entry.path), 0, -1):
            if (name := name_of(entry.path[:length])) not in self.others:
                continue
            value = self._read(name)
            try:
                return functools.reduce(_child, entry.path[length:], value)
            except (LookupError, TypeError):
                break
        raise self.missing(name_of(entry.path))

    def _read(self, name: str) -> Any:
        if name not in self._values:
            data = io.BytesIO(self._checkpoint.read_other(name))
            try:
                self._values[name] = torch.load(data, weights_only=self._weights_only)
            except pickle.UnpicklingError as error:
                raise InvalidInputError(
                    f"loading {name!r} would run the checkpoint's code;"
                    " if you trust it, give weights_only=False"
                ) from error
        return self._values[name]

    def check_optimizers(self, entries: Mapping[str, Entry], state: Mapping[str, Any]) -> None:
        """The state_dict() of one that has made no step has no room for its state."""
        for path in {
            entry.path[:-3] for entry in entries.values() if entry.path[-3:-2] == ("param_groups",)
        }:
            own: Any = functools.reduce(_child, path, state)
            prefix = name_of((*path, "state", ""))
            if own.get("state") == {} and any(name.startswith(prefix) for name in self.tensors):
                raise InvalidInputError(
                    f"{prefix[:-1]!r} is empty here, so the optimiser would lose its state;"
                    " pass the optimiser itself, not its state_dict()"
                )

    def make_room(self, key: str, optimizer: Any, state: dict[str, Any]) -> None:
        """An optimiser makes its state in its first step, so a new one would load nothing."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        prefix = f"{key}.state."
        for name in sorted(
            name for name in (*self.tensors, *self.others) if name.startswith(prefix)
        ):
            number, _, field = name.removeprefix(prefix).partition(".")
            if not number.isdecimal() or int(number) >= len(parameters):
                raise InvalidInputError(
                    f"the optimiser has no parameter for the checkpoint's {name!r};"
                    " state that is saved by names loads into"
                    " torch.distributed.checkpoint.state_dict.get_optimizer_state_dict"
                )
            own = state["state"].setdefault(int(number), {})
            if field in own:
                continue
            own[field] = None
            if name in self.tensors:
                shape, stored_type, _ = self.tensors[name]
                parameter, dtype = parameters[int(number)], _DTYPES[stored_type]
                is_per_element = shape == parameter.shape and field != "step"
                own[field] = (
                    torch.empty_like(parameter, dtype=dtype)
                    if is_per_element
                    else torch.empty(shape, dtype=dtype, device="cpu")
                )


def _to_fill(entries: Mapping[str, Entry], source: _Source) -> dict[str, Any]:
    """The tensors by name, tied ones only once."""
    tied: dict[object, list[str]] = {}
    for name, entry in entries.items():
        if isinstance(entry.value, torch.Tensor):
            local = local_part(entry.value)
            # Empty shards have no address, but the ranks that hold the rest do check.
            place = local.data_ptr(), local.device, local.dtype, entry.value.shape, local.stride()
            tied.setdefault(place, []).append(name)
    tensors: dict[str, Any] = {}
    for names in tied.values():
        found = [name for name in names if name in source.tensors]
        if not found:
            raise source.missing(names[0])
        is_empty = local_part(entries[found[0]].value).numel() == 0
        tensors |= {name: entries[name].value for name in (found if is_empty else found[:1])}
    for name, tensor in tensors.items():
        stored, wanted = source.tensors[name][1], STORED_TYPES.get(tensor.dtype)
        if wanted is not None and stored != wanted and not {stored, wanted} <= _CONVERTED:
            raise InvalidInputError(
                f"{name!r} is {stored} in the checkpoint,"
                f" but {wanted} here; give a transform that casts it"
            )
    return tensors


def load(
    state: MutableMapping[str, Any],
    path: PathLike,
    *,
    transform: TransformLike | None = None,
    source_layout: LayoutLike | None = None,
    config: PathLike | None = None,
    partial: bool = False,
    first_replica: bool = False,
    weights_only: bool = True,
    group: Any = None,
) -> None:
    """Fills `state` in place from a checkpoint in any format. Each rank reads only its own part.

    Every rank of `group`, by default the job, makes the call. `state` is as for `save`, and the
    checkpoint may have more. `weights_only` is as for torch.load, and the rest as for
    dtensor.reshard. After a failure the tensors may hold anything.
    """
    ranks = Ranks(group)
    with ranks.together():
        arguments = (
            transforms_of(transform),
            open_options(source_layout, config, partial, first_replica),
        )
        source = _Source(_native.Checkpoint.outline(os.fspath(path), *arguments), weights_only)
        dicts = with_state_dicts(state)
        for key, value in state.items():
            if isinstance(value, torch.optim.Optimizer):
                source.make_room(key, value, dicts[key])
        entries = checkpoint_entries(dicts)
        source.check_optimizers(entries, dicts)
        described = {
            name: ranks.describe(name, entry.value)
            for name, entry in entries.items()
            if isinstance(entry.value, torch.Tensor)
        }
        values = [
            (entry, source.value(entry)) for name, entry in entries.items() if name not in described
        ]
        locals_ = {name: local_part(tensor) for name, tensor in _to_fill(entries, source).items()}
        held, _ = ranks.with_replicas({name: described[name] for name in locals_})
        # The engine here has no CUDA, so a GPU's tensors pass through the host.
        filled = {
            name: local
            if local.is_cpu and not (local.is_conj() or local.is_neg())
            else torch.empty(local.shape, dtype=local.dtype, device="cpu")
            for name, local in locals_.items()
        }
        torch.autograd.graph.increment_version([entries[name].value for name in described])
        with ranks.in_engine():
            warnings = _native.load(
                ranks.world, os.fspath(path), ranks.laid_out(held, filled), *arguments
            )
    _worlds.close([ranks.world])

    for name, local in locals_.items():
        if filled[name] is not local:
            local.copy_(filled[name])
    for entry, value in values:
        entry.container[entry.key] = value
    for key, value in dicts.items():
        if is_stateful(state[key]):
            state[key].load_state_dict(value)
        elif state[key] is not value:
            state[key] = value
    warn(warnings if ranks.own == ranks.ranks[0] else [])
