"""Starts PyTorch's ranks over the loopback interface."""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from bench import peer


def on_ranks(
    count: int,
    body: Callable[[], None],
    backend: str = "gloo",
    before: Callable[[int], None] = peer.nothing,
) -> None:
    """Each rank has one compute thread. None is bound, since gloo has threads of its own."""

    def run(rank: int, folder: str) -> None:
        before(rank)
        torch.set_num_threads(1)
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=count)
        body()
        dist.barrier()
        dist.destroy_process_group()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), count, start_method="fork")


def multiply_with_onednn() -> Any:
    """Lasts as long as the result does. On AMD's processors, MKL is half as fast in f32."""

    def multiply(left: Any, right: Any) -> Any:
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", multiply, "CPU")
    return library


def report_slowest(
    work: str,
    case: str,
    times: Sequence[float],
    check: float | None = None,
    contender: str = "PyTorch",
) -> None:
    slowest = torch.tensor(times, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        peer.report(work, case, contender, slowest.tolist(), check)
