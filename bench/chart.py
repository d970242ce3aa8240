"""Draws ratios as bars on a logarithmic axis, in SVG."""

import html
import math
from collections.abc import Sequence

from bench.programs import Row
from bench.ratios import MEAN
from bench.tables import main_cases

LEFT, DECADE, LINE, TOP = 400, 150, 20, 50
LEAST, TICKS = 0.2, (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)


def x_of(ratio: float) -> float:
    return round(LEFT + DECADE * math.log10(min(max(ratio, LEAST), TICKS[-1]) / LEAST), 1)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{html.escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, colour: str, width: float = 1) -> str:
    return f'<path d="M{x1:g} {y1:g}L{x2:g} {y2:g}" stroke="{colour}" stroke-width="{width}"/>'


def bar(row: Row, y: int) -> list[str]:
    ratio, (low, high) = row["ratio"], row["spread"]
    case = "" if row["case"] == MEAN else f", {row['case']}"
    way = row["ours"].removeprefix("dtensor")
    parts = [
        text(LEFT - 10, y + 4, f"{row['work']}{case}{way}: {row['peer']}", "end"),
        line(x_of(1), y, x_of(ratio), y, "#4477aa" if ratio >= row["target"] else "#ee7733", 12),
        line(x_of(low), y, x_of(high), y, "#222"),
        line(x_of(row["target"]), y - 8, x_of(row["target"]), y + 8, "#222", 2),
    ]
    return [*parts, text(x_of(max(high, row["target"], 1)) + 6, y + 4, f"{ratio:.3g}×")]


def draw(rows: Sequence[Row]) -> str:
    shown = [row for row in main_cases([row for row in rows if "peer" in row]) if row["target"]]
    width, bottom = round(x_of(TICKS[-1])) + 50, TOP + LINE * len(shown)
    title = "The peer's time over ours. A tick is the target, and a thin line the spread."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 20}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(width / 2, 20, title, "middle"),
    ]
    for tick in TICKS:
        parts.append(line(x_of(tick), TOP - 12, x_of(tick), bottom - 8, "#ddd"))
        parts.append(text(x_of(tick), bottom + 8, f"{tick}×", "middle"))
    for index, row in enumerate(shown):
        parts += bar(row, TOP + LINE * index)
    return "\n".join([*parts, "</svg>\n"])
