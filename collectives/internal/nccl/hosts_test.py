"""NCCL ranks on different hosts get an error, and never wrong data. Each is a process."""

import itertools
import unittest

from testing.jobs import finish, start, torchrun_variables

RANK = "collectives/internal/nccl/scripted_rank"
JOBS = itertools.count(1)
SUM = "all_reduce in place (sum) of f32[2x3] on ranks"
AVG = "all_reduce in place (avg) of f32[2x3] on ranks"


def differ(a, call_a, b, call_b):
    return (
        f"rank {a} and rank {b} made different calls: "
        f"rank {a} is in {call_a}, but rank {b} is in {call_b}"
    )


def garbage(sender, receiver):
    return f"read failed: rank {sender} has failed, so what rank {receiver} received in "


class HostsTest(unittest.TestCase):
    def run_scripts(self, *scripts, per_host=1, **variables):
        """Each rank's output. No rank goes past its one pause until all have reached theirs."""
        job = next(JOBS)
        ranks = [
            start(
                [RANK, *script.split(", ")],
                torchrun_variables(rank, len(scripts), per_host, job) | variables,
            )
            for rank, script in enumerate(scripts)
        ]
        for rank in ranks:
            self.addCleanup(rank.kill)
        for rank in ranks:
            self.assertEqual(rank.stdout.readline(), "paused\n")
        for rank in ranks:
            rank.stdin.write("\n")
            rank.stdin.flush()
        ended = [finish(rank) for rank in ranks]
        self.errors = [rank.stderr for rank in ended]
        self.assertNotIn("broken contract", "".join(self.errors))
        return [rank.stdout.strip() for rank in ended]

    def test_equal_calls_pass(self):
        scripts = [
            f"pause, relay 0 2 3 1, sum 0 1 2 3, sum {pair}, read"
            for pair in ("0 1", "0 1", "2 3", "2 3")
        ]
        for variables in ({}, {"CHECK_CALLS": "1"}):
            self.assertEqual(self.run_scripts(*scripts, per_host=2, **variables), ["read 8"] * 4)

    def test_different_transfers_of_one_size_fail_both_ends(self):
        error = differ(0, "send of f32[2x3] to rank 1", 1, "receive of f32[3x2] from rank 0")
        for output in self.run_scripts(
            "pause, send 1, synchronize", "reshape, pause, receive 0, read"
        ):
            self.assertIn(error, output)

    def test_different_collectives_of_one_size_fail_every_member(self):
        outputs = self.run_scripts(
            "pause, sum 0 1 2, read", "pause, sum 0 1 2, barrier 0 1 2", "pause, avg 0 1 2, read"
        )
        for rank, output in zip((0, 1, 0), outputs, strict=True):
            self.assertIn(differ(rank, f"{SUM} 0,1,2", 2, f"{AVG} 0,1,2"), output)

    def test_the_watchdog_finds_a_difference_while_the_host_waits_for_something_else(self):
        outputs = self.run_scripts("pause, sum 0 1, receive 1, synchronize", "pause, avg 0 1, read")
        self.assertIn(differ(0, f"{SUM} 0,1", 1, f"{AVG} 0,1"), outputs[0])

    def test_a_result_that_outlives_its_world_is_judged_too(self):
        outputs = self.run_scripts("sum 0 1, pause, leave, read", "pause, avg 0 1, read")
        error = differ(0, f"{SUM} 0,1", 1, f"{AVG} 0,1")
        self.assertEqual(outputs[0], f"read failed: {error}")
        self.assertIn(f"dtensor: rank 0 left a failed world: {error}\n", self.errors[0])

    def test_check_calls_fails_the_call_itself_whatever_the_sizes(self):
        error = differ(0, f"{SUM} 0,1", 1, "barrier on ranks 0,1")
        self.assertEqual(
            self.run_scripts("pause, sum 0 1", "pause, barrier 0 1", CHECK_CALLS="1"),
            [f"sum 0 1 failed: {error}", f"barrier 0 1 failed: {error}"],
        )

    # In the rest, rank 0 waits for data that never comes. Its abort sends on what it has instead,
    # through calls that every host has enqueued by then.

    def test_garbage_is_refused_after_a_relay_through_a_healthy_host(self):
        outputs = self.run_scripts(
            "receive 2, send 1, pause, fail",
            "receive 0, send 2, pause, read",
            "receive 1, pause, read",
        )
        self.assertIn(garbage(0, 1), outputs[1])
        self.assertIn(garbage(1, 2), outputs[2])

    def test_garbage_is_refused_after_a_relay_inside_one_call(self):
        relay = "relay 0 1 2, pause"
        outputs = self.run_scripts(f"receive 2, {relay}, fail", f"{relay}, read", f"{relay}, read")
        self.assertIn(garbage(1, 2), outputs[2])

    def test_garbage_is_refused_after_a_relay_between_two_ranks_of_a_host(self):
        # Here it is the watchdog that gives up, since rank 1 has left.
        outputs = self.run_scripts(
            "receive 1, send 2, pause, synchronize",
            "pause",
            "receive 0, send 3, pause, read",
            "receive 2, send 4, pause, read",
            "receive 3, pause, read",
            "pause",
            per_host=2,
        )
        self.assertIn(garbage(0, 2), outputs[3])
        self.assertIn(garbage(3, 4), outputs[4])

    def test_an_aborted_member_fails_a_whole_collective(self):
        rest = "sum 0 1 2, pause, read"
        outputs = self.run_scripts("receive 2, sum 0 1 2, pause, fail", rest, rest)
        self.assertIn(garbage(0, 1), outputs[1])
        self.assertIn(garbage(0, 2), outputs[2])

    def test_a_healthy_member_that_adds_garbage_fails_a_collective(self):
        outputs = self.run_scripts(
            "receive 1, send 2, pause, fail",
            "pause",
            "receive 0, sum 2 3, pause, read",
            "sum 2 3, pause, read",
        )
        self.assertIn(garbage(2, 3), outputs[3])
