"""Collectives from Python, on this backend and its peers: wheel_collectives gloo | deepspeed"""

import os
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import dtensor.torch
from bench import peer
from bench.torch_ranks import on_ranks, report_slowest

SIZES = [4 << 10, 1 << 20, 64 << 20]
DEEPSPEED = "deepspeed-0.20.4"


def measure(
    work: str, case: str, contender: str, whole: Any, call: Callable[[], Any], expected: Any
) -> None:
    original = whole.clone()

    def rewrite(repeat: int) -> None:
        torch.mul(original, (-1) ** repeat, out=whole)

    def check(repeat: int, result: Any) -> None:
        peer.expect(torch.equal(result, expected * (-1) ** repeat), case)

    # All contenders start from this backend's barrier, which lets the ranks go closest together.
    times = peer.time_repeats(peer.repeats_for(whole.nbytes) | 1, rewrite, barrier, call, check)
    whole.copy_(original)
    report_slowest(work, case, times, None, contender)


def barrier() -> None:
    dtensor.torch.all_reduce(torch.zeros(1))


def measure_size(size: int, contender: str, group: Any) -> None:
    rank, work = dist.get_rank(), peer.size_name(size)
    pattern = (torch.arange(size // 4) % 1_000_003).float()
    halves = pattern.chunk(2)
    whole, result, half = (
        pattern * (1 + rank),
        torch.empty_like(pattern),
        torch.empty_like(halves[0]),
    )
    part = halves[rank].clone()
    if contender.endswith("arena"):
        whole, part = (dtensor.torch.empty(each.shape).copy_(each) for each in (whole, part))
    cases: dict[str, tuple[Any, Callable[[], Any], Any]] = {
        "all-reduce": (whole, lambda: dist.all_reduce(whole, group=group) or whole, 3 * pattern),
        "all-gather": (
            part,
            lambda: dist.all_gather_single(result, part, group) or result,
            pattern,
        ),
        "reduce-scatter": (
            whole,
            lambda: dist.reduce_scatter_single(half, whole, group=group) or half,
            3 * halves[rank],
        ),
        "all-to-all": (
            whole,
            lambda: dist.all_to_all_single(result, whole, group=group) or result,
            torch.cat([halves[rank], 2 * halves[rank]]),
        ),
    }
    for case, arguments in cases.items():
        measure(work, case, contender, *arguments)


def beside_gloo() -> None:
    groups = dict.fromkeys(["dtensor", "dtensor, arena"], dist.group.WORLD)
    groups["gloo"] = dist.new_group(backend="gloo")
    for size in SIZES:
        for contender, group in groups.items():
            measure_size(size, contender, group)


def build_deepspeed() -> Any:
    """Only its shared-memory operator, from its source release."""
    from torch.utils import cpp_extension

    folder = Path(sys.prefix) / "share" / DEEPSPEED
    if not (folder / DEEPSPEED).exists():
        download = [
            "download",
            "--quiet",
            "--no-deps",
            "--dest",
            str(folder),
            DEEPSPEED.replace("-", "=="),
        ]
        environment = os.environ | {"DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
        subprocess.run([sys.executable, "-m", "pip", *download], check=True, env=environment)
        with tarfile.open(folder / f"{DEEPSPEED}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    sources = folder / DEEPSPEED / "csrc/cpu"
    return cpp_extension.load(
        "deepspeed_shm_comm",
        [str(sources / "comm" / name) for name in ("shm_interface.cpp", "shm.cpp")],
        extra_cflags=["-O2", "-fopenmp"],
        extra_ldflags=["-fopenmp", "-lrt"],
        extra_include_paths=[str(sources / "includes"), f"{sys.prefix}/include"],
        build_directory=str(folder),
    )


def beside_deepspeed(module: Any) -> None:
    module.initialize(2, dist.get_rank())
    ways = {
        "DeepSpeed": torch.ops.deepspeed.inference_all_reduce_,
        "dtensor": dtensor.torch.all_reduce,
        "dtensor, by torch.distributed": dist.all_reduce,
    }
    for size in SIZES:
        pattern = (torch.arange(size // 4) % 1_000_003).float()
        whole = pattern * (1 + dist.get_rank())
        for contender, way in ways.items():

            def call(way: Any = way, whole: Any = whole) -> Any:
                way(whole)
                return whole

            measure("all-reduce", peer.size_name(size), contender, whole, call, 3 * pattern)


def main() -> None:
    if sys.argv[1] == "gloo":
        return on_ranks(2, beside_gloo, "dtensor")
    module = build_deepspeed()
    # It names its files in /dev/shm after these, and leaves them there.
    job = f"dtensor-bench-{os.getpid()}"
    os.environ.update(LOCAL_SIZE="2", MASTER_ADDR=job, MASTER_PORT="0")
    try:
        on_ranks(2, lambda: beside_deepspeed(module), "dtensor")
    finally:
        for file in Path("/dev/shm").glob(f"*_{job}_*"):
            file.unlink()


if __name__ == "__main__":
    main()
