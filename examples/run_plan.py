"""Carries out a plan from `dtensor plan --json --transfers`, with no help from dtensor.

Usage: python run_plan.py PLAN.json

It makes up source values, plays the transfers, and checks the result. Each rank's memory is a dict
from global index to value; a real tool would send the same boxes over its own network.
"""

import itertools
import json
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import reduce
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Index = tuple[int, ...]
Memory = dict[int, dict[Index, Fraction]]
COMBINE: dict[str, Callable[[Fraction, Fraction], Fraction]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "max": max,
    "min": min,
}


def indices(box: Json) -> Iterator[Index]:
    return itertools.product(
        *(range(o, o + n) for o, n in zip(box["offsets"], box["sizes"], strict=True))
    )


def play(transfers: list[Json], memory: Memory) -> set[tuple[int, Index]]:
    """Every transfer reads the state before all of them. Returns what was added to."""
    in_flight = [[(i, memory[t["from_rank"]][i]) for i in indices(t)] for t in transfers]
    added_to = set()
    for transfer, values in zip(transfers, in_flight, strict=True):
        held = memory[transfer["to_rank"]]
        for index, value in values:
            if "reduce" in transfer:
                value = COMBINE[transfer["reduce"]](held[index], value)
                added_to.add((transfer["to_rank"], index))
            held[index] = value
    return added_to


def carry_out(tensor: Json, memory: Memory) -> Memory:
    """Returns each target rank's values. Where it has none, it holds the identity."""
    steps = [step["transfers"] for step in tensor["steps"]]
    reducing = [[t for t in step if "reduce" in t] for step in steps]
    for number, step in enumerate(steps):
        added_to = play(reducing[number], memory)
        if added_to and reducing[number][0]["reduce"] == "avg" and not any(reducing[number + 1 :]):
            for rank, index in added_to:
                memory[rank][index] /= tensor["addends"]
        play([t for t in step if "reduce" not in t], memory)

    pieces = [{"rank": r["rank"], **piece} for r in tensor["to_pieces"] for piece in r["pieces"]]
    result: Memory = defaultdict(dict)
    for box in tensor.get("to_values", pieces):
        result[box["rank"]].update((i, memory[box["rank"]][i]) for i in indices(box))
    return result


def whole_tensor(layout: Json, ranks: list[Json], memory: Memory) -> dict[Index, Fraction]:
    """Reduces the addends of each element, after checking that its replicas agree."""
    addends: dict[Index, dict[int, Fraction | None]] = defaultdict(dict)
    for rank in ranks:
        for index in itertools.chain.from_iterable(map(indices, rank["pieces"])):
            value = memory[rank["rank"]].get(index)
            if addends[index].setdefault(rank.get("addend", 0), value) != value:
                sys.exit(f"replicas of {index} differ")
    kind = next((k for k in COMBINE if f"P({k})" in layout.get("placements", [])), "sum")
    return {
        index: reduce(COMBINE[kind], [v for v in values.values() if v is not None])
        / (len(values) if kind == "avg" else 1)
        for index, values in addends.items()
    }


def check(tensor: Json) -> None:
    memory: Memory = defaultdict(dict)
    for rank in tensor["from_pieces"]:
        for index in itertools.chain.from_iterable(map(indices, rank["pieces"])):
            memory[rank["rank"]][index] = Fraction(
                hash((index, rank.get("addend", 0))) % 1999 - 999
            )
    expected = whole_tensor(tensor["from"], tensor["from_pieces"], memory)
    if whole_tensor(tensor["to"], tensor["to_pieces"], carry_out(tensor, memory)) != expected:
        sys.exit(f"{tensor['name']!r} came out wrong")


if __name__ == "__main__":
    tensors = json.loads(Path(sys.argv[1]).read_bytes())["tensors"]
    if not all("from_pieces" in tensor for tensor in tensors):
        sys.exit("this plan lists no transfers; make it with --transfers")
    for tensor in tensors:
        check(tensor)
    print(f"verified {len(tensors)} of {len(tensors)} tensors")
