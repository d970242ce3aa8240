"""Turns Python's forms of arguments into the text that the command takes too."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from dtensor import _native

PathLike: TypeAlias = str | os.PathLike[str]
# Short text, a preset, JSON as text or as a dict, or a file.
LayoutLike: TypeAlias = PathLike | Mapping[str, Any]
# A preset, JSON, a file or one step, or a list of any of those.
TransformLike: TypeAlias = LayoutLike | Sequence[LayoutLike]
# Bytes, or text like "256MiB".
Size: TypeAlias = int | str


def text_of(value: LayoutLike) -> str:
    return json.dumps(dict(value)) if isinstance(value, Mapping) else os.fspath(value)


def optional_text(value: LayoutLike | None) -> str | None:
    return None if value is None else text_of(value)


def transforms_of(transform: TransformLike | None) -> list[str]:
    if transform is None:
        return []
    parts = [transform] if isinstance(transform, str | os.PathLike | Mapping) else list(transform)
    # Neighbouring steps make one list, as they would in a file.
    joined: list[Any] = []
    for part in parts:
        if not isinstance(part, Mapping):
            joined.append(os.fspath(part))
        elif joined and isinstance(joined[-1], list):
            joined[-1].append(dict(part))
        else:
            joined.append([dict(part)])
    return [json.dumps(part) if isinstance(part, list) else part for part in joined]


def bytes_of(size: Size) -> int:
    return _native.parse_bytes(str(size))


def open_options(
    source_layout: LayoutLike | None, config: PathLike | None, partial: bool, first_replica: bool
) -> _native.OpenOptions:
    return _native.OpenOptions(
        optional_text(source_layout), optional_text(config), partial, first_replica
    )


def warn(messages: Iterable[str]) -> None:
    """As from the caller of the function that calls it."""
    for message in messages:
        warnings.warn(f"dtensor: {message}", stacklevel=3)
