"""Two hosts made of network namespaces, with one link, whose counters are held to the plan."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from testing.jobs import DTENSOR, mpirun, run

IP = shutil.which("ip", path="/usr/sbin:/sbin:/usr/bin:/bin")
HOSTS = [f"dtensor-{os.getpid()}-{letter}" for letter in "ab"]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
# Stands in for ssh. A host also needs a name of its own, or MPI would share memory with it.
REMOTE_SHELL = """#!/bin/sh
shift
exec {ip} netns exec {host} unshare --uts sh -c "echo second >/proc/sys/kernel/hostname; $*"
"""


def ip(*words):
    return subprocess.run([IP, *words], capture_output=True, text=True, check=True).stdout


@unittest.skipUnless(os.geteuid() == 0 and IP, "it needs root, and iproute2")
class TwoHostsTest(unittest.TestCase):
    def setUp(self):
        if "Open MPI" not in run([*mpirun(1)[:1], "--version"]).stdout:
            self.skipTest("it uses Open MPI's options")
        try:
            for host in HOSTS:
                ip("netns", "add", host)
                self.addCleanup(ip, "netns", "delete", host)
            ip(
                "-n",
                HOSTS[0],
                "link",
                "add",
                "wire",
                "type",
                "veth",
                "peer",
                "wire",
                "netns",
                HOSTS[1],
            )
        except subprocess.CalledProcessError as error:
            self.skipTest(f"this root can't make namespaces: {error.stderr}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", address + "/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", host, "link", "set", device, "up")
        self.shell = Path(self.enterContext(tempfile.TemporaryDirectory())) / "shell"
        self.shell.write_text(REMOTE_SHELL.format(ip=IP, host=HOSTS[1]))
        self.shell.chmod(0o700)

    def link_bytes(self):
        counters = json.loads(ip("-n", HOSTS[0], "-json", "-stats", "link", "show", "wire"))[0][
            "stats64"
        ]
        return counters["rx"]["bytes"] + counters["tx"]["bytes"]

    def run_on_both(self, *words):
        command = [
            IP,
            "netns",
            "exec",
            HOSTS[0],
            *mpirun(4),
            "--host",
            ",".join(a + ":2" for a in ADDRESSES),
        ]
        command += ["--prtemca", "plm_ssh_agent", str(self.shell), "--mca", "btl", "self,sm,tcp"]
        command += ["--map-by", "ppr:2:node:oversubscribe", "--bind-to", "none"]
        before = self.link_bytes()
        ran = run([*command, DTENSOR, "run", *words, "--json"], {"OMPI_MCA_btl": "self,sm,tcp"})
        return ran, self.link_bytes() - before

    def test_the_link_carries_the_plans_bytes_and_no_more(self):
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
                self.assertIn("rank 0 of 4 on 2 hosts, with mpi", ran.stderr)
                outcome = json.loads(ran.stdout)
                self.assertTrue(outcome["verified"])
                self.assertEqual(outcome["cross_host_bytes"], planned)
                # Four calls, with the headers of TCP and MPI, and the start of the job.
                print(f"{source} to {target}: planned {4 * planned}, carried {carried}")
                self.assertGreaterEqual(carried, 4 * planned)
                self.assertLessEqual(carried, 4 * planned * 1.02 + 200_000)

    def test_shm_says_that_it_cannot_span_them(self):
        ran, _ = self.run_on_both(
            "--shape", "8", "--from", "a=4:P", "--to", "a=4:R", "--backend", "shm"
        )
        self.assertIn("shm works inside one; use mpi or nccl", ran.stderr)
        self.assertNotEqual(ran.returncode, 0)
