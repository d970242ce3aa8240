"""Kills, stalls or desynchronises a rank at seeded points, on each backend that runs here.

FAULT_RUNS is the number of runs per backend. With FAULT_TIMED, it also checks how soon a death is
noticed, and prints the slowest.
"""

import json
import os
import random
import re
import subprocess
import sys
import time
import unittest
from pathlib import Path

from testing.hosts import Unavailable, linked_hosts
from testing.jobs import finish, is_running, launch, mpirun, run, start, torchrun_variables

RUNS = int(os.environ["FAULT_RUNS"])
IS_TIMED = "FAULT_TIMED" in os.environ
FAULTS = ["kill", "stall", "diverge"]
PROGRAM = "testing/fault_rank"
ON_FAKES = "testing/fault_rank_on_fakes"
CAUSES = {
    "kill": r"rank {0}:? died",
    "stall": r"rank {0} has stalled",
    "diverge": r"(rank {0} and rank \d|rank \d and rank {0}) made different calls",
}


def events_in(output):
    return [json.loads(match) for match in re.findall(r"\{.*\}", output)]


def leftovers():
    return sorted(path.name for path in Path("/dev/shm").glob("*dtensor*")) + sorted(
        path.name for path in Path(os.environ["TEST_TMPDIR"]).glob("nccl-fake-*")
    )


class FaultsTest(unittest.TestCase):
    def soak(self, run_job, ends_job=False, sizes=(2, 3, 4)):
        """`ends_job` is for a launcher that may end the survivors before they report."""
        slowest = 0.0
        for seed in range(RUNS):
            fault = FAULTS[seed % 3]
            ranks = random.Random(seed).choice(sizes)
            # Only a stall may need the deadline, so any other fault that waits for it fails.
            timeout = ("1s" if IS_TIMED else "3s") if fault == "stall" else "60s"
            with self.subTest(seed=seed, fault=fault, ranks=ranks):
                ran = run_job([str(seed), fault], ranks, {"DTENSOR_TIMEOUT": timeout})
                report = ran.stdout + ran.stderr
                events = events_in(ran.stdout)
                self.assertNotEqual(ran.returncode, 0, report)
                self.assertLessEqual(
                    {event["event"] for event in events}, {"fault", "error"}, report
                )
                (strike,) = (event for event in events if event["event"] == "fault")
                errors = [
                    e for e in events if e["event"] == "error" and e["rank"] != strike["rank"]
                ]
                if not ends_job:
                    self.assertEqual(len(errors), ranks - 1, report)
                elif fault != "kill":
                    self.assertIn("error", [event["event"] for event in events], report)
                for error in errors:
                    self.assertRegex(error["text"], CAUSES[fault].format(strike["rank"]), report)
                    if fault == "kill":
                        slowest = max(slowest, error["time"] - strike["time"])
                if fault == "kill" and ends_job:
                    slowest = max(slowest, time.monotonic() - strike["time"])
                # mpirun doesn't wait for the ranks that it has killed.
                patience = time.monotonic() + (5 if ends_job else 0)
                while any(is_running(e["pid"]) for e in events) and time.monotonic() < patience:
                    time.sleep(0.01)
                self.assertEqual([e["pid"] for e in events if is_running(e["pid"])], [])
                self.assertEqual(leftovers(), [])
        if IS_TIMED:
            print(f"slowest end after a death: {slowest:.3f} s", file=sys.stderr)
            self.assertLess(slowest, 2)

    def under_launch(self, program):
        def run_job(words, ranks, variables):
            grace = "500ms" if words[1] == "stall" else "60s"
            return run([*launch(ranks, "--grace", grace), program, *words, "8"], variables)

        return run_job

    def test_shm(self):
        self.soak(self.under_launch(PROGRAM))

    def test_threads(self):
        self.soak(
            lambda words, ranks, variables: run([PROGRAM, *words, "8", str(ranks)], variables)
        )

    @unittest.skipIf("TSAN_OPTIONS" in os.environ, "MPI is not instrumented")
    def test_mpi(self):
        def run_job(words, ranks, variables):
            per_host = 1 + int(words[0]) // 3 % 2 if ranks > 2 else 1
            return run([*mpirun(ranks), PROGRAM, *words, str(per_host)], variables)

        self.soak(run_job, ends_job=True)

    def test_ucx(self):
        def run_job(words, ranks, variables):
            per_host = 1 + int(words[0]) // 3 % 2 if ranks > 2 else 1
            grace = "500ms" if words[1] == "stall" else "60s"
            command = [*launch(ranks, "--grace", grace), PROGRAM, *words, str(per_host)]
            return run(command, variables | {"DTENSOR_BACKEND": "ucx"})

        self.soak(run_job)

    def test_ucx_between_two_network_namespaces(self):
        def run_job(words, ranks, variables):
            each = [
                start([*hosts.as_torchrun(rank, ranks // 2), PROGRAM, *words, "8"], variables)
                for rank in range(ranks)
            ]
            # With no launcher, a rank that has been stopped is ours to end.
            while sum(rank.poll() is None for rank in each) > (words[1] == "stall"):
                time.sleep(0.01)
            for rank in each:
                rank.kill()
            ended = [finish(rank) for rank in each]
            output, errors = "".join(r.stdout for r in ended), "".join(r.stderr for r in ended)
            return subprocess.CompletedProcess(
                words, max(abs(r.returncode) for r in ended), output, errors
            )

        try:
            with linked_hosts() as hosts:
                self.soak(run_job, sizes=(2, 4))
        except Unavailable as error:
            self.skipTest(f"it needs root, and iproute2: {error}")

    @unittest.skipUnless(Path(ON_FAKES).exists(), "the CUDA toolkit is missing")
    def test_nccl_on_fakes(self):
        self.soak(self.under_launch(ON_FAKES))

    @unittest.skipUnless(Path(ON_FAKES).exists(), "the CUDA toolkit is missing")
    def test_nccl_on_two_hosts_ends_at_the_deadline_at_the_latest(self):
        for seed, fault in enumerate(["none", "kill", "diverge", "diverge"]):
            with self.subTest(seed=seed, fault=fault):
                variables = [
                    torchrun_variables(rank, 2, 1, 1000 + seed) | {"DTENSOR_TIMEOUT": "5s"}
                    for rank in range(2)
                ]
                ranks = [start([ON_FAKES, str(seed), fault, "8"], own) for own in variables]
                events = [event for rank in ranks for event in events_in(finish(rank).stdout)]
                ends = [e["event"] + " " + e["text"] for e in events if e["event"] != "fault"]
                words = {"none": "done", "kill": "has stalled", "diverge": "made different calls"}
                self.assertEqual(len(ends), 1 if fault == "kill" else 2, events)
                self.assertTrue(all(words[fault] in end for end in ends), events)
