"""One program, under every launcher. torchrun and srun are played by their variables."""

import json
import os
import socket
import time
import unittest
from contextlib import suppress
from pathlib import Path

from testing.hosts import ADDRESSES, HOSTS, IP, Unavailable, linked_hosts
from testing.jobs import (
    DTENSOR,
    SCRATCH,
    finish,
    free_port,
    launch,
    mpirun,
    run,
    start,
    torchrun_variables,
)

JOIN = "examples/join"
ON_FAKES = "testing/gpu/dtensor"
MOVE = ["run", "--shape", "64x48", "--from", "a=2,b=2:P,S(1)", "--to", "a=4:S(0)", "--json"]
NOBODY = 65534
needs_mpi = unittest.skipIf("TSAN_OPTIONS" in os.environ, "MPI is not instrumented")
needs_fakes = unittest.skipUnless(Path(ON_FAKES).exists(), "the CUDA toolkit is missing")


def srun_variables(rank, size, per_host):
    return {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_CLUSTER_NAME": os.environ["TEST_TMPDIR"],
        "SLURM_STEP_ID": "0",
        "SLURM_PROCID": str(rank),
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_NODEID": str(rank // per_host),
        "SLURM_LOCALID": str(rank % per_host),
        "SLURM_STEP_TASKS_PER_NODE": f"{per_host}(x{size // per_host})",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "DTENSOR_LISTEN": "127.0.0.1",
        "DTENSOR_PORT": free_port(),
        "NCCL_HOSTID": str(rank // per_host),
    }


def run_each(command, each, **common):
    return [finish(rank) for rank in [start(command, own | common) for own in each]]


def files_of(process):
    files = set()
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            files.add(str(path.readlink()))
    return files


def loopback_ports_of(process):
    """Those that it listens on."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    files = files_of(process)
    return {
        int(row[1][9:], 16)
        for row in rows
        if row[1].startswith("0100007F:") and row[3] == "0A" and f"socket:[{row[9]}]" in files
    }


def socket_of(process):
    """The abstract socket that the process listens on, once it does."""
    for _ in range(3000):
        files = files_of(process)
        for line in Path("/proc/net/unix").read_text().splitlines():
            *_, inode, name = line.split()
            if name.startswith("@dtensor-") and f"socket:[{inode}]" in files:
                return "\0" + name[1:]
        time.sleep(0.01)
    raise TimeoutError


def as_nobody(action):
    """Runs `action` in a process of another user, and returns that process."""
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            os.setuid(NOBODY)
            status = action()
        finally:
            os._exit(status)
    return pid


class JoinTest(unittest.TestCase):
    def assert_joined(self, output, errors, size, how):
        shard = str([size * (size + 1) // 2] * (8 // size))
        self.assertEqual(output.count(shard), size, output + errors)
        for rank in range(size):
            self.assertIn(f"dtensor: rank {rank} of {size} on 1 host, with {how}\n", errors)

    def test_alone(self):
        ran = run([JOIN])
        self.assert_joined(ran.stdout, ran.stderr, 1, "shm on cpu (no launcher)")

    def test_under_dtensor_launch(self):
        ran = run([*launch(4), JOIN])
        self.assert_joined(ran.stdout, ran.stderr, 4, "shm on cpu (dtensor launch)")

    @needs_mpi
    def test_under_mpirun(self):
        for backend in ("", "shm", "ucx"):
            ran = run([*mpirun(4), JOIN], {"DTENSOR_BACKEND": backend})
            self.assertEqual(ran.returncode, 0, ran.stderr)
            self.assert_joined(ran.stdout, ran.stderr, 4, f"{backend or 'mpi'} on cpu (mpirun)")

    def test_under_torchrun_and_srun(self):
        for name, each in (
            ("torchrun", [torchrun_variables(rank, 2, 2, 1) for rank in range(2)]),
            ("srun", [srun_variables(rank, 2, 2) for rank in range(2)]),
        ):
            ranks = run_each([JOIN], each)
            output, errors = "".join(r.stdout for r in ranks), "".join(r.stderr for r in ranks)
            self.assert_joined(output, errors, 2, f"shm on cpu ({name})")

    def test_cpu_ranks_cross_hosts_with_no_mpi(self):
        for name, each in (
            ("torchrun", [torchrun_variables(rank, 4, 2, 1) for rank in range(4)]),
            ("srun", [srun_variables(rank, 4, 2) for rank in range(4)]),
        ):
            for rank, ran in enumerate(run_each([JOIN], each)):
                self.assertEqual(
                    ran.stderr, f"dtensor: rank {rank} of 4 on 2 hosts, with ucx on cpu ({name})\n"
                )
                self.assertEqual(ran.stdout, "[10, 10]\n")

    def test_hosts_with_different_homes_need_the_variable(self):
        each = [
            torchrun_variables(rank, 2, 1, 2) | {"HOME": f"{SCRATCH}/home-{rank}"}
            for rank in range(2)
        ]
        first = start([JOIN], each[0])
        self.addCleanup(finish, first)
        self.addCleanup(first.kill)
        self.assertIn("set DTENSOR_SECRET alike on all", run([JOIN], each[1]).stderr)
        # The refused process has neither joined rank 0 nor ended it.
        secret = Path(each[0]["HOME"], ".config/dtensor/secret").read_text()
        self.assertEqual(run([JOIN], each[1] | {"DTENSOR_SECRET": secret}).stdout, "[3, 3, 3, 3]\n")

    def test_stray_connections_to_a_jobs_ports_change_nothing(self):
        command = [
            DTENSOR,
            "run",
            "--shape",
            "256x256",
            "--from",
            "a=2:P",
            "--to",
            "a=2:R",
            "--json",
            "--repeat",
            "3000",
        ]
        ranks = [start(command, torchrun_variables(rank, 2, 1, 3)) for rank in range(2)]
        visited = set()
        while ranks[0].poll() is None:
            for port in loopback_ports_of(ranks[0]) - visited:
                with suppress(ConnectionError):
                    for noise in (b"", b"G", b"GET / HTTP/1.1\r\n\r\n" * 100):
                        self.enterContext(socket.create_connection(("127.0.0.1", port))).sendall(
                            noise
                        )
                    visited.add(port)
            time.sleep(0.005)
        ended = [finish(rank) for rank in ranks]
        self.assertEqual([rank.returncode for rank in ended], [0, 0], ended)
        self.assertTrue(json.loads(ended[0].stdout)["verified"])
        self.assertTrue(visited)

    def test_torchrun_ranks_may_differ_in_restarts_and_in_the_masters_name(self):
        each = [torchrun_variables(rank, 2, 2, 1) for rank in range(2)]
        each[1] |= {"MASTER_ADDR": "localhost", "TORCHELASTIC_RESTART_COUNT": "1"}
        ranks = run_each([JOIN], each, DTENSOR_TIMEOUT="60s")
        self.assertEqual([rank.stdout for rank in ranks], ["[3, 3, 3, 3]\n"] * 2, ranks)

    def assert_restarted_nodes_meet(self, prefixes, names, **common):
        ranks = []
        for rank in range(4):
            node = rank // 2
            variables = torchrun_variables(rank, 4, 2, 8) | common
            variables |= {"MASTER_ADDR": names[node], "TORCHELASTIC_RESTART_COUNT": str(node)}
            variables |= {"DTENSOR_TIMEOUT": "60s"}
            ranks.append(start([*prefixes[node], ON_FAKES, *MOVE], variables))
        ended = [finish(rank) for rank in ranks]
        self.assertEqual([rank.returncode for rank in ended], [0] * 4, ended)
        self.assertTrue(json.loads(ended[0].stdout)["verified"])

    @needs_fakes
    def test_nccl_nodes_meet_after_a_restart_that_only_one_counted(self):
        self.assert_restarted_nodes_meet([[], []], ["127.0.0.1", "localhost"])

    @needs_fakes
    def test_nccl_nodes_reach_a_master_that_calls_itself_localhost(self):
        try:
            with linked_hosts():
                self.assert_restarted_nodes_meet(
                    [[IP, "netns", "exec", host] for host in HOSTS[:2]],
                    ["localhost", ADDRESSES[0]],
                    DTENSOR_LISTEN="",
                )
        except Unavailable as error:
            self.skipTest(str(error))

    def test_it_says_what_to_use_instead(self):
        for variables, words in (
            (torchrun_variables(0, 4, 2, 1) | {"DTENSOR_BACKEND": "shm"}, "use ucx, mpi or nccl"),
            (
                srun_variables(0, 4, 2) | {"DTENSOR_BACKEND": "mpi"},
                "with srun --mpi=pmix or mpirun, or use ucx",
            ),
            (
                torchrun_variables(0, 4, 2, 1) | {"HOME": ""},
                "set DTENSOR_SECRET alike on every host",
            ),
            (
                torchrun_variables(2, 4, 2, 1) | {"DTENSOR_TIMEOUT": "50ms"},
                "check MASTER_ADDR and the firewall",
            ),
            (
                torchrun_variables(0, 2, 2, 1) | {"DTENSOR_BACKEND": "mpi"},
                "start them with mpirun, or use shm or nccl",
            ),
            ({"DTENSOR_BACKEND": "nccl"}, "use shm, ucx or mpi"),
            ({"DTENSOR_BACKEND": "gloo"}, "DTENSOR_BACKEND: unknown backend 'gloo'"),
            ({"DTENSOR_TIMEOUT": "soon"}, "DTENSOR_TIMEOUT: can't read 'soon'"),
            (
                torchrun_variables(0, 3, 3, 1) | {"DTENSOR_TIMEOUT": "50ms"},
                "for local rank 1, 2 to join",
            ),
            (
                torchrun_variables(1, 2, 2, 1) | {"DTENSOR_TIMEOUT": "50ms"},
                "for local rank 0 to join",
            ),
        ):
            ran = run([JOIN], variables)
            self.assertIn(words, ran.stderr)
            self.assertEqual(ran.returncode, 1)

    def test_two_jobs_on_one_host_never_meet(self):
        # Each job's rank 1 comes while both of the ranks 0 are waiting.
        sizes = {1: 2, 2: 4}
        ranks = {
            (port, 0): start([JOIN], torchrun_variables(0, size, size, port))
            for port, size in sizes.items()
        }
        self.assertEqual(len({socket_of(first) for first in ranks.values()}), 2)
        twin = run([JOIN], torchrun_variables(0, 2, 2, 1))
        self.assertIn("another job with the same id", twin.stderr)
        for port, size in sizes.items():
            for rank in range(1, size):
                ranks[port, rank] = start([JOIN], torchrun_variables(rank, size, size, port))
        for (port, _), rank in ranks.items():
            self.assertEqual(finish(rank).stdout, {1: "[3, 3, 3, 3]\n", 2: "[10, 10]\n"}[port])

    def test_a_rank_that_dies_while_joining_is_named(self):
        first, second = (start([JOIN], torchrun_variables(rank, 3, 3, 3)) for rank in range(2))
        name = "@" + socket_of(first)[1:]
        while Path("/proc/net/unix").read_text().count(name) < 2:
            time.sleep(0.01)
        time.sleep(0.2)
        second.kill()
        finish(second)
        self.assertIn("rank 1 died or gave up while joining", finish(first).stderr)

    @unittest.skipUnless(os.geteuid() == 0, "it needs root, to be another user")
    def test_another_user_can_neither_join_nor_map_nor_pose_as_the_host(self):
        first = start([JOIN], torchrun_variables(0, 2, 2, 4))
        name = socket_of(first)

        def visit():
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as guest:
                guest.connect(name)
                guest.settimeout(30)
                # The host hangs up without a word, where it would wait for one of its own.
                is_refused = guest.recv(100) == b""
            return 0 if is_refused and not os.access(f"/proc/{first.pid}/fd", os.R_OK) else 1

        self.assertEqual(os.waitpid(as_nobody(visit), 0)[1], 0)
        self.assertEqual(run([JOIN], torchrun_variables(1, 2, 2, 4)).stdout, finish(first).stdout)

        def pose():
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as host:
                host.bind(name)
                host.listen()
                host.settimeout(30)
                return len(host.accept()[0].recv(1000))

        impostor = as_nobody(pose)
        self.assertIn("another user's process", run([JOIN], torchrun_variables(1, 2, 2, 4)).stderr)
        self.assertEqual(os.waitpid(impostor, 0)[1], 0)

    @needs_mpi
    def test_the_command_starts_mpirun_or_runs_under_it(self):
        for command in ([DTENSOR, *MOVE, "--backend", "mpi"], [*mpirun(5), DTENSOR, *MOVE]):
            outcome = json.loads(run([*command, "--ranks-per-host", "2"]).stdout)
            self.assertEqual((outcome["verified"], outcome["backend"]), (True, "mpi"))
            self.assertGreater(outcome["cross_host_bytes"], 0)
        self.assertIn(
            "need 4 ranks, and mpirun started 2", run([*mpirun(2), DTENSOR, *MOVE]).stderr
        )

    def test_the_command_starts_ucx_ranks(self):
        ran = run([DTENSOR, *MOVE, "--backend", "ucx", "--ranks-per-host", "2"])
        outcome = json.loads(ran.stdout)
        self.assertEqual((outcome["verified"], outcome["backend"], ran.stderr), (True, "ucx", ""))
        self.assertGreater(outcome["cross_host_bytes"], 0)

    @needs_fakes
    def test_nccl_is_picked_where_there_are_gpus(self):
        commands = [[ON_FAKES, *MOVE, "--backend", "nccl"], [*launch(4), ON_FAKES, *MOVE]]
        if "TSAN_OPTIONS" not in os.environ:
            commands.append([*mpirun(4), ON_FAKES, *MOVE])
        for command in commands:
            ran = run(command)
            self.assertRegex(ran.stdout, r'(?s)"verified": true.*"backend": "nccl"', ran.stderr)
            self.assertEqual(ran.returncode, 0, ran.stderr)
        for each in (
            [torchrun_variables(rank, 4, 2, 5) for rank in range(4)],
            [srun_variables(rank, 4, 2) for rank in range(4)],
        ):
            first = run_each([ON_FAKES, *MOVE], each)[0]
            self.assertIn("rank 0 of 4 on 2 hosts, with nccl on cuda:0", first.stderr)
            self.assertTrue(json.loads(first.stdout)["verified"])

    @needs_fakes
    def test_nccl_hosts_of_different_jobs_never_meet(self):
        each = [torchrun_variables(0, 4, 2, 6), torchrun_variables(1, 4, 2, 6)]
        each += [torchrun_variables(2, 4, 2, 7), torchrun_variables(3, 4, 2, 7)]
        ranks = run_each([ON_FAKES, *MOVE], each, DTENSOR_TIMEOUT="3s")
        self.assertEqual([rank.returncode for rank in ranks], [1] * 4)
        self.assertRegex(ranks[0].stderr, "for rank 2 and 1 other to join")
        self.assertRegex(ranks[2].stderr, "is another job")

    @needs_fakes
    def test_our_launcher_runs_on_any_number_of_gpus(self):
        for count in range(5):
            ran = run([*launch(4), ON_FAKES, *MOVE], {"FAKE_GPU_COUNT": str(count)})
            self.assertIn("with nccl on cuda" if count == 4 else "with shm on cpu", ran.stderr)
            self.assertIn('"verified": true', ran.stdout)
        own_gpu = {"FAKE_GPU_COUNT": "1", "CUDA_VISIBLE_DEVICES": "0"}
        self.assertIn("have the same GPU", run([*launch(4), ON_FAKES, *MOVE], own_gpu).stderr)

    @needs_fakes
    def test_an_nccl_that_cannot_abort_is_refused(self):
        ran = run([ON_FAKES, *MOVE, "--backend", "nccl"], {"FAKE_NCCL_VERSION": "22105"})
        self.assertIn("this is NCCL 2.21.5, and dtensor needs 2.22", ran.stderr)
        self.assertNotEqual(ran.returncode, 0)

    @needs_fakes
    def test_nccl_may_be_made_non_blocking_but_its_splits_must_share(self):
        command = [ON_FAKES, *MOVE, "--backend", "nccl"]
        self.assertTrue(json.loads(run(command, {"NCCL_COMM_BLOCKING": "0"}).stdout)["verified"])
        ran = run(command, {"NCCL_COMM_SPLIT_SHARE_RESOURCES": "0"})
        self.assertIn("NCCL_COMM_SPLIT_SHARE_RESOURCES=0, a dead peer would hang", ran.stderr)
        self.assertNotEqual(ran.returncode, 0)

    @needs_fakes
    def test_ranks_share_a_gpu_only_if_asked_to(self):
        command = [ON_FAKES, *MOVE, "--backend", "nccl"]
        for count, words in (
            ("0", "nccl needs a GPU"),
            ("1", "have the same GPU"),
            ("2", "4 ranks and 2 GPUs"),
        ):
            ran = run(command, {"FAKE_GPU_COUNT": count})
            self.assertIn(words, ran.stderr)
            self.assertEqual(ran.returncode, 2)
        self.assertTrue(
            json.loads(run([*command, "--share-gpus"], {"FAKE_GPU_COUNT": "1"}).stdout)["verified"]
        )
