"""Times the five basic moves between two hosts, on ucx and on mpi, and prints rows of JSON."""

import json
import subprocess
import sys

from bench.programs import BUILT
from bench.slow_link import MPIRUN
from testing.hosts import Hosts, Unavailable, linked_hosts

MOVES = [("S(0)", "R"), ("S(1)", "R"), ("S(0)", "S(1)"), ("P", "R"), ("P", "S(1)")]
# Both hosts are this machine, so no launcher would keep the two ranks apart.
ON_OWN_CORE = ["sh", "-c", 'exec taskset -c "${RANK:-$OMPI_COMM_WORLD_RANK}" "$@"', "sh"]
# By link: its rate, and for each size of tensor its side and repeats.
LINKS = {
    "unlimited link": (None, {"1 MiB": (512, 200), "64 MiB": (4096, 7)}),
    "2 Gbit/s": ("2gbit", {"1 MiB": (512, 20), "64 MiB": (4096, 1)}),
}


def microseconds(commands: list[list[str]]) -> float:
    """Runs them at once, and takes the time that the first prints."""
    started = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        for command in commands
    ]
    outputs = [process.communicate() for process in started]
    if any(process.returncode != 0 for process in started):
        sys.exit(f"{outputs[0][1].decode()}bench: {' '.join(commands[0])} failed")
    return float(json.loads(outputs[0][0])["median_us"])


def compare(hosts: Hosts, work: str, side: int, repeats: int, turns: int) -> None:
    for source, target in MOVES:
        run = [
            *ON_OWN_CORE,
            str(BUILT / "cli/dtensor"),
            "run",
            "--shape",
            f"{side}x{side}",
            "--json",
        ]
        run += ["--from", f"a=2:{source}", "--to", f"a=2:{target}", "--repeat", str(repeats)]
        for backend, starts in turns * [
            ("ucx", [hosts.as_torchrun(rank, 1) for rank in range(2)]),
            ("mpi", [hosts.spanning(MPIRUN, 1)]),
        ]:
            time = microseconds([[*start, *run, "--backend", backend] for start in starts])
            row = {"work": work, "case": f"{source} to {target}", "us": time}
            print(json.dumps(row | {"contender": f"dtensor, {backend}"}), flush=True)


def main() -> None:
    try:
        for link, (rate, sizes) in LINKS.items():
            with linked_hosts(rate) as hosts:
                # With no limit the cores decide, and they vary from run to run.
                for size, (side, repeats) in sizes.items():
                    compare(hosts, f"{size}, {link}", side, repeats, 1 if rate else 3)
    except Unavailable as error:
        sys.exit(f"bench: two hosts need root, and iproute2: {error}")


if __name__ == "__main__":
    main()
