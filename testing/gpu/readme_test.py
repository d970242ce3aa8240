"""The README's commands work on a host with fewer GPUs than they have ranks."""

import os
import re
import shlex
import unittest
from pathlib import Path

from testing.jobs import run

FALLBACK = "(dtensor launch); on the CPU, since there are fewer GPUs than ranks\n"


def commands_of_readme():
    """As typed, but with programs that are linked to the fakes."""
    text = Path("README.md").read_text()
    commands = [["testing/gpu/two_ranks"]] if "bazel run //examples:two_ranks" in text else []
    for line in re.findall(r"^\./dev (dtensor (?:run|launch|plan) .*)", text, re.MULTILINE):
        line = line.replace("bazel-bin/examples/", "testing/gpu/")
        words = shlex.split("testing/gpu/" + line.replace("docs/", os.environ["TEST_TMPDIR"] + "/"))
        # That one needs a model to be downloaded.
        if "--tensors" not in words:
            commands.append(words + ["--steps", "1"] * ("testing/gpu/train" in words))
    return commands


class ReadmeTest(unittest.TestCase):
    def test_commands_work_with_one_two_or_three_gpus(self):
        commands = commands_of_readme()
        self.assertGreaterEqual(len(commands), 5)
        for command in commands:
            for count in "123":
                with self.subTest(command=command, gpus=count):
                    ran = run(command, {"FAKE_GPU_COUNT": count})
                    self.assertEqual(ran.returncode, 0, ran.stderr)
                    self.assertNotEqual(ran.stdout, "")
                    self.assertEqual(ran.stderr.count(FALLBACK), 4 if "launch" in command else 0)

    def test_launch_announces_the_cpu_only_if_there_are_too_few_gpus(self):
        command = ["testing/gpu/dtensor", "launch", "-n", "2", "--", "testing/gpu/join"]
        for count, ending in (
            ("0", "shm on cpu (dtensor launch)\n"),
            ("1", f"shm on cpu {FALLBACK}"),
            ("2", "nccl on cuda:1 (dtensor launch)\n"),
        ):
            ran = run(command, {"FAKE_GPU_COUNT": count})
            self.assertIn(f"[1] dtensor: rank 1 of 2 on 1 host, with {ending}", ran.stderr)
            self.assertIn("[1] [3, 3, 3, 3]\n", ran.stdout)
