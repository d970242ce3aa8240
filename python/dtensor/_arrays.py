"""Values that have been read, for NumPy, PyTorch and any other library that takes DLPack."""

from typing import Any

from dtensor import _native

# DLPack's codes for the stored types that are read as integers of their width.
_CODES = {"u16": 1, "u32": 1, "u64": 1, "c64": 5, "e4m3fnuz": 11, "e5m2fnuz": 13, "e8m0": 14}
_CPU = (1, 0)


class Array:
    """Give it to `numpy.from_dlpack` or `torch.from_dlpack`, which share its memory."""

    def __init__(self, values: _native.Tensor, dtype: str) -> None:
        self._values = values
        self.shape = values.shape()
        self.dtype = dtype

    def tobytes(self) -> bytes:
        """The elements in row-major order."""
        return self._values.bytes()

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != _CPU:
            raise BufferError("the array is on the CPU; take it there, and then move it")
        values = self._values.clone() if copy else self._values
        return values.capsule(
            max_version is not None and max_version[0] >= 1, _CODES.get(self.dtype)
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU

    def __repr__(self) -> str:
        values = "" if self.dtype in _CODES else "\n" + self._values.text()
        return f"{self.dtype}[{'x'.join(map(str, self.shape))}]{values}"
