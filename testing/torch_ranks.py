"""Runs a function on PyTorch's ranks, which are forked, for the tests of the wheel."""

import faulthandler
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import traceback
import unittest
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import dtensor.torch  # noqa: F401

_LONGEST_SECONDS = 100

# The usual check starts CUDA, and a process that has done so can't fork ranks that use it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
needs_gpu = unittest.skipUnless(torch.cuda.is_available(), "it needs a GPU")


def device() -> str:
    """The type of this rank's tensors and meshes."""
    return str(torch.get_default_device().type)


def _use_gpu(rank: int, count: int) -> None:
    gpus = torch.cuda.device_count()
    if count > gpus:
        # NCCL refuses two ranks with one host and one GPU.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank % gpus)
    torch.set_default_device("cuda")


def _rank(
    body: Callable[[int], object],
    rank: int,
    count: int,
    backend: str,
    timeout: float,
    folder: str,
    pipe: Any,
) -> None:
    faulthandler.dump_traceback_later(_LONGEST_SECONDS, exit=True)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_TLS="tcp", UCX_NET_DEVICES="lo")
    os.chdir(folder)
    torch.set_num_threads(1)
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
    try:
        if backend == "nccl":
            _use_gpu(rank, count)
        dist.init_process_group(
            backend, f"file://{folder}/store", timedelta(seconds=timeout), count, rank
        )
        result = body(rank)
        if backend in ("gloo", "nccl"):
            dist.barrier()
        if dist.is_initialized():
            dist.destroy_process_group()
        pipe.send_bytes(pickle.dumps((result, None)))
    except BaseException:
        pipe.send_bytes(pickle.dumps((None, f"rank {rank}: {traceback.format_exc()}")))
    sys.stdout.flush()
    os._exit(0)


def on_ranks(
    count: int,
    body: Callable[[int], object],
    backend: str = "dtensor",
    *,
    timeout: float = 60,
    may_die: bool = False,
) -> list[Any]:
    """Returns what each rank does. They start in one empty folder, and on nccl with a GPU."""
    context = multiprocessing.get_context("fork")
    results: list[Any] = [None] * count
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                reader, writer = context.Pipe(duplex=False)
                processes.append(
                    context.Process(
                        target=_rank, args=(body, rank, count, backend, timeout, folder, writer)
                    )
                )
                processes[-1].start()
                writer.close()
                pipes[reader] = rank
            while pipes:
                ready: Any = multiprocessing.connection.wait(pipes)[0]
                rank = pipes.pop(ready)
                try:
                    results[rank], failure = pickle.loads(ready.recv_bytes())
                except EOFError:
                    failure = None if may_die else f"rank {rank} died"
                if failure is not None:
                    raise AssertionError(failure)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def failure_of(call: Callable[[], object]) -> str:
    try:
        call()
    except (RuntimeError, TypeError) as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("it did not fail")
