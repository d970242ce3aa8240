"""dtensor.torch.redistribute beside DTensor on gloo: wheel_moves backend | gloo"""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import init_device_mesh

import dtensor.torch
from bench import peer
from bench.torch_moves import BY_PYTORCH, Move, measure
from bench.torch_ranks import on_ranks


def by_planner(moves: Sequence[Move]) -> list[Any]:
    return [dtensor.torch.redistribute(m.source, None, m.target).to_local() for m in moves]


def measure_basic_moves(backend: str) -> None:
    mesh = init_device_mesh("cpu", (2,))
    for case in peer.CASES:
        moves = [Move(mesh, (4096, 4096), case)]
        if backend == "gloo":
            measure("five moves, 64 MiB", case, moves)
        else:
            measure("five moves, 64 MiB", case, moves, {"dtensor": by_planner})


def measure_all_pairs() -> None:
    mesh = init_device_mesh("cpu", (2, 2))
    sources = itertools.product(["S(0)", "S(1)", "R", "P"], repeat=2)
    targets = itertools.product(["S(0)", "S(1)", "R"], repeat=2)
    for source, target in itertools.product(sources, targets):
        if source != target:
            case = f"{','.join(source)}->{','.join(target)}"
            moves = [Move(mesh, (2048, 2048), case)]
            # Both make the same copy or all-reduce for these, so only noise parts them.
            is_close = all(
                held in (wanted, "R") or (held, wanted) == ("P", "R")
                for held, wanted in zip(source, target, strict=True)
            )
            ways = BY_PYTORCH | {"dtensor": by_planner}
            measure("2x2 on gloo, 16 MiB", case, moves, ways, 15 if is_close else 5)


def main() -> None:
    if sys.argv[1] == "gloo":
        return on_ranks(4, measure_all_pairs)
    on_ranks(2, lambda: measure_basic_moves("gloo"))
    on_ranks(2, lambda: measure_basic_moves("dtensor"), "dtensor")


if __name__ == "__main__":
    main()
