"""What the peers in Python share: timing.h and cases.h over again."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Result = TypeVar("Result")

WARM_UPS = 3
CASES = ["S(0)->R", "S(1)->R", "S(0)->S(1)", "P->R", "P->S(1)"]


def repeats_for(size: int) -> int:
    return min(max((1 << 28) // size, 5), 101)


def repeats_on_links(size: int) -> int:
    return min(max((20 << 20) // size, 1), 101)


def size_name(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def nothing(*_: object) -> None:
    pass


def time_repeats(
    repeats: int,
    rewrite: Callable[[int], object],
    barrier: Callable[[], object],
    work: Callable[[], Result],
    check: Callable[[int, Result], object],
    warm_ups: int = WARM_UPS,
) -> list[float]:
    """Returns this rank's time for each repeat, in microseconds."""
    times = []
    for repeat in range(warm_ups + repeats):
        rewrite(repeat)
        barrier()
        barrier()
        start = time.perf_counter()
        result = work()
        times.append((time.perf_counter() - start) * 1e6)
        barrier()
        check(repeat, result)
        del result
    return times[warm_ups:]


def report(
    work: str, case: str, contender: str, times: Sequence[float], check: float | None = None
) -> None:
    row = {"work": work, "case": case, "contender": contender, "us": statistics.median(times)}
    print(json.dumps(row if check is None else row | {"check": check}), flush=True)


def expect(holds: object, case: str) -> None:
    if not holds:
        raise RuntimeError(f"wrong result for {case}")
