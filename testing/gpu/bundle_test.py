"""The GPU bundle runs from its archive in a bare folder, as processes on one GPU double."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROGRAMS = ["collectives/internal/nccl/conformance_gpu_test_on_fakes", "bench/gpu_bench_on_fakes"]
NCCL_CALLS = (
    "Send Recv AllGather AllReduce ReduceScatter Broadcast CommSplit CommAbort CommFinalize"
)


class BundleTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(tempfile.mkdtemp(dir=os.environ["TEST_TMPDIR"]))
        archive = cls.folder / "bundle.tar.gz"
        variables = {"CONDA_PREFIX": sys.prefix, "PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
        subprocess.run(["tools/gpu_bundle.sh", archive, *PROGRAMS], env=variables, check=True)
        subprocess.run(["tar", "xf", archive], cwd=cls.folder, check=True)

    def run_bundle(self, *words, bundle="dtensor-gpu", **variables):
        variables |= {"TMPDIR": str(self.folder), "FAKE_GPU_COUNT": "1"}
        variables.setdefault("PATH", "/usr/bin:/bin")
        ran = subprocess.run([f"{bundle}/run", *words], cwd=self.folder, env=variables, check=False)
        return ran.returncode, (self.folder / "dtensor-gpu-report.txt").read_text()

    def test_the_short_tier_passes_and_touches_every_kernel_and_call(self):
        log = self.folder / "calls"
        status, report = self.run_bundle("short", "1", FAKE_CALL_LOG=str(log))
        self.assertEqual(status, 0)
        for part in (
            "NCCL 2.",
            "beside NCCL",
            "beside a copy",
            "beside PyTorch",
            " 0 failed, 0 skipped",
        ):
            self.assertIn(part, report)
        calls = log.read_text().splitlines()
        kernels = int(re.search(r"maths kernel \d+ of (\d+)", log.read_text())[1])
        expected = {f"maths kernel {number} of {kernels}" for number in range(kernels)}
        expected |= {f"nccl{name}" for name in NCCL_CALLS.split()}
        expected |= {"lone copy kernel", "copying kernel", "reducing kernel", "transposing kernel"}
        expected |= {"trailers of pairs", "trailers of a group"}
        expected |= {"attention forward", "attention backward"}
        expected |= {"bf16 matmul", "float8 matmul", "world of 2", "world of 4"}
        self.assertEqual(expected - set(calls), set())
        self.assertNotIn("broken contract", calls)
        self.assertLessEqual(sum(call.startswith("world") for call in calls), 36)

    def test_the_memory_budget_holds_in_a_process_of_its_own(self):
        status, report = self.run_bundle("test", "--gtest_filter=*.StaysWithinTheMemoryBudget")
        self.assertEqual(status, 0)
        self.assertIn("1 passed, 0 failed", report)

    def test_a_result_unlike_pytorchs_fails_the_benchmark_and_costs_no_figure(self):
        planted = Path(shutil.copytree(self.folder / "dtensor-gpu", self.folder / "unlike"))
        python = planted / "python3"
        python.write_text("#!/bin/sh\necho 0.5 1\necho 0.5 1")
        python.chmod(0o755)
        status, report = self.run_bundle(
            "bench", "1", bundle="unlike", PATH=f"{planted}:/usr/bin:/bin"
        )
        self.assertEqual(status, 1)
        self.assertEqual(len(re.findall(r"beside PyTorch.* 500 ms", report)), 2)
        self.assertRegex(report, r"float8 cast gives \d+, and in PyTorch 1\b")

    def test_a_hang_or_a_crash_costs_one_test_and_the_benchmark_still_runs(self):
        planted = Path(shutil.copytree(self.folder / "dtensor-gpu", self.folder / "planted"))
        (planted / "short_tier.txt").write_text("A.Hangs\nA.Crashes\nA.IsGone\nA.Skips\nA.Passes\n")
        (planted / "bin/tests").write_text(
            """#!/bin/sh
            case $1 in
              *Hangs) exec sleep 600 ;;
              *Crashes) echo its last words; exit 3 ;;
              *IsGone) echo '[  PASSED  ] 0 tests.' ;;
              *Skips) echo '[  SKIPPED ] 1 test' ;;
              *) echo '[  PASSED  ] 1 test.' ;;
            esac"""
        )
        (planted / "bin/bench").write_text("#!/bin/sh\necho a figure")
        status, report = self.run_bundle(bundle="planted", DTENSOR_TEST_SECONDS="3")
        self.assertEqual(status, 1)
        self.assertRegex(
            report,
            r"(?s)A.Hangs \(\d+ s, at its deadline.*its last words.*failed  A.IsGone.*"
            r"passed  A.Passes.*a figure\n1 passed, 3 failed, 1 skipped",
        )
