"""Makes the manual's figures from docs/performance.json, which holds a run of each suite."""

import json
import re
from pathlib import Path
from typing import Any

from bench import chart, tables
from bench.programs import Row
from bench.ratios import MEAN

RECORD = "docs/performance.json"
PAGES = ["README.md", "docs/performance.md"]
# The README's rows: a name, a suite, its work and case, and the peers to take the fastest of.
MOVE_PEERS = ["Open MPI, tuned", "Open MPI", "JAX", "PyTorch"]
HEADLINES = [
    *(
        (f"five moves of {size}", "redistribute", size, MEAN, MOVE_PEERS)
        for size in ("64 MiB", "1 MiB", "4 KiB")
    ),
    ("five moves of 64 MiB", "redistribute", "64 MiB", MEAN, ["PyTorch"]),
    *(
        (
            f"a training step at hidden {width}",
            "training",
            f"training, hidden {width}",
            "f32",
            ["PyTorch"],
        )
        for width in (512, 2048)
    ),
    ("from PyTorch: collectives of 1 MiB", "torch-collectives", "1 MiB", MEAN, ["gloo"]),
    ("from PyTorch: an FSDP2 step", "torch-llama", "an FSDP2 step", "Llama", ["gloo"]),
    (
        "weight sync of 2 GiB",
        "sync",
        "one host",
        "2 GiB",
        ["DCP in memory", "gather and broadcast"],
    ),
]


def headlines(suites: dict[str, list[Row]]) -> str:
    lines = []
    for name, suite, work, case, peers in HEADLINES:
        rows = [
            row
            for row in suites[suite]
            if (row["work"], row["case"], row["ours"]) == (work, case, "dtensor")
            and row["peer"] in peers
        ]
        fastest = min(rows, key=lambda row: row["ratio"])
        lines.append([name, fastest["peer"], f"{fastest['ratio']:.1f}×"])
    return tables.table(["work, on 2 ranks", "peer", "our speed over its"], lines)


def render(root: Path) -> dict[Path, str]:
    """The text that each file with figures should have."""
    record: dict[str, Any] = json.loads((root / RECORD).read_text())
    suites = record["suites"]
    texts = {name: tables.of_suite(name, rows, is_brief=True) for name, rows in suites.items()}
    texts["headlines"] = headlines(suites)
    texts["machine"] = f"The figures are from {record['machine']}, in {record['rounds']} rounds.\n"
    files = {root / "docs/speed.svg": chart.draw([row for rows in suites.values() for row in rows])}
    for page in (root / name for name in PAGES):
        files[page] = re.sub(
            r"(<!-- bench: (\S+) -->\n).*?(<!-- end -->)",
            lambda match: f"{match[1]}\n{texts[match[2]]}\n{match[3]}",
            page.read_text(),
            flags=re.DOTALL,
        )
    return files


def update(root: Path, results: dict[str, list[Row]], machine: str, rounds: int) -> None:
    """Suites that did not run keep their rows, if those are from a like run."""
    record = {"machine": machine, "rounds": rounds}
    old = json.loads((root / RECORD).read_text())
    lacking = old["suites"].keys() - results.keys()
    if lacking and not record.items() <= old.items():
        raise SystemExit(
            f"bench: the manual's figures are from {old['machine']}, in {old['rounds']} rounds;"
            f" to replace them, also run {' '.join(sorted(lacking))}"
        )
    (root / RECORD).write_text(
        json.dumps(record | {"suites": old["suites"] | results}, indent=0) + "\n"
    )
    for path, text in render(root).items():
        path.write_text(text)
