"""Reads, compares and reshards checkpoints, with no ranks."""

import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any

from dtensor import _native
from dtensor._arguments import (
    LayoutLike,
    PathLike,
    Size,
    TransformLike,
    bytes_of,
    open_options,
    optional_text,
    transforms_of,
    warn,
)
from dtensor._arrays import Array


class StoredTensor:
    """A tensor in a checkpoint. Indexing it with integers and slices reads just that part."""

    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        read_as: str,
    ) -> None:
        self._checkpoint = checkpoint
        self._read_as = read_as
        self.name = name
        self.shape = shape
        self.dtype = dtype

    def read(self) -> Array:
        """All of it, with its checksums checked."""
        return Array(self._checkpoint.read(self.name), self.dtype)

    def __getitem__(self, index: Any) -> Array:
        spans, shape = [], []
        for part, length in zip(self._one_for_each_dim(index), self.shape, strict=True):
            if isinstance(part, slice):
                spans.append(range(length)[part])
                shape.append(len(spans[-1]))
            elif -length <= operator.index(part) < length:
                spans.append(range(part % length, part % length + 1))
            else:
                raise IndexError(f"index {part} is outside a dim of {length}, in {self!r}")
        if any(span.step < 0 for span in spans):
            raise IndexError("a slice can't step backwards; reverse the result")
        if tuple(shape) == self.shape:
            return self.read()
        sizes = [span[-1] + 1 - span[0] if span else 0 for span in spans]
        box = self._checkpoint.read_box(
            self.name, self._read_as, [span.start for span in spans], sizes
        )
        return Array(
            box.every([span.step if len(span) > 1 else 1 for span in spans], shape), self.dtype
        )

    def _one_for_each_dim(self, index: Any) -> list[Any]:
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(isinstance(part, bool) for part in parts):
            raise TypeError("only integers, slices and ... can index a stored tensor")
        gaps = [at for at, part in enumerate(parts) if part is ...]
        if len(gaps) > 1 or len(parts) - len(gaps) > len(self.shape):
            raise IndexError(f"too many indices for {self!r}")
        at = gaps[0] if gaps else len(parts)
        parts[at : at + 1] = [slice(None)] * (len(self.shape) - len(parts) + len(gaps))
        return parts

    def __repr__(self) -> str:
        return f"<stored tensor {self.name!r}: {self.dtype}[{'x'.join(map(str, self.shape))}]>"


class Checkpoint(Mapping[str, StoredTensor]):
    """A checkpoint's tensors by name. Threads may read it at the same time."""

    def __init__(self, native: _native.Checkpoint) -> None:
        self._native = native
        self._entries = native.entries()
        self.format = native.format()

    def verify(self, *, memory: Size | None = None) -> None:
        """Reads everything, checks every checksum, and compares all replicas."""
        self._native.verify(None if memory is None else str(memory))

    def __getitem__(self, name: str) -> StoredTensor:
        return StoredTensor(self._native, name, *self._entries[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<checkpoint: {self.format}, {len(self)} tensors>"


def open(
    path: PathLike,
    *,
    transform: TransformLike | None = None,
    source_layout: LayoutLike | None = None,
    config: PathLike | None = None,
    partial: bool = False,
    first_replica: bool = False,
) -> Checkpoint:
    """Opens a checkpoint in any format, and reads only what describes its tensors.

    The options are those of `reshard`.
    """
    options = open_options(source_layout, config, partial, first_replica)
    native = _native.Checkpoint.open(os.fspath(path), transforms_of(transform), options)
    native.check_whole()
    warn(native.warnings())
    return Checkpoint(native)


def diff(
    first: PathLike | Checkpoint, second: PathLike | Checkpoint, *, memory: Size | None = None
) -> dict[str, str]:
    """Compares two checkpoints bit for bit. Says, by name, how each entry differs that does."""
    one, other = (each if isinstance(each, Checkpoint) else open(each) for each in (first, second))
    return one._native.diff(other._native, None if memory is None else str(memory))


def reshard(
    source: PathLike,
    destination: PathLike,
    *,
    to: LayoutLike | None = None,
    transform: TransformLike | None = None,
    plan: PathLike | None = None,
    format: str | None = None,
    source_layout: LayoutLike | None = None,
    config: PathLike | None = None,
    partial: bool = False,
    first_replica: bool = False,
    max_file_size: Size = "5GB",
    overwrite: bool = False,
    sync: bool = True,
    dry_run: bool = False,
    memory: Size | None = None,
    threads: int = 0,
) -> dict[str, Any]:
    """Rewrites a checkpoint in another layout or format, whole or not at all, and reports on it.

    The options are those of the command `dtensor reshard`; `source_layout` is its `--from`.
    """
    report = _native.reshard(
        os.fspath(source),
        os.fspath(destination),
        to=optional_text(to),
        plan=optional_text(plan),
        transforms=transforms_of(transform),
        format=format,
        max_file_size=bytes_of(max_file_size),
        overwrite=overwrite,
        sync=sync,
        dry_run=dry_run,
        source=open_options(source_layout, config, partial, first_replica),
        memory=None if memory is None else str(memory),
        threads=threads,
    )
    warn(report["warnings"])
    return report
