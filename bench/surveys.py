"""The suites that have tables of their own."""

import json
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from bench.programs import (
    BUILT,
    ROOT,
    SMOLLM2,
    Command,
    Row,
    download,
    ours,
    run,
    script,
    with_wheel,
)
from bench.ratios import times_of, with_mean


def measure_growth(rounds: int) -> list[Row]:
    """The five basic moves on ever larger tensors, with their time per byte over that at 64 MiB."""
    command = ours("cases", "4096", "8192", "16384")
    times = times_of([row for _ in range(rounds) for row in run(command)])
    smallest = with_mean(times["64 MiB", "dtensor"])
    rows = []
    for work, factor in [("64 MiB", 1), ("256 MiB", 4), ("1 GiB", 16)]:
        for case, own in with_mean(times[work, "dtensor"]).items():
            ratios = [a / b / factor for a, b in zip(own, smallest[case], strict=True)]
            rows.append(
                {
                    "work": work,
                    "case": case,
                    "us": statistics.median(own),
                    "ratio": statistics.median(ratios),
                    "spread": [min(ratios), max(ratios)],
                }
            )
    return rows


def measure_planner(rounds: int) -> list[Row]:
    """Each time is the median of the rounds."""
    times = {"seconds", "share_ms", "summary_s"}
    return [
        rows[0] | {key: statistics.median(row[key] for row in rows) for key in times & set(rows[0])}
        for rows in zip(*(run([BUILT / "bench/planner_bench"]) for _ in range(rounds)), strict=True)
    ]


def beside_cp(command: Command) -> list[Row]:
    """One row per contender, with its time over that of cp in the same round, if that ran."""
    runs: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in run(command):
        runs[row["group"], row["name"]].append(row)
    rows = []
    for (group, name), own in runs.items():
        row = {"group": group, "name": name}
        row["seconds"] = statistics.median(each["seconds"] for each in own)
        if copies := runs.get((group, "cp -r")):
            ratios = [a["seconds"] / b["seconds"] for a, b in zip(own, copies, strict=True)]
            row |= {"ratio": statistics.median(ratios), "spread": [min(ratios), max(ratios)]}
        rows.append(row | {"peak_mib": max(each["peak_mib"] for each in own)})
    return rows


def measure_reshard(rounds: int) -> list[Row]:
    words = [ROOT / "dev", "peers", "python", "bench/reshard_bench.py"]
    return beside_cp([*map(str, words), BUILT / "cli/dtensor", str(rounds)])


def measure_conversions(rounds: int) -> list[Row]:
    return beside_cp(with_wheel("conversions", str(BUILT / "cli/dtensor"), str(rounds)))


def measure_many_tensors(_: int) -> list[Row]:
    """Each command runs once, on a file of 4x4 tensors, with a layout that has a rule for each."""
    rows = []
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            names = [f"layers.{number}.weight" for number in range(count)]
            entries = {
                name: {"dtype": "F32", "shape": [4, 4], "data_offsets": [64 * i, 64 * i + 64]}
                for i, name in enumerate(names)
            }
            header = json.dumps(entries).encode()
            Path(folder, "in.safetensors").write_bytes(
                len(header).to_bytes(8, "little") + header + bytes(64 * count)
            )
            rules = [{"match": name, "placements": ["S(0)"]} for name in names]
            Path(folder, "to.json").write_text(json.dumps({"mesh": "a=2", "tensors": rules}))
            for name, words in {
                "`inspect`": "inspect in.safetensors",
                "`reshard`, to 2 ranks": "reshard in.safetensors ranks --to to.json",
                "`reshard`, from those to DCP": "reshard ranks dcp --format dcp",
                "`diff` of the two": "diff ranks dcp",
                "`plan --json`": "plan --tensors in.safetensors --to to.json --json",
            }.items():
                # Python's own memory would count in the peak of a process that it starts.
                timed = ["time", "-f", "%U %S %M", str(BUILT / "cli/dtensor"), *words.split()]
                ran = subprocess.run(timed, cwd=folder, capture_output=True, text=True, check=True)
                user, system, peak = map(float, ran.stderr.split()[-3:])
                rows.append(
                    {
                        "tensors": count,
                        "name": name,
                        "us": (user + system) * 1e6,
                        "peak_mib": peak / 1024,
                    }
                )
    return rows


SURVEYS: dict[str, Callable[[int], list[Row]]] = {
    "growth": measure_growth,
    "planner": measure_planner,
    "memory": lambda _: run(ours("memory")),
    "activation-memory": lambda _: run(ours("activation-memory", download(SMOLLM2))),
    "sync-plan": lambda _: run([BUILT / "bench/sync_plan_bench"]),
    "sync-memory": lambda _: run(with_wheel("wheel_sync", "memory")),
    "s3-load": lambda _: run(script("s3", "bytes")),
    "s3-memory": lambda _: run(script("s3", "memory")),
    "reshard": measure_reshard,
    "conversions": measure_conversions,
    "many-tensors": measure_many_tensors,
}
