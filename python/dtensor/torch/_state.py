"""Nested state dicts, under the names that PyTorch's checkpoints give their entries."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.distributed.tensor import DTensor

from dtensor._errors import InvalidInputError

# Keys, and positions in lists.
Path: TypeAlias = tuple[str | int, ...]


class Entry(NamedTuple):
    value: Any
    path: Path
    # The value is `container[key]`.
    container: Any
    key: Any


def _is_opened(value: Any) -> bool:
    """A list of plain values is one entry."""
    if isinstance(value, list):
        return any(isinstance(item, torch.Tensor) or _is_opened(item) for item in value)
    return isinstance(value, Mapping)


def _children(container: Any) -> Iterator[tuple[Any, str | int, Any]]:
    if isinstance(container, Mapping):
        return ((key, str(key), value) for key, value in container.items())
    return ((at, at, value) for at, value in enumerate(container))


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def _check_is_dict(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"give a dict, such as a model's state_dict(), not a {type(state).__name__}"
        )


def flatten(state: Mapping[str, Any]) -> dict[str, Entry]:
    _check_is_dict(state)
    entries: dict[str, Entry] = {}

    def visit(container: Any, above: Path) -> None:
        for key, step, value in _children(container):
            path = (*above, step)
            if _is_opened(value):
                visit(value, path)
            elif (
                entries.setdefault(name_of(path), entry := Entry(value, path, container, key))
                is not entry
            ):
                raise InvalidInputError(f"two entries of the state have the name {name_of(path)!r}")

    visit(state, ())
    return entries


def rebuilt(state: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the containers, with other values under some names."""

    def copy(value: Any, path: Path) -> Any:
        if not _is_opened(value):
            return changes.get(name_of(path), value)
        copies = {key: copy(child, (*path, step)) for key, step, child in _children(value)}
        return copies if isinstance(value, Mapping) else list(copies.values())

    return dict(copy(state, ()))


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def with_state_dicts(state: Mapping[str, Any]) -> dict[str, Any]:
    """Models, optimisers and the like give their state dicts."""
    _check_is_dict(state)
    return {
        key: value.state_dict() if is_stateful(value) else value for key, value in state.items()
    }


def _is_sharded_or_stateful(value: Any) -> bool:
    if isinstance(value, tuple | list | Mapping):
        return any(_is_sharded_or_stateful(each) for _, _, each in _children(value))
    return isinstance(value, DTensor) or is_stateful(value)


def checkpoint_entries(state: Mapping[str, Any]) -> dict[str, Entry]:
    entries = flatten(state)
    for name, entry in entries.items():
        if not isinstance(entry.value, torch.Tensor) and _is_sharded_or_stateful(entry.value):
            raise InvalidInputError(
                f"{name!r} would be pickled whole; keep DTensors in dicts or lists, and objects"
                " with a state_dict at the top of the state"
            )
    return entries
