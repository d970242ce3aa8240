"""Runs the benchmarks, ours interleaved with their peers', and prints tables or JSON."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
ROOT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
# Freed memory stays mapped, which spares MPI's own temporary buffers their page faults.
KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "core", "-n", "2"]
MPIRUN += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]  # Shared memory, and no network.
SIDES = ["32", "512", "4096"]  # 4 KiB, 1 MiB and 64 MiB.


def run(command: Sequence[str | Path], environment: dict[str, str] | None = None) -> list[Row]:
    finished = subprocess.run(
        command, cwd=ROOT, env=os.environ | (environment or {}), stdout=subprocess.PIPE, text=True
    )
    if finished.returncode != 0:
        sys.exit(f"bench: {' '.join(map(str, command))} failed with status {finished.returncode}")
    return [json.loads(line) for line in finished.stdout.splitlines() if line.startswith("{")]


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(headings))]
    print(f"\n{title}")
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def measure_redistribute(programs: Path, rounds: int) -> list[Row]:
    """One row per size and case, and one per size for the geometric mean."""
    times: dict[tuple[int, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for side, _ in itertools.product(SIDES, range(rounds)):
        ours = run([programs / "redistribute_bench", side])
        for row in ours + run([*MPIRUN, programs / "mpi_bench", side], KEEP_PAGES):
            times[row["bytes"], row["case"]][row["contender"]].append(row["median_us"])
    for case in times.values():
        case["mpi_best"] = min(
            case["mpi_collective"], case.pop("mpi_sendrecv"), key=statistics.median
        )

    rows = []
    for size in sorted({size for size, _ in times}):
        cases = {name: case for (case_size, name), case in times.items() if case_size == size}
        cases["geometric mean"] = {
            contender: [
                statistics.geometric_mean(case[contender][i] for case in cases.values())
                for i in range(rounds)
            ]
            for contender in ("dtensor", "mpi_collective", "mpi_best")
        }
        for name, case in cases.items():
            row = {"bytes": size, "case": name}
            for contender, each_round in case.items():
                ratios = [
                    theirs / ours for theirs, ours in zip(each_round, case["dtensor"], strict=True)
                ]
                row[contender] = {
                    "us": statistics.median(each_round),
                    "ratio": statistics.median(ratios),
                    "spread": [min(ratios), max(ratios)],
                }
            rows.append(row)
    return rows


def print_redistribute(rows: list[Row]) -> None:
    def peer(result: Row) -> list[str]:
        low, high = result["spread"]
        return [f"{result['us']:,.2f}", f"{result['ratio']:.2f}x ({low:.2f}-{high:.2f})"]

    print_table(
        "Redistribute of f32 on 2 ranks: median microseconds, and Open MPI's time over ours",
        [
            "tensor",
            "case",
            "dtensor",
            "MPI collective",
            "ratio (spread)",
            "MPI best",
            "ratio (spread)",
        ],
        [
            [
                f"{row['bytes'] // MIB} MiB"
                if row["bytes"] >= MIB
                else f"{row['bytes'] // 1024} KiB",
                row["case"],
                f"{row['dtensor']['us']:,.2f}",
                *peer(row["mpi_collective"]),
                *peer(row["mpi_best"]),
            ]
            for row in rows
        ],
    )


def print_planner(rows: list[Row]) -> None:
    model, *tensors = rows
    print_table(
        "Planning one 16384x16384 tensor on 16,384 ranks",
        ["from", "to", "ranks per host", "one rank's share", "summary"],
        [
            [
                row["from"],
                row["to"],
                row["ranks_per_host"] or "all",
                f"{row['share_ms']:.1f} ms",
                f"{row['summary_s']:.2f} s",
            ]
            for row in tensors
        ],
    )
    print(
        f"\n{model['model']}, fsdp=128,tp=8 to replica=16,tp=16:"
        f" {model['seconds'] * 1000:.0f} ms and {model['peak_mib']} MiB;"
        f" traffic is {model['bytes_received'] / model['lower_bound']:.2f}x the lower bound"
    )


def print_memory(rows: list[Row]) -> None:
    amounts = ["arena", "private", "total", "budget"]
    print_table(
        "MiB that the busiest rank uses beyond its source and result, for a 2 GiB tensor",
        ["from", "to", "ranks per host", "source in", *amounts],
        [
            [
                row["from"],
                row["to"],
                row["ranks_per_host"],
                row["source"],
                *(f"{row[key] / MIB:.1f}" for key in amounts),
            ]
            for row in rows
        ],
    )


def measure_reshard(programs: Path, rounds: int) -> list[Row]:
    """One row per contender, with its time over that of cp in the same round."""
    script: list[str | Path] = [
        ROOT / "dev",
        "peers",
        "python",
        "bench/reshard_bench.py",
        programs.parent / "cli/dtensor",
    ]
    runs: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in run([*script, str(rounds)]):
        runs[row["group"], row["name"]].append(row)
    rows = []
    for (group, name), own in runs.items():
        ratios = [
            a["seconds"] / b["seconds"] for a, b in zip(own, runs[group, "cp -r"], strict=True)
        ]
        rows.append(
            {
                "group": group,
                "name": name,
                "seconds": statistics.median(row["seconds"] for row in own),
                "ratio": statistics.median(ratios),
                "spread": [min(ratios), max(ratios)],
                "peak_mib": max(row["peak_mib"] for row in own),
            }
        )
    return rows


def print_reshard(rows: list[Row]) -> None:
    for group in dict.fromkeys(row["group"] for row in rows):
        print_table(
            f"Resharding {group}",
            ["tool", "seconds", "time over cp's (spread)", "peak MiB"],
            [
                [
                    row["name"],
                    f"{row['seconds']:.2f}",
                    "{:.2f}x ({:.2f}-{:.2f})".format(row["ratio"], *row["spread"]),
                    f"{row['peak_mib']:,.0f}",
                ]
                for row in rows
                if row["group"] == group
            ],
        )


PRINTERS: dict[str, Callable[[list[Row]], None]] = {
    "redistribute": print_redistribute,
    "planner": print_planner,
    "memory": print_memory,
    "reshard": print_reshard,
}


def main() -> None:
    programs = Path(sys.argv[1])
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(PRINTERS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=9, help="runs of each contender (default: 9)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args(sys.argv[2:])
    if arguments.rounds < 1 or not set(arguments.suites) <= PRINTERS.keys():
        parser.error(f"give at least one round, and suites from {', '.join(PRINTERS)}")

    results = {}
    for suite in arguments.suites or PRINTERS:
        if suite == "redistribute":
            results[suite] = measure_redistribute(programs, arguments.rounds)
        elif suite == "reshard":
            results[suite] = measure_reshard(programs, arguments.rounds)
        else:
            results[suite] = run([programs / f"{suite}_bench"])
        if not arguments.json:
            PRINTERS[suite](results[suite])
    if arguments.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
