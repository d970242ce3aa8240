"""A dead, late or desynchronised rank raises on the others, which name it."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

import dtensor.torch
from testing.hosts import Unavailable, linked_hosts
from testing.torch_ranks import failure_of, on_ranks

# Where a test passes only because a death is noticed, the timeout is longer than the test may take.
NEVER = 3600

ACROSS_HOSTS = """
import os, sys, torch, torch.distributed as dist, dtensor.torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

dist.init_process_group("dtensor")
rank = dist.get_rank()
assert "libucp-dtensor" in open("/proc/self/maps").read()
dist.all_reduce(x := torch.full([300_000], float(rank)))
assert x.eq(6).all()
sent = dist.isend(x + rank, (rank + 1) % 4)
dist.recv(y := torch.empty_like(x), (rank - 1) % 4)
sent.wait()
assert y.eq(6 + (rank - 1) % 4).all()
whole = torch.arange(99.0).view(9, 11)
mesh = init_device_mesh("cpu", (2, 2))
cut = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
moved = dtensor.torch.redistribute(cut, mesh, [Shard(1), Shard(0)])
dtensor.torch.save({"w": moved}, sys.argv[1])
dtensor.torch.load({"w": cut.zero_()}, sys.argv[1])
assert cut.full_tensor().equal(whole)
dist.barrier()
if rank == 3:
    os._exit(0)
try:
    if rank == 1:
        dist.recv(x, 3)
    elif rank == 2:
        dist.all_reduce(x, group=mesh.get_group(1))
except dist.DistBackendError as error:
    print(error)
"""


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def sleep_until(name):
    while not Path(name).exists():
        time.sleep(0.01)


class Faults(unittest.TestCase):
    def test_a_death_is_named_by_its_global_rank(self):
        calls = {
            "all_reduce": lambda group, x: dist.all_reduce(x, group=group),
            "future": lambda group, x: (
                dist.all_reduce(x, group=group, async_op=True).get_future().wait()
            ),
            "receive": lambda group, x: dist.recv(x, 2, group),
            "send": lambda group, x: dist.send(x, 2, group),
            "new_group": lambda group, x: dist.new_group([1, 2]),
        }
        for name, call in calls.items():

            def body(rank, call=call):
                group = dist.new_group([1, 2])
                dist.barrier()
                if rank == 2:
                    sleep_until("past the barrier")
                    die()
                if rank == 1:
                    Path("past the barrier").touch()
                    return failure_of(lambda: call(group, torch.ones(4)))

            with self.subTest(name):
                self.assertRegex(
                    on_ranks(3, body, timeout=NEVER, may_die=True)[1], "rank 2 (has )?died"
                )

    def test_different_calls_fail_on_every_rank(self):
        for odd in (
            lambda: dist.all_reduce(torch.ones(5)),
            lambda: dist.all_reduce(torch.ones(4, dtype=torch.int32)),
            lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX),
            lambda: dist.all_gather([torch.ones(4) for _ in range(3)], torch.ones(4)),
            dist.barrier,
        ):
            for failure in on_ranks(
                3,
                lambda rank, odd=odd: failure_of(
                    odd if rank == 2 else lambda: dist.all_reduce(torch.ones(4))
                ),
                timeout=NEVER,
            ):
                self.assertRegex(failure, "DistBackendError: .*rank 2 made different calls")

    def test_a_message_of_another_size_fails_at_both_ends(self):
        def body(rank):
            return failure_of(
                lambda: dist.recv(torch.ones(3), 1) if rank == 0 else dist.send(torch.ones(2), 0)
            )

        received, sent = on_ranks(2, body, timeout=NEVER)
        self.assertIn("rank 1 sends 8 bytes with tag 0, but rank 0 receives 12", received)
        self.assertIn("rank 0", sent)

    def test_a_late_rank_is_named_at_each_kind_of_timeout(self):
        short = timedelta(seconds=0.2)

        def after_set_timeout(call):
            dist.group.WORLD._get_backend(torch.device("cpu")).set_timeout(short)
            call()

        def redistribute():
            dtensor.torch.redistribute(
                DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)]),
                None,
                [Replicate()],
            )

        for at, call in enumerate(
            [
                lambda: after_set_timeout(dist.barrier),
                lambda: after_set_timeout(redistribute),
                lambda: after_set_timeout(lambda: dist.send(torch.ones(1), 1)),
                lambda: dist.group.WORLD.monitored_barrier(short),
                lambda: dist.irecv(torch.ones(1), 1).wait(short),
            ]
        ):

            def body(rank, call=call):
                if rank == 1:
                    return sleep_until("failed")
                failure = failure_of(call)
                Path("failed").touch()
                return failure

            with self.subTest(at):
                self.assertRegex(
                    on_ranks(2, body, timeout=NEVER)[0], "(waited|timed out).* for rank 1"
                )

    def test_a_wait_that_times_out_leaves_its_collective_running(self):
        def body(rank):
            if rank == 1:
                sleep_until("failed")
            work = dist.all_reduce(x := torch.ones(1), async_op=True)
            if rank == 0:
                assert "timed out" in failure_of(lambda: work.wait(timedelta(seconds=0.05)))
                Path("failed").touch()
            work.wait()
            return x.item()

        self.assertEqual(on_ranks(2, body), [2, 2])

    def test_ctrl_c_stops_a_wait_and_tells_the_others(self):
        for is_async in (False, True):

            def body(rank, is_async=is_async):
                if rank == 1:
                    sleep_until("stopped")
                    return failure_of(dist.barrier)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                work = dist.barrier(async_op=True) if is_async else None
                threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
                try:
                    work.wait() if is_async else dist.barrier()
                except KeyboardInterrupt:
                    Path("stopped").touch()

            self.assertIn("rank 0: it was interrupted", on_ranks(2, body, timeout=NEVER)[1])

    def test_two_hosts_work_together_and_notice_a_death(self):
        try:
            hosts = self.enterContext(linked_hosts())
        except Unavailable as reason:
            self.skipTest(str(reason))
        folder = self.enterContext(tempfile.TemporaryDirectory())
        ranks = [
            subprocess.Popen(
                [
                    *hosts.as_torchrun(rank, 2),
                    sys.executable,
                    "-c",
                    ACROSS_HOSTS,
                    f"{folder}/saved",
                ],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(4)
        ]
        for process in ranks:
            self.addCleanup(process.kill)
        ended = [(*process.communicate(timeout=200), process.returncode) for process in ranks]
        self.assertEqual([status for _, _, status in ended], [0] * 4, ended)
        for printed, _, _ in ended[1:3]:
            self.assertRegex(printed, "rank 3 (has )?died")
