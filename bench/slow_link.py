"""Runs a program as two ranks, on two hosts with a link of 2 Gbit/s between them."""

import subprocess
import sys

from testing.hosts import Unavailable, linked_hosts

MPIRUN = ["mpirun", "--allow-run-as-root", "-n", "2", "--mca", "pml", "ob1"]


def main() -> int:
    try:
        with linked_hosts(rate="2gbit") as hosts:
            return subprocess.run([*hosts.spanning(MPIRUN, 1), *sys.argv[1:]]).returncode
    except Unavailable as error:
        sys.exit(f"bench: the slow link needs root, and iproute2: {error}")


if __name__ == "__main__":
    sys.exit(main())
