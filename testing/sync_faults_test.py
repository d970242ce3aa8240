"""Kills and stops the ranks of a trainer and its servers, at seeded moments, and checks that no
server ever holds other weights than it says, and that nobody else is held up."""

import os
import random
import signal
import subprocess
import tempfile
import threading
import time
import unittest
import uuid
from collections import Counter

from testing import jobs

FAULTS = int(os.environ["SYNC_FAULTS"])
PATIENCE = 60


class Job:
    def __init__(self, size, *words):
        self.size, self.words = size, words
        self.step, self.versions, self.mixed, self.complaints = -1, 0, 0, []
        variables = {"DTENSOR_WORLD_SIZE": str(size), "DTENSOR_JOB": uuid.uuid4().hex}
        self.ranks = [
            jobs.start(
                ["testing/sync_rank", *map(str, words)], variables | {"DTENSOR_RANK": str(rank)}
            )
            for rank in range(size)
        ]
        self.readers = [threading.Thread(target=self.read, args=[rank]) for rank in self.ranks]
        for reader in self.readers:
            reader.start()

    def read(self, rank):
        for line in rank.stdout:
            if line.strip().isdigit():
                self.step, self.versions = int(line), self.versions + 1
            elif line == "mixed\n":
                self.mixed += 1
            else:
                self.complaints.append(line)

    def end(self):
        for rank, reader in zip(self.ranks, self.readers, strict=True):
            rank.kill()
            reader.join()
            rank.communicate()


class SyncFaults(unittest.TestCase):
    def start(self, role, size, *words):
        self.jobs[role] = Job(size, *words)

    def start_trainer(self):
        self.first_step += 1_000_000
        size = self.random.choice([1, 2, 2, 3])
        self.start("trainer", size, "publish", *self.place, self.first_step, self.snapshots)

    def await_progress(self, roles):
        """Each must get a version that is published from now on."""
        deadline = time.monotonic() + PATIENCE
        wanted = max(self.jobs["trainer"].step + 2, self.first_step)
        while late := [role for role in roles if self.jobs[role].step < wanted]:
            for role in roles:
                self.assertEqual(self.jobs[role].complaints, [], f"{role}, after {self.fault}")
                for rank in self.jobs[role].ranks:
                    if rank.poll() is not None:
                        self.fail(f"{role} ended after {self.fault}: {rank.stderr.read()}")
            self.assertLess(time.monotonic(), deadline, f"{late} stuck after {self.fault}")
            time.sleep(0.005)

    def kill(self, role, rank):
        job = self.jobs[role]
        rank.kill()
        # The others of its job must notice by themselves.
        for other in job.ranks:
            try:
                other.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                self.fail(f"a rank hangs after {self.fault}")
        job.end()
        self.assertEqual([line for line in job.complaints if not line.startswith("ended")], [])
        self.counts.update(versions=job.versions * (role != "trainer"), mixed=job.mixed)
        if role == "trainer":
            # Long enough for some pulls to give up.
            time.sleep(self.random.choice([0, 0.1]))
            return self.start_trainer()
        self.await_progress(self.jobs.keys() - {role})
        self.start(role, job.size, *job.words)

    def stop(self, role, rank):
        rank.send_signal(signal.SIGSTOP)
        if role != "trainer":
            self.await_progress(self.jobs.keys() - {role})
        # Now and then, for longer than a lease.
        time.sleep(2.5 if self.random.random() < 0.02 else self.random.random() * 0.05)
        rank.send_signal(signal.SIGCONT)

    def run_faults(self, count, snapshots):
        self.random = random.Random(f"{os.environ.get('SYNC_SEED', 0)} {snapshots}")
        self.place = uuid.uuid4().hex, self.enterContext(tempfile.TemporaryDirectory())
        self.jobs, self.first_step, self.snapshots, self.counts = {}, 0, snapshots, Counter()
        self.addCleanup(lambda: [job.end() for job in self.jobs.values()])
        self.start("near", 2, "pull", *self.place, "x=2:S(1)", "512KiB", "host")
        self.start_trainer()
        self.start("far", 2, "pull", *self.place, "x=2:R", "512KiB", "network")
        self.start("roomy", 1, "pull", *self.place, "x=1:R", "16MiB", "network")
        self.fault = "the start"
        for number in range(count):
            self.await_progress(self.jobs)
            time.sleep(self.random.random() * 0.02)
            role = self.random.choice(["trainer", *sorted(self.jobs)])
            act = self.random.choice([self.kill, self.stop])
            self.fault = f"fault {number}, a {act.__name__} of {role}"
            self.counts[act.__name__] += 1
            act(role, self.random.choice(self.jobs[role].ranks))
            self.assertEqual(self.jobs["roomy"].mixed, 0, self.fault)
        self.await_progress(self.jobs)
        print(dict(self.counts))

    def test_with_two_snapshots(self):
        self.run_faults(FAULTS * 4 // 5, snapshots=2)

    def test_with_none(self):
        self.run_faults(FAULTS // 5, snapshots=0)
