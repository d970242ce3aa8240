"""Prints each suite's rows as tables."""

import sys
from collections.abc import Sequence

from bench.programs import Row

MIB = 1 << 20


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(headings))]
    print(f"\n{title}")
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def print_ratios(name: str, rows: list[Row]) -> None:
    def verdict(row: Row) -> str:
        if row["target"] is None:
            return ""
        return f"{row['target']:.3g}x, {'met' if row['ratio'] >= row['target'] else 'MISSED'}"

    print_table(
        f"{name}: median microseconds, and the peer's time over ours",
        ["work", "case", "ours", "time", "peer", "time", "ratio (spread)", "target"],
        [
            [
                row["work"],
                row["case"],
                row["ours"],
                f"{row['our_us']:,.2f}",
                row["peer"],
                f"{row['peer_us']:,.2f}",
                "{:.2f}x ({:.2f}-{:.2f})".format(row["ratio"], *row["spread"]),
                verdict(row),
            ]
            for row in rows
        ],
    )


def print_growth(rows: list[Row]) -> None:
    print_table(
        "Time per byte, as a multiple of that at 64 MiB",
        ["case", "tensor", "milliseconds", "per byte (spread)"],
        [
            [
                row["case"],
                row["work"],
                f"{row['us'] / 1000:,.1f}",
                "{:.2f}x ({:.2f}-{:.2f})".format(row["ratio"], *row["spread"]),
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


def print_suite(name: str, rows: list[Row]) -> None:
    printers = {
        "growth": print_growth,
        "planner": print_planner,
        "memory": print_memory,
        "reshard": print_reshard,
    }
    if name in printers:
        printers[name](rows)
    else:
        print_ratios(name, rows)
    sys.stdout.flush()
