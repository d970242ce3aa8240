"""Writes each suite's rows as tables, in Markdown."""

from collections.abc import Sequence

from bench.programs import Row
from bench.ratios import MEAN

MIB = 1 << 20


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(headings))]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def duration(us: float) -> str:
    unit, scale = ("s", 1e6) if us >= 1e6 else ("ms", 1e3) if us >= 1e3 else ("µs", 1)
    return f"{figure(us / scale)} {unit}"


def ratio(row: Row) -> str:
    text = "{} ({}–{})".format(*map(figure, [row["ratio"], *row["spread"]]))
    return f"**{text}**" if row["ratio"] < (row.get("target") or 0) else text


def main_cases(rows: Sequence[Row]) -> list[Row]:
    """Of a comparison with many cases, only the mean and the worst."""
    groups: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["work"], row["ours"], row["peer"]), []).append(row)
    kept = []
    for group in groups.values():
        cases = [row for row in group if row["case"] != MEAN]
        if len(cases) > 3:
            worst, *_, highest = sorted(cases, key=lambda row: row["ratio"])
            cases = [row for row in group if row["case"] == MEAN]
            cases.append(worst | {"case": f"worst: {worst['case']}"})
            # An estimate can be wrong either way.
            if highest["peer"] == "the estimate":
                cases.append(highest | {"case": f"highest: {highest['case']}", "target": None})
        kept += cases
    return kept


def of_ratios(rows: list[Row]) -> str:
    return table(
        ["work", "case", "ours", "time", "peer", "ratio (spread)", "target"],
        [
            [
                row["work"],
                row["case"],
                row["ours"],
                duration(row["our_us"]),
                row["peer"],
                ratio(row),
                f"{row['target']:.3g}" if row["target"] else "",
            ]
            for row in rows
        ],
    )


def of_growth(rows: list[Row]) -> str:
    return table(
        ["tensor", "time", "time per byte, over that at 64 MiB (spread)"],
        [[row["work"], duration(row["us"]), ratio(row)] for row in rows if row["case"] == MEAN],
    )


def of_planner(rows: list[Row]) -> str:
    model, *tensors = rows
    moves = table(
        ["from", "to", "ranks per host", "one rank's share", "summary"],
        [
            [
                f"`{row['from']}`",
                f"`{row['to']}`",
                row["ranks_per_host"] or "all",
                f"{row['share_ms']:.1f} ms",
                f"{row['summary_s'] * 1000:.0f} ms",
            ]
            for row in tensors
        ],
    )
    return (
        f"{moves}\nThe whole model takes {model['seconds'] * 1000:.0f} ms, with a peak of"
        f" {model['peak_mib']} MiB. Its traffic is"
        f" {model['bytes_received'] / model['lower_bound']:.2f} times the lower bound.\n"
    )


def of_memory(rows: list[Row]) -> str:
    amounts = ["arena", "private", "budget"]
    return table(
        ["from", "to", "ranks per host", "source in", *(f"{key}, MiB" for key in amounts)],
        [
            [
                f"`{row['from']}`",
                f"`{row['to']}`",
                row["ranks_per_host"],
                row["source"],
                *(f"{row[key] / MIB:.1f}" for key in amounts),
            ]
            for row in rows
        ],
    )


def of_activation_memory(rows: list[Row]) -> str:
    first = {row["work"]: row["bytes"] for row in reversed(rows)}
    return table(
        ["work", "case", "MiB", "over the work's first case"],
        [
            [
                row["work"],
                row["case"],
                figure(row["bytes"] / MIB),
                f"{row['bytes'] / first[row['work']]:.2f}",
            ]
            for row in sorted(rows, key=lambda row: list(first)[::-1].index(row["work"]))
        ],
    )


def of_reshard(rows: list[Row]) -> str:
    return table(
        ["source", "tool", "seconds", "time over `cp`'s (spread)", "peak MiB"],
        [
            [
                row["group"],
                row["name"],
                f"{row['seconds']:.2f}",
                ratio(row) if "ratio" in row else "",
                f"{row['peak_mib']:,.0f}",
            ]
            for row in rows
        ],
    )


def of_many_tensors(rows: list[Row]) -> str:
    return table(
        ["tensors", "command", "processor time", "peak MiB"],
        [
            [f"{row['tensors']:,}", row["name"], duration(row["us"]), f"{row['peak_mib']:.0f}"]
            for row in rows
        ],
    )


def of_sync_plan(rows: list[Row]) -> str:
    (row,) = rows
    return (
        f"For its {row['tensors']:,} tensors that takes {row['seconds']:.2f} s, and the rank"
        f" receives {row['bytes_received'] / row['lower_bound']:.2f} times the lower bound.\n"
    )


def of_sync_memory(rows: list[Row]) -> str:
    return table(
        ["jobs on", "a trainer's rank, MiB", "a server's rank, MiB"],
        [[row["place"], *(f"{each:.0f}" for each in row["mib"])] for row in rows],
    )


def of_s3_load(rows: list[Row]) -> str:
    return table(
        ["layout", "bytes fetched, over the checkpoint's", "requests", "time"],
        [
            [f"`{row['layout']}`", f"{row['share']:.2f}", row["requests"], duration(row["us"])]
            for row in rows
        ],
    )


def of_s3_memory(rows: list[Row]) -> str:
    return table(
        ["work", "`--memory`, MiB", "peak, MiB"],
        [[row["work"], row["budget"] or "", row["peak"]] for row in rows],
    )


SURVEY_TABLES = {
    "s3-memory": of_s3_memory,
    "s3-load": of_s3_load,
    "sync-plan": of_sync_plan,
    "sync-memory": of_sync_memory,
    "growth": of_growth,
    "planner": of_planner,
    "memory": of_memory,
    "activation-memory": of_activation_memory,
    "reshard": of_reshard,
    "conversions": of_reshard,
    "many-tensors": of_many_tensors,
}


def of_suite(name: str, rows: list[Row], is_brief: bool = False) -> str:
    if name in SURVEY_TABLES:
        return SURVEY_TABLES[name](rows)
    return of_ratios(main_cases(rows) if is_brief else rows)
