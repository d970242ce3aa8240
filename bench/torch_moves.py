"""PyTorch DTensor's side of the moves.

Usage: torch_moves cases SIDE... | crowded | state-dict | hosts WORD...
"""

import itertools
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)

from bench import peer
from bench.torch_ranks import on_ranks, report_slowest

PLACEMENTS = {"S(0)": Shard(0), "S(1)": Shard(1), "R": Replicate(), "P": Partial()}
CROWDED = ["S(0),S(1)->R,R", "S(0),S(1)->S(1),S(0)", "P,S(1)->S(0),S(0)", "S(0),P->S(0),R"]


class Move:
    """Repeats alternate between a pattern and its negation. Each addend is another multiple."""

    def __init__(self, mesh: Any, shape: Sequence[int], text: str) -> None:
        def placements(side: str) -> list[Any]:
            return [PLACEMENTS[name] for name in side.split(",")]

        def own_part(side: str) -> Any:
            return distribute_tensor(whole, mesh, placements(side), src_data_rank=None).to_local()

        held, wanted = text.split("->")
        whole = (torch.arange(math.prod(shape)) % 1_000_003).float().reshape(shape)
        addends, own = 1, 0
        for axis, name in enumerate(held.split(",")):
            if name == "P":
                addends *= mesh.size(axis)
                own = own * mesh.size(axis) + mesh.get_local_rank(axis)
        self.original = own_part(held.replace("P", "R")).contiguous() * (1 + own)
        self.expected = own_part(wanted) * (addends * (1 + addends) // 2)
        self.target = placements(wanted)
        self.source = DTensor.from_local(
            self.original.clone(), mesh, placements(held), shape=whole.shape, stride=whole.stride()
        )


def by_pytorch(moves: Sequence[Move]) -> list[Any]:
    # Those of a batch are all started before any is waited for.
    started = [m.source.redistribute(placements=m.target, async_op=len(moves) > 1) for m in moves]
    parts = [tensor.to_local() for tensor in started]
    return [part.wait() if hasattr(part, "wait") else part for part in parts]


BY_PYTORCH = {"PyTorch": by_pytorch}


def measure(
    work: str,
    case: str,
    moves: Sequence[Move],
    ways: Mapping[str, Callable[[Sequence[Move]], list[Any]]] = BY_PYTORCH,
    most_crowded_repeats: int = 9,
    is_on_links: bool = False,
) -> None:
    """The contenders of `ways` take turns, so that a slow spell meets them all."""
    turns = itertools.cycle(ways.values())

    def sign(repeat: int) -> int:
        return -1 if repeat // len(ways) % 2 else 1

    def rewrite(repeat: int) -> None:
        for move in moves:
            torch.mul(move.original, sign(repeat), out=move.source.to_local())

    starts: list[float] = []

    def redistribute() -> list[Any]:
        starts.append(time.perf_counter() * 1e6)
        return next(turns)(moves)

    def check(repeat: int, results: list[Any]) -> None:
        for move, result in zip(moves, results, strict=True):
            peer.expect(torch.equal(result, move.expected * sign(repeat)), case)

    size = sum(4 * move.source.numel() for move in moves)
    repeats, warm_ups = peer.repeats_for(size), peer.WARM_UPS
    if is_on_links:
        repeats, warm_ups = peer.repeats_on_links(size), 1
    elif dist.get_world_size() > 2:
        repeats = min(repeats, most_crowded_repeats)
    repeats, warm_ups = repeats * len(ways), warm_ups * len(ways)
    with torch.no_grad():
        times = peer.time_repeats(repeats, rewrite, dist.barrier, redistribute, check, warm_ups)
    # Ranks that share a core start at different times, so all count from the first start.
    own = torch.tensor(starts[warm_ups:], dtype=torch.float64)
    firsts = own.clone()
    dist.all_reduce(firsts, dist.ReduceOp.MIN)
    times = (own - firsts + torch.tensor(times)).tolist()
    for turn, contender in enumerate(ways):
        report_slowest(work, case, times[turn :: len(ways)], None, contender)


def measure_cases() -> None:
    mesh = init_device_mesh("cpu", (2,))
    for side in map(int, sys.argv[2:]):
        for case in peer.CASES:
            measure(peer.size_name(4 * side * side), case, [Move(mesh, (side, side), case)])


def measure_crowded() -> None:
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (2, ranks // 2))
    for side in (512, 2048):
        for case in CROWDED:
            work = f"{ranks} ranks, {peer.size_name(4 * side * side)}"
            measure(work, case, [Move(mesh, (side, side), case)])


def measure_state_dict() -> None:
    width = 768
    vector = ((width,), "R")
    tensors: list[tuple[Sequence[int], str]] = [((50257, width), "S(0)"), ((1024, width), "R")]
    for out, into in 12 * [(3 * width, width), (4 * width, 4 * width)]:
        tensors += [
            ((width, out), "S(1)"),
            ((out,), "S(0)"),
            ((into, width), "S(0)"),
            *3 * [vector],
        ]
    mesh = init_device_mesh("cpu", (2,))
    moves = [Move(mesh, shape, f"{held}->S(0)") for shape, held in tensors + 2 * [vector]]
    measure("state dict", "GPT-2, tp to fsdp", moves)


def measure_between_hosts() -> None:
    """Takes the words of MeasureMovesBetweenHosts."""
    torch.set_num_threads(1)
    mesh = init_device_mesh("cpu", (2, 2))
    for at in range(2, len(sys.argv), 5):
        work, count, side, *layouts = sys.argv[at : at + 5]
        case = "->".join(layout.removeprefix("a=2,b=2:") for layout in layouts)
        moves = [Move(mesh, (int(side), int(side)), case) for _ in range(int(count))]
        measure(work, case, moves, is_on_links=True)
    dist.destroy_process_group()


def main() -> None:
    if sys.argv[1] == "hosts":
        measure_between_hosts()
    elif sys.argv[1] == "crowded":
        for ranks in (4, 8):
            on_ranks(ranks, measure_crowded)
    else:
        on_ranks(2, measure_cases if sys.argv[1] == "cases" else measure_state_dict)


if __name__ == "__main__":
    main()
