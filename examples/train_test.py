"""Runs the training example as its comment says to."""

import json
import random
import re
import string
from pathlib import Path

from testing import jobs
from testing.checkpoint_files import CommandTest

TRAIN = str(Path("examples/train").absolute())
TEXT = str(Path("README.md").absolute())


class TrainTest(CommandTest):
    def train(self, ranks, *words, text=TEXT):
        ran = jobs.run([*jobs.launch(ranks), TRAIN, text, *map(str, words)])
        self.assertEqual(ran.returncode, 0, ran.stderr)
        self.output = ran.stdout
        return {
            int(step): float(loss)
            for step, loss in re.findall(r"step (\d+) loss (\S+)", ran.stdout)
        }

    def assert_close(self, curve, expected, steps, tolerance):
        self.assertEqual(list(curve), list(steps))
        for step in steps:
            self.assertAlmostEqual(curve[step] / expected[step], 1, delta=tolerance, msg=step)

    def test_every_mesh_gives_one_curve_and_resumes_on_another(self):
        alone = self.train(1)
        self.assertLess(alone[20], 0.7 * alone[1])
        all_steps = range(1, 21)
        self.assert_close(self.train(2, "--sequence-parallel"), alone, all_steps, 1e-4)
        self.assert_close(self.train(4, "--mesh", "fsdp=2,tp=2"), alone, all_steps, 1e-4)
        self.train(4, "--mesh", "fsdp=2,tp=2", "--steps", 10, "--save", "run")
        resumed = self.train(6, "--mesh", "dp=2,tp=3", "--sequence-parallel", "--resume", "run")
        self.assert_close(resumed, alone, range(11, 21), 1e-4)
        # bf16 has 8 bits.
        self.assert_close(self.train(2, "--bf16"), alone, all_steps, 2**-7)

    def test_float8_ends_within_two_percent_of_bf16(self):
        draw = random.Random(0)
        words = ["".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(100)]
        Path("words.txt").write_text(" ".join(draw.choices(words, k=20_000)))
        bf16, float8 = (
            self.train(2, flag, "--sequence-parallel", "--steps", 200, text="words.txt")
            for flag in ("--bf16", "--float8")
        )
        self.assertLess(bf16[200], 0.3 * bf16[1])
        self.assertNotEqual(float8, bf16)
        # Single steps of two such runs differ by up to 6% either way, with the CPU's rounding.
        ends = [sum(curve[step] for step in range(151, 201)) for curve in (float8, bf16)]
        self.assertAlmostEqual(ends[0] / ends[1], 1, delta=0.02)

    def test_the_trace_has_a_track_for_each_rank(self):
        self.train(2, "--steps", 1, "--trace", "trace.json")
        self.assertRegex(
            self.output,
            r"layers.1.mlp.down_proj: RowwiseParallel +all_reduce"
            r" +f32\[8x64x128\] +tp=2:P +tp=2:R +1 +256 KiB",
        )
        events = json.loads(Path("trace.json").read_text())["traceEvents"]
        self.assertEqual(
            [e["args"]["name"] for e in events if e["ph"] == "M"], ["rank 0", "rank 1"]
        )
        tracks = [
            [e["name"] for e in events if e["ph"] == "X" and e["pid"] == pid] for pid in (1, 2)
        ]
        self.assertEqual(tracks[0], tracks[1])
        self.assertIn("all_reduce", tracks[0])
