"""Makes the files of torch_files/ with PyTorch, and beside each, as safetensors, what it holds.

Usage: ./dev peers python testing/golden/make_torch_files.py
"""

import argparse
import collections
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

FOLDER = Path(__file__).resolve().parent / "torch_files"


def flatten(state: Any, name: str = "") -> dict[str, Any]:
    if isinstance(state, torch.Tensor):
        return {name: state.detach().contiguous().clone()}
    pairs: Any = ()
    if isinstance(state, dict | list | tuple):
        pairs = state.items() if isinstance(state, dict) else enumerate(state)
    flat: dict[str, Any] = {}
    for key, value in pairs:
        flat |= flatten(value, f"{name}.{key}" if name else str(key))
    return flat


def views() -> dict[str, Any]:
    base = torch.randn(6, 10)
    flat = torch.randn(40).bfloat16()
    return {
        "model": collections.OrderedDict(
            whole=torch.nn.Parameter(base),
            tied=base,
            transposed=base.t(),
            window=base[1:5, 2:9:3],
            expanded=torch.arange(3.0).expand(4, 3),
            channels_last=torch.randn(2, 3, 4, 5).half().to(memory_format=torch.channels_last),
        ),
        "parts": [flat[:12].view(3, 4), flat[12:].view(7, 4)],
        "optimizer": {"state": {0: {"step": torch.tensor(7)}}, "param_groups": [{"lr": 0.1}]},
        "empty": torch.zeros(0, 3),
        "mask": torch.tensor([True, False, True]),
        "naïve name": torch.arange(5, dtype=torch.int16),
        "epoch": 3,
        "args": argparse.Namespace(seed=2**70, tags={"a"}, blob=b"\0\xff"),
    }


def save_dtensors(rank: int, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(1)
    whole = {"weight": torch.randn(5, 4), "norm": torch.randn(4), "buffer": torch.randn(2)}
    mesh = init_device_mesh("cpu", (2,))
    state = {
        "weight": distribute_tensor(whole["weight"], mesh, [Shard(0)]),
        "norm": distribute_tensor(whole["norm"], mesh, [Replicate()]),
        "buffer": whole["buffer"],
    }
    torch.save(state, FOLDER / "dtensors" / f"model_world_size_2_rank_{rank}.pt")
    kind = SerializationFormat.SAFETENSORS
    dcp.save(
        state, storage_writer=dcp.FileSystemWriter("dcp_of_safetensors", serialization_format=kind)
    )
    if rank == 0:
        save_file(whole, FOLDER / "dtensors.safetensors")
    dist.destroy_process_group()


class Command:
    """Loading it in Python would create a file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return os.system, ("touch was_executed",)


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "dtensors").mkdir(parents=True)
    os.chdir(FOLDER)  # DCP records the path that it is given.
    torch.manual_seed(0)
    state = views()
    save_file(flatten(state), "views.safetensors")
    torch.save(state, "views.pt")
    torch.save(state, "views_protocol_4.pt", pickle_protocol=4)
    torch.save(state, "views_old_format.pt", _use_new_zipfile_serialization=False)

    rare = {
        "e4m3": torch.randn(4, 3).to(torch.float8_e4m3fn).t(),
        "e5m2": torch.randn(5).to(torch.float8_e5m2),
        "u32": torch.tensor([1, 2**32 - 1], dtype=torch.uint32),
        "c64": torch.randn(3, 2, dtype=torch.complex64),
    }
    save_file(flatten(rare), "rare_dtypes.safetensors")
    torch.save(rare, "rare_dtypes.pt")
    torch.save(
        {
            "good": torch.ones(2),
            "command": Command(),
            "bad.sparse": torch.eye(2).to_sparse(),
            "bad.c128": torch.ones(2, dtype=torch.complex128),
            "bad.conjugate": rare["c64"].conj(),
        },
        "unreadable.pt",
    )
    torch.save(torch.nn.Linear(2, 2), "module.pt")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.multiprocessing.spawn(save_dtensors, (f"{folder}/store",), nprocs=2)


if __name__ == "__main__":
    main()
