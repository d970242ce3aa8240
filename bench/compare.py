"""Runs the benchmarks, ours in turn with their peers', and prints tables or JSON."""

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path

from bench import chart, publish, ratios, surveys, tables
from bench.programs import ROOT, Row, deadline
from bench.suites import SUITES


def measure(name: str, rounds: int, seconds_per_round: int) -> list[Row]:
    with deadline(name, seconds_per_round * rounds):
        if name in SUITES:
            return ratios.measure(SUITES[name], rounds)
        return surveys.SURVEYS[name](rounds)


def describe_machine() -> str:
    about = Path("/proc/cpuinfo").read_text()
    processor = re.findall(r"model name\s*: (.*)", about)[0]
    # A virtual machine may give several generations one name.
    vectors = "with" if "avx512f" in about else "without"
    return f"{len(os.sched_getaffinity(0))} cores of an {processor} {vectors} AVX-512"


def recall(path: Path | None, run: Row) -> dict[str, list[Row]]:
    """The suites that an interrupted run finished."""
    if path is None or not path.exists():
        return {}
    try:
        old = json.loads(path.read_text())
        suites = dict(old.pop("suites"))
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        sys.exit(f"bench: {path} was not written by --resume")
    if old != run:
        sys.exit(f"bench: {path} is from {old}, and this run is {run}")
    return suites


def main() -> None:
    names = [*SUITES, *surveys.SURVEYS]
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contender (default: 5)")
    parser.add_argument(
        "--deadline", type=int, default=600, help="seconds for each round of a suite (default: 600)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this SVG file")
    parser.add_argument("--publish", action="store_true", help="put the figures in the manual")
    parser.add_argument(
        "--resume", type=Path, help="keep each finished suite in this file, and skip those in it"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not set(arguments.suites) <= set(names):
        parser.error(f"give at least one round, and suites from {', '.join(names)}")
    for path in (arguments.chart, arguments.resume):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} for {path.name}")

    run = {"machine": describe_machine(), "rounds": arguments.rounds}
    finished = recall(arguments.resume, run)
    results = {}
    if os.geteuid() != 0:
        names = [name for name in names if name not in SUITES or not SUITES[name].needs_root]
        names.remove("sync-memory")
    failed = []
    for name in arguments.suites or names:
        start = time.monotonic()
        try:
            if name not in finished:
                finished[name] = measure(name, arguments.rounds, arguments.deadline)
        except SystemExit as error:
            # The other suites' hour is not lost.
            print(error, file=sys.stderr)
            failed.append(name)
            continue
        results[name] = finished[name]
        if arguments.resume:
            arguments.resume.write_text(json.dumps(run | {"suites": finished}))
        if not arguments.json:
            table = tables.of_suite(name, results[name])
            print(f"\n{name} ({time.monotonic() - start:.0f} s)\n\n{table}", end="", flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))
    if arguments.chart:
        arguments.chart.write_text(chart.draw([row for rows in results.values() for row in rows]))
    if arguments.publish:
        publish.update(ROOT, results, describe_machine(), arguments.rounds)
    if failed:
        sys.exit(f"bench: {', '.join(failed)} failed")


if __name__ == "__main__":
    main()
