"""Runs a suite's contenders in turn, and works out the ratios of their times."""

import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence

from bench.programs import Row, run
from bench.suites import Comparison, Suite

MEAN = "geometric mean"
# A peer gets another's time for each case in which that is faster.
ALTERNATIVES = {
    "Open MPI, tuned": ["Open MPI"],
    "PyTorch": ["PyTorch, compiled", "PyTorch, oneDNN"],
}
# By work and contender, then by case: the time in each round.
Times = dict[tuple[str, str], dict[str, list[float]]]


def check_digests(rows: Sequence[Row], tolerances: Mapping[str, float]) -> None:
    first: dict[tuple[str, str], Row] = {}
    for row in (row for row in rows if "check" in row):
        other = first.setdefault((row["work"], row["case"]), row)
        if not math.isclose(row["check"], other["check"], rel_tol=tolerances.get(row["case"], 0)):
            sys.exit(f"bench: two contenders' results differ: {other} and {row}")


def times_of(rows: Sequence[Row]) -> Times:
    times: Times = defaultdict(lambda: defaultdict(list))
    for row in rows:
        times[row["work"], row["contender"]][row["case"]].append(row["us"])
    for row in (row for row in rows if row.get("like")):
        times[row["work"], "bare loop"][row["case"]] = times["64 MiB", "bare loop"][row["like"]]
    for (work, contender), cases in times.items():
        for other in ALTERNATIVES.get(contender, []):
            for case, own in times.get((work, other), {}).items():
                cases[case] = min(cases[case], own, key=statistics.median)
    return times


def with_mean(cases: dict[str, list[float]]) -> dict[str, list[float]]:
    means = [statistics.geometric_mean(round) for round in zip(*cases.values(), strict=True)]
    return cases | {MEAN: means} if len(cases) > 1 else cases


def ratios_by_round(theirs: list[float], own: list[float], rounds: int) -> list[float]:
    """Contenders may take several turns in a round. Those that take equally many are paired."""

    def of_round(number: int) -> float:
        a, b = (
            times[number * len(times) // rounds : (number + 1) * len(times) // rounds]
            for times in (theirs, own)
        )
        if len(a) != len(b):
            return statistics.median(a) / statistics.median(b)
        return statistics.median(x / y for x, y in zip(a, b, strict=True))

    return [of_round(number) for number in range(rounds)]


def compare(times: Times, comparison: Comparison, rounds: int) -> list[Row]:
    theirs = with_mean(times[comparison.work, comparison.peer])
    rows = []
    for case, own in with_mean(times[comparison.work, comparison.ours]).items():
        ratios = ratios_by_round(theirs[case], own, rounds)
        rows.append(
            {
                "work": comparison.work,
                "case": case,
                "ours": comparison.ours,
                "our_us": statistics.median(own),
                "peer": comparison.peer,
                "peer_us": statistics.median(theirs[case]),
                "ratio": statistics.median(ratios),
                "spread": [min(ratios), max(ratios)],
                "target": comparison.mean_target if case == MEAN else comparison.case_target,
            }
        )
    return rows


def measure(suite: Suite, rounds: int) -> list[Row]:
    rows = [row for command in rounds * list(suite.commands()) for row in run(command)]
    check_digests(rows, suite.tolerances)
    times = times_of(rows)
    return [row for comparison in suite.comparisons for row in compare(times, comparison, rounds)]
