"""An object of 88 GiB on a real S3 server. It takes minutes, so it runs only when it is named."""

import json
import os
import re
from pathlib import Path
from subprocess import run

from testing import jobs
from testing.checkpoint_files import CommandTest
from testing.s3_server import BUCKET, S3Server

MIB = 1 << 20
WEED = Path(os.environ["WEED"]).absolute()


class LargeObjectTest(CommandTest):
    def test_an_object_takes_all_ten_thousand_parts(self):
        # Too large for parts of 8 MiB. It is zeros, which the server compresses, but for marks.
        size = 90_000 * MIB - 4096
        header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
        marks = {at: at.to_bytes(8) for at in [*range(MIB // 2, size, 7 * MIB), size - 8]}
        with Path("large.safetensors").open("wb") as file:
            start = file.write(len(header).to_bytes(8, "little") + header.encode())
            for at, mark in marks.items():
                os.pwrite(file.fileno(), mark, start + at)
        server = S3Server(str(WEED), os.environ["TEST_TMPDIR"])
        self.addCleanup(server.close)

        words = ["reshard", "large.safetensors", f"s3://{BUCKET}/large.safetensors"]
        run([jobs.DTENSOR, *words], env=os.environ | server.variables(), check=True)

        numbers = re.findall(r"partNumber=(\d+)", "\n".join(server.proxy.requests))
        self.assertEqual({int(number) for number in numbers}, set(range(1, 10_001)))
        start = 8 + int.from_bytes(server.read("large.safetensors", 0, 8), "little")
        for at, mark in [*marks.items()][::97]:
            self.assertEqual(server.read("large.safetensors", start + at - 1, 9), b"\0" + mark)
        self.assertEqual(server.read("large.safetensors", start + size - 8, 99), marks[size - 8])
        self.assertEqual(server.unfinished_uploads(), 0)
