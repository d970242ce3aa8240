"""Four ranks on hosts that are made of network namespaces."""

import json
import unittest

from testing.hosts import Unavailable, linked_hosts
from testing.jobs import DTENSOR, finish, mpirun, run, start


class OnHosts:
    def make_hosts(self, rate=None, count=2):
        try:
            self.hosts = self.enterContext(linked_hosts(rate, count))
        except Unavailable as error:
            self.skipTest(f"it needs root, and iproute2: {error}")

    def run_on_both(self, *words):
        before = self.hosts.link_bytes()
        ran = self.run_job([DTENSOR, "run", *words, "--json"])
        return ran, self.hosts.link_bytes() - before

    def check_repeated_move(self, shape, source, target):
        with self.subTest(source=source, target=target):
            move = ["--shape", shape, "--from", source, "--to", target, "--repeat", "2"]
            ran = self.run_job([DTENSOR, "run", *move, "--json"])
            self.assertEqual(ran.returncode, 0, ran.stderr)
            self.assertTrue(json.loads(ran.stdout)["verified"])

    def test_the_link_carries_the_plans_bytes_and_no_more(self):
        self.make_hosts()
        for source, target in (
            ("a=4:S(0)", "a=4:R"),
            ("a=4:S(0)", "a=4:S(1)"),
            ("a=4:P", "a=4:R"),
            ("a=1:R", "a=4:R"),
            ("a=2,b=2:S(0),P", "a=2,b=2:S(0),S(1)"),
        ):
            with self.subTest(source=source, target=target):
                move = ["--shape", "2048x2048", "--from", source, "--to", target]
                plan = json.loads(
                    run([DTENSOR, "plan", *move, "--ranks-per-host", "2", "--json"]).stdout
                )
                planned = plan["summary"]["cross_host_bytes"]
                ran, carried = self.run_on_both(*move, "--repeat", "3")
                self.assertEqual(ran.returncode, 0, ran.stderr)
                self.assertIn(f"rank 0 of 4 on 2 hosts, with {self.backend}", ran.stderr)
                outcome = json.loads(ran.stdout)
                self.assertTrue(outcome["verified"])
                self.assertEqual(outcome["cross_host_bytes"], planned)
                # Four calls, with the headers of TCP and the library, and the start of the job.
                print(f"{source} to {target}: planned {4 * planned}, carried {carried}")
                self.assertGreaterEqual(carried, 4 * planned)
                self.assertLessEqual(carried, 4 * planned * 1.02 + 200_000)

    def test_swaps_on_slow_links_bring_the_right_values(self):
        # From the second call on they go pairwise, in slices that these shapes leave uneven.
        self.make_hosts("1gbit", 4)
        for shape, source, target in (
            ("2101x2050", "a=4:S(0)", "a=4:S(1)"),
            ("1029x1031", "a=4:S(0)", "a=4:R"),
            ("1031x1500", "a=4:P", "a=4:R"),
            ("1027x1025", "a=3:P", "a=4:S(1)"),
            # Only the second of four rounds is too uneven to go pairwise.
            ("71x55000", "a=4:S(0)", "a=4:R"),
            ("71x55000", "a=4:P", "a=4:S(0)"),
        ):
            self.check_repeated_move(shape, source, target)

    def test_one_way_moves_on_slow_links_bring_the_right_values(self):
        # From the second call on, all rounds but the first go in short parts.
        self.make_hosts("1gbit", 4)
        for shape, source, target in (
            ("2101x2050", "a=2:S(0)", "b=2@2:S(1)"),
            ("3x1400001", "a=1:R", "b=3@1:S(0)"),
            ("1031x2500", "a=3:P", "b=1@3:R"),
            # Some pairs swap, and others send one way.
            ("2101x2050", "a=3:S(0)", "b=3@1:S(1)"),
        ):
            self.check_repeated_move(shape, source, target)

    def test_shm_says_that_it_cannot_span_them(self):
        self.make_hosts()
        ran, _ = self.run_on_both(
            "--shape", "8", "--from", "a=4:P", "--to", "a=4:R", "--backend", "shm"
        )
        self.assertIn("shm works inside one; use ucx, mpi or nccl", ran.stderr)
        self.assertNotEqual(ran.returncode, 0)


class MpiTest(OnHosts, unittest.TestCase):
    backend = "mpi"

    def run_job(self, command):
        if "Open MPI" not in run([*mpirun(1)[:1], "--version"]).stdout:
            self.skipTest("it uses Open MPI's options")
        spanning = self.hosts.spanning(mpirun(4), ranks_per_host=4 // self.hosts.count)
        return run([*spanning, *command], {"OMPI_MCA_btl": "self,sm,tcp"})


class UcxTest(OnHosts, unittest.TestCase):
    backend = "ucx"

    def run_job(self, command):
        each = 4 // self.hosts.count
        ranks = [start([*self.hosts.as_torchrun(rank, each), *command]) for rank in range(4)]
        return next(iter([finish(rank) for rank in ranks]))
