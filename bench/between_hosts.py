"""Times moves of four ranks on 2 Gbit/s links, beside PyTorch and Open MPI, as rows of JSON."""

import contextlib
import itertools
import json
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from bench.bare_tcp import BareTcp, Step
from bench.programs import BUILT, KEEP_PAGES, Command, ours, python
from testing.hosts import Hosts, Unavailable, linked_hosts

MESH = "a=2,b=2:"
LINK_BYTES_PER_SECOND = 250e6
# What a small message takes over TCP, between ranks that share cores.
LATENCY = "50us"
MPIRUN = ["mpirun", "--allow-run-as-root", "-n", "4", "--mca", "pml", "ob1"]
# Ranks share cores here. dtensor yields them by itself, and Open MPI must be told to.
YIELDING = ["--mca", "mpi_yield_when_idle", "1"]
COLLECTIVES = [
    ("S(0),S(0)", "R,R"),
    ("P,P", "R,R"),
    ("P,P", "S(0),S(0)"),
    ("S(0),S(0)", "S(1),S(1)"),
]
COLLECTIVE_SIDES = {"4 KiB": 32, "64 MiB": 4096}
ALL_PAIRS_SIDE = 1024
# By work: the route of its bare messages in mpi_hosts_bench.cc.
BARE_ROUTES = {
    "4x1, 4 KiB": "grid",
    "4x1, all pairs, 4 MiB": "swap",
    "4x1, 64 MiB": "pairwise",
    "2x2, 64 MiB": "two-hosts",
}
# A small move's time drifts by 2x within a minute, so its contenders take short turns.
SMALL_TURNS = 5


class Move(NamedTuple):
    work: str
    tensors: int
    side: int
    source: str
    target: str


def plan_of(move: Move, ranks_per_host: int, bytes_per_second: float) -> Any:
    words = (
        f"plan --shape {move.side}x{move.side} --dtype f32 --from {move.source} --to {move.target}"
        f" --json --transfers --ranks-per-host {ranks_per_host}"
        f" --inter-host-bandwidth {bytes_per_second / 1e6:.0f}MB/s --inter-host-latency {LATENCY}"
    )
    return json.loads(subprocess.check_output([BUILT / "cli/dtensor", *words.split()]))


def crossing(move: Move, plan: Any, ranks_per_host: int) -> list[Step]:
    steps: list[Step] = []
    for step in plan["tensors"][0]["steps"]:
        flows: Counter[tuple[int, int]] = Counter()
        for transfer in step["transfers"]:
            source, target = transfer["from_rank"], transfer["to_rank"]
            if source // ranks_per_host != target // ranks_per_host:
                flows[source, target] += 4 * move.tensors * math.prod(transfer["sizes"])
        steps.append(flows)
    return steps


def bytes_of_busiest_link(steps: Sequence[Step], ranks_per_host: int) -> int:
    load: Counter[tuple[int, int]] = Counter()
    for step in steps:
        for pair, size in step.items():
            for end, rank in enumerate(pair):
                load[end, rank // ranks_per_host] += size
    return max(load.values())


def measure_rate(wire: BareTcp, ranks_per_host: int) -> float:
    """In bytes a second, as a user would before estimating: two hosts swap 4 MiB."""
    size = 4 << 20
    swap = {(0, ranks_per_host): size, (ranks_per_host, 0): size}
    return size / wire.microseconds([swap], 9) * 1e6


def report_limits(move: Move, plan: Any, ranks_per_host: int, wire: BareTcp) -> None:
    steps = crossing(move, plan, ranks_per_host)
    times = {
        "the link": bytes_of_busiest_link(steps, ranks_per_host) / LINK_BYTES_PER_SECOND * 1e6,
        "the estimate": move.tensors * plan["summary"]["estimated_seconds"] * 1e6,
    }
    if move.side == COLLECTIVE_SIDES["64 MiB"]:
        times["bare TCP"] = wire.least_microseconds(steps, 3)
    case = f"{move.source}->{move.target}".replace(MESH, "")
    for contender, us in times.items():
        row = {"work": move.work, "case": case, "contender": contender, "us": us}
        print(json.dumps(row), flush=True)


def moves_for(place: str) -> list[Move]:
    def layouts(*placements: str) -> list[str]:
        return [MESH + ",".join(pair) for pair in itertools.product(placements, repeat=2)]

    pairs = itertools.product(layouts("S(0)", "S(1)", "R", "P"), layouts("S(0)", "S(1)", "R"))
    return [
        *(Move(f"{place}, all pairs, 4 MiB", 1, ALL_PAIRS_SIDE, *pair) for pair in pairs),
        *(
            Move(f"{place}, {size}", 1, side, MESH + source, MESH + target)
            for size, side in COLLECTIVE_SIDES.items()
            for source, target in COLLECTIVES
        ),
        Move(f"{place}, state dict", 64, 512, MESH + "S(0),S(0)", MESH + "R,S(1)"),
        Move(f"{place}, between meshes", 1, 4096, "a=2:S(0)", "b=2@2:S(1)"),
    ]


def run_together(commands: Sequence[Command]) -> None:
    started = [subprocess.Popen(command) for command in commands]
    try:
        if any(process.wait() != 0 for process in started):
            sys.exit(f"bench: {' '.join(map(str, commands[0][:30]))} failed")
    finally:
        for process in started:
            process.kill()


def compare(hosts: Hosts) -> None:
    each = 4 // hosts.count
    place = f"{hosts.count}x{each}"
    small: list[str] = []
    large: list[str] = []
    with contextlib.closing(BareTcp(4, each)) as wire:
        rate = measure_rate(wire, each)
        for move in moves_for(place):
            plan = plan_of(move, each, rate)
            if plan["summary"]["cross_host_bytes"] > 0:
                report_limits(move, plan, each, wire)
                (small if move.side == COLLECTIVE_SIDES["4 KiB"] else large).extend(map(str, move))
    on_hosts = [hosts.as_torchrun(rank, each) for rank in range(4)]
    mpirun = hosts.spanning(MPIRUN, each)
    peer: Command = [*KEEP_PAGES, BUILT / "bench/mpi_hosts_bench"]

    def run_bare(work: str, side: int) -> None:
        if work in BARE_ROUTES:
            run_together([[*mpirun, *peer, work, str(side), BARE_ROUTES[work]]])

    for size, words in [("64 MiB", large), *SMALL_TURNS * [("4 KiB", small)]]:
        run_together([[*start, *ours("between-hosts", "ucx", *words)] for start in on_hosts])
        run_together([[*mpirun, *ours("between-hosts", "mpi", *words)]])
        work, side = f"{place}, {size}", COLLECTIVE_SIDES[size]
        run_together([[*mpirun, *YIELDING, *peer, work, str(side)]])
        run_bare(work, side)
    run_bare(f"{place}, all pairs, 4 MiB", ALL_PAIRS_SIDE)
    # PyTorch can't move between meshes, which is the last case.
    run_together(
        [
            [*start, "GLOO_SOCKET_IFNAME=wire", *python("torch_moves", "hosts", *large[:-5])]
            for start in on_hosts
        ]
    )


def main() -> None:
    try:
        for count in (4, 2):
            with linked_hosts("2gbit", count) as hosts:
                # Linux's default. With BBR, any contender stalls now and then for 100 ms.
                hosts.use_congestion_control("cubic")
                compare(hosts)
    except Unavailable as error:
        sys.exit(f"bench: several hosts need root, and iproute2: {error}")


if __name__ == "__main__":
    main()
