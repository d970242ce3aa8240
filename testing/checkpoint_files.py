"""What the tests of the checkpoint commands share: safetensors in plain Python."""

import json
import math
import os
import struct
import subprocess
import tempfile
import unittest
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from testing import jobs

CODES = {"F32": "f", "F16": "e", "I64": "q", "I32": "i", "BF16": "H", "F8_E4M3": "B", "U8": "B"}
GOLDEN = Path("testing/golden").absolute()


@dataclass
class Array:
    """Row-major values. Those of BF16 and F8_E4M3 are their bits."""

    shape: list[int]
    values: list[Any]
    dtype: str = "F32"

    def take(self, dim: int, indices: Sequence[int]) -> "Array":
        inner = math.prod(self.shape[dim + 1 :])
        values = []
        for outer in range(math.prod(self.shape[:dim])):
            for index in indices:
                start = (outer * self.shape[dim] + index) * inner
                values += self.values[start : start + inner]
        return Array([*self.shape[:dim], len(indices), *self.shape[dim + 1 :]], values, self.dtype)

    def rows(self, begin: int, end: int) -> "Array":
        return self.take(0, range(begin, end))


def counting(shape: Sequence[int], start: int = 0, dtype: str = "F32") -> Array:
    limit = 127 if CODES[dtype] == "B" else 1 << 24
    return Array(list(shape), [(start + i) % limit for i in range(math.prod(shape))], dtype)


def stack_rows(*parts: Array) -> Array:
    shape = [sum(part.shape[0] for part in parts), *parts[0].shape[1:]]
    return Array(shape, [value for part in parts for value in part.values], parts[0].dtype)


def save(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str] = {}) -> Path:
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    data = bytearray()
    for name, array in arrays.items():
        packed = struct.pack(f"<{len(array.values)}{CODES[array.dtype]}", *array.values)
        offsets = [len(data), len(data) + len(packed)]
        header[name] = {"dtype": array.dtype, "shape": array.shape, "data_offsets": offsets}
        data += packed
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def load(path: Path) -> dict[str, Array]:
    contents = path.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    arrays = {}
    for name, about in json.loads(contents[8:start]).items():
        if name != "__metadata__":
            begin, end = about["data_offsets"]
            code = f"<{math.prod(about['shape'])}{CODES[about['dtype']]}"
            values = struct.unpack(code, contents[start + begin : start + end])
            arrays[name] = Array(about["shape"], list(values), about["dtype"])
    return arrays


def load_ranks(folder: Path) -> list[dict[str, Array]]:
    return [load(path) for path in sorted(folder.glob("rank-*.safetensors"))]


def numbered(shapes: Mapping[str, Sequence[int]]) -> dict[str, Array]:
    """No value occurs twice."""
    return {name: counting(shape, 10_000 * i) for i, (name, shape) in enumerate(shapes.items())}


class CommandTest(unittest.TestCase):
    """Each case runs in a folder of its own, whose name has a space and an accent."""

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory(suffix=" é", dir=os.environ.get("TEST_TMPDIR"))
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, Path.cwd())
        os.chdir(folder.name)

    def dtensor(self, *words: object, status: int | None = 0) -> subprocess.CompletedProcess[str]:
        """A list or a dict is passed as JSON. With no `status`, any will do."""
        texts = [json.dumps(word) if isinstance(word, list | dict) else str(word) for word in words]
        ran = jobs.run([jobs.DTENSOR, *texts])
        if status is not None:
            self.assertEqual(ran.returncode, status, ran.stderr)
        return ran

    def refuses(self, words: Sequence[object], *phrases: str, status: int = 2) -> None:
        """And leaves the folder as it was."""
        before = sorted(Path().rglob("*"))
        error = self.dtensor(*words, status=status).stderr.splitlines()[-1]
        for phrase in phrases:
            self.assertIn(phrase, error)
        self.assertEqual(sorted(Path().rglob("*")), before)
