"""Runs the contenders' programs, each of which prints rows of JSON."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Command = Sequence[str | Path]

ROOT = Path(__file__).resolve().parent.parent
BUILT = ROOT / "bazel-bin"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Freed memory stays mapped, which spares the peers their page faults.
KEEP_PAGES = ["env", "MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=8000000000"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "core", "-n", "2"]
MPIRUN += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]  # Shared memory, and no network.


def ours(*arguments: str) -> Command:
    return [BUILT / "bench/dtensor_bench", *arguments]


def bare(*sides: str) -> Command:
    return [BUILT / "bench/bare_bench", *sides]


def mpi(*sides: str) -> Command:
    return [*KEEP_PAGES, *MPIRUN, BUILT / "bench/mpi_bench", *sides]


def script(module: str, *arguments: str | Path) -> Command:
    return [sys.executable, "-B", "-m", f"bench.{module}", *arguments]


def python(module: str, *arguments: str) -> Command:
    peers = ["peers", "--jax"] if module.startswith("jax") else ["peers"]
    return [*KEEP_PAGES, ROOT / "dev", *peers, "python", "-B", "-m", f"bench.{module}", *arguments]


def download(model: str) -> str:
    return str(run(python("torch_models", "download", model))[0]["folder"])


@functools.cache
def _installed_wheel() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    wheel = subprocess.check_output([ROOT / "dev", "wheel", folder.name], text=True).strip()
    run(
        [
            ROOT / "dev",
            "peers",
            "python",
            "-m",
            "pip",
            "install",
            "--no-index",
            "--target",
            folder.name,
            wheel,
        ]
    )
    return folder


def with_wheel(module: str, *arguments: str) -> Command:
    return ["env", f"PYTHONPATH={_installed_wheel().name}", *python(module, *arguments)]


@contextlib.contextmanager
def deadline(suite: str, seconds: int) -> Iterator[None]:
    def give_up(*_: object) -> None:
        sys.exit(f"bench: {suite} has not finished in {seconds} s; give it longer with --deadline")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def run(command: Command) -> list[Row]:
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            output, errors = process.communicate()
        except BaseException:
            # Its ranks too. An interrupt first lets scripts remove their hosts and files.
            for how in (signal.SIGINT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, how)
                    process.communicate(timeout=10)
            raise
    if process.returncode != 0:
        words = " ".join(map(str, command))
        sys.exit(f"{errors}bench: {words} failed with status {process.returncode}")
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
