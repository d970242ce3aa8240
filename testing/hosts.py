"""Network namespaces as hosts: two with a link, or four at a switch. It needs root and iproute2."""

import ctypes
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

SYSTEM_PATH = "/usr/sbin:/sbin:/usr/bin:/bin"
IP = shutil.which("ip", path=SYSTEM_PATH) or "ip"
TC = shutil.which("tc", path=SYSTEM_PATH) or "tc"
*HOSTS, SWITCH = (f"dtensor-{os.getpid()}-{name}" for name in "1234s")
ADDRESSES = [f"10.77.0.{number}" for number in "1234"]
SEGMENT_BYTES = 1448  # What TCP carries in a frame of 1,500 bytes.
# Stands in for ssh. A host also needs a name of its own, or MPI would share memory with it.
REMOTE_SHELL = """#!/bin/sh
number=${{1##*.}}
shift
rename="echo host$number >/proc/sys/kernel/hostname"
exec {ip} netns exec {prefix}$number unshare --uts sh -c "$rename; $*"
"""


class Unavailable(Exception):
    """This user or this kernel can't make the hosts."""


def ip(*words: str) -> str:
    try:
        return subprocess.run([IP, *words], capture_output=True, text=True, check=True).stdout
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"ip {' '.join(words)}: {error.stderr.strip()}") from error
    except FileNotFoundError as error:
        raise Unavailable("iproute2 is not installed") from error


def use_network_of(host: int) -> None:
    with open(f"/run/netns/{HOSTS[host]}") as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0) != 0:
            raise Unavailable(f"can't enter {HOSTS[host]}")


def enter(host: int) -> None:
    """Moves this thread, and those that it starts, to that host. It needs Python 3.12."""
    use_network_of(host)
    # UCX looks for the link in /sys, so the thread gets its own, as `ip netns exec` would give it.
    os.unshare(os.CLONE_NEWNS)  # type: ignore[attr-defined]
    for words in (["--make-rslave", "/"], ["-t", "sysfs", HOSTS[host], "/sys"]):
        subprocess.run([shutil.which("mount", path=SYSTEM_PATH) or "mount", *words], check=True)
    # The hosts have no other network, so UCX is left to find the link.
    for name in ("UCX_NET_DEVICES", "UCX_TLS"):
        os.environ.pop(name, None)


def socket_on(host: int) -> socket.socket:
    """A socket stays on the host where it was made, whichever thread uses it."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(use_network_of, host).result()
        return thread.submit(socket.socket).result()


def resent_segments(host: str) -> int:
    lines = ip("netns", "exec", host, "cat", "/proc/net/snmp").splitlines()
    names, values = (line.split() for line in lines if line.startswith("Tcp:"))
    return int(values[names.index("RetransSegs")])


@dataclass(frozen=True)
class Hosts:
    remote_shell: Path
    count: int

    def spanning(self, mpirun: list[str], ranks_per_host: int) -> list[str]:
        """Makes a command of Open MPI's mpirun start its ranks on all the hosts."""
        command = [IP, "netns", "exec", HOSTS[0], *mpirun, "--mca", "btl", "self,sm,tcp"]
        command += [
            "--host",
            ",".join(f"{address}:{ranks_per_host}" for address in ADDRESSES[: self.count]),
        ]
        command += ["--prtemca", "plm_ssh_agent", str(self.remote_shell), "--bind-to", "none"]
        command += ["--prtemca", "plm_ssh_no_tree_spawn", "1"]
        return [*command, "--map-by", f"ppr:{ranks_per_host}:node:oversubscribe"]

    def as_torchrun(self, rank: int, ranks_per_host: int) -> list[str]:
        """What to put before a command, to start it on its host as torchrun would."""
        variables = {
            "RANK": rank,
            "WORLD_SIZE": self.count * ranks_per_host,
            "LOCAL_RANK": rank % ranks_per_host,
            "LOCAL_WORLD_SIZE": ranks_per_host,
            "MASTER_ADDR": ADDRESSES[0],
            "MASTER_PORT": 29500,
            "DTENSOR_SECRET": f"only these hosts know {os.getpid()}",
        }
        # The hosts have no other network, so UCX is left to find the link.
        command = [
            IP,
            "netns",
            "exec",
            HOSTS[rank // ranks_per_host],
            "env",
            "-uUCX_NET_DEVICES",
            "-uUCX_TLS",
        ]
        return [*command, *(f"{name}={value}" for name, value in variables.items())]

    def use_congestion_control(self, name: str) -> None:
        for host in HOSTS[: self.count]:
            ip("-n", host, "route", "replace", "10.77.0.0/24", "dev", "wire", "congctl", name)

    def link_bytes(self) -> int:
        """Without what TCP sent again, as it does when two cores reorder the link's packets."""
        (wire,) = json.loads(ip("-n", HOSTS[0], "-json", "-stats", "link", "show", "wire"))
        carried = int(wire["stats64"]["rx"]["bytes"] + wire["stats64"]["tx"]["bytes"])
        return carried - SEGMENT_BYTES * sum(resent_segments(host) for host in HOSTS[: self.count])


@contextmanager
def linked_hosts(rate: str | None = None, count: int = 2) -> Iterator[Hosts]:
    """`rate` limits each direction of each host's link, as in "2gbit"."""
    hosts = HOSTS[:count]
    ends = [(host, "wire") for host in hosts]
    with ExitStack() as cleanup:
        for host in hosts if count == 2 else [*hosts, SWITCH]:
            ip("netns", "add", host)
            cleanup.callback(ip, "netns", "delete", host)
        if count == 2:
            ip(
                "-n",
                hosts[0],
                "link",
                "add",
                "wire",
                "type",
                "veth",
                "peer",
                "wire",
                "netns",
                hosts[1],
            )
        else:
            ip("-n", SWITCH, "link", "add", "switch", "up", "type", "bridge")
            for number, host in enumerate(hosts):
                ends.append((SWITCH, port := f"port{number}"))
                ip("-n", SWITCH, "link", "add", port, "type", "veth", "peer", "wire", "netns", host)
                ip("-n", SWITCH, "link", "set", port, "master", "switch")
        for host, address in zip(hosts, ADDRESSES, strict=False):
            ip("-n", host, "address", "add", address + "/24", "dev", "wire")
            ip("-n", host, "link", "set", "lo", "up")
        for host, device in ends:
            ip("-n", host, "link", "set", device, "up")
            if rate:
                bucket = ["tbf", "rate", rate, "burst", "128kb", "latency", "50ms"]
                ip("netns", "exec", host, TC, "qdisc", "add", "dev", device, "root", *bucket)
        # The kernel takes up to a second to call a link running, and UCX uses no other.
        for host, device in ends:
            while " state UP " not in ip("-n", host, "link", "show", device):
                time.sleep(0.02)
        shell = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "shell"
        shell.write_text(REMOTE_SHELL.format(ip=IP, prefix=SWITCH[:-1]))
        shell.chmod(0o700)
        yield Hosts(shell, count)
