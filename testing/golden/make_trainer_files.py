"""Makes the files of trainer_files/ with PyTorch, and beside them, as safetensors, what they hold.

Usage: ./dev peers python testing/golden/make_trainer_files.py
"""

import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ShardMetadata
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

FOLDER = Path(__file__).resolve().parent / "trainer_files"


def counting(*shape: int, start: int = 0) -> Any:
    return torch.arange(start, start + torch.Size(shape).numel()).float().view(shape)


def dtensors(rank: int) -> dict[str, Any]:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    state = {}
    for i, pair in enumerate(itertools.product([Shard(0), Shard(1), Replicate()], repeat=2)):
        state[f"pair{i}"] = distribute_tensor(counting(5, 3, start=i), mesh, pair)
    state["few_rows"] = distribute_tensor(counting(1, 2), mesh, [Shard(0), Shard(0)])
    state["on_tp"] = distribute_tensor(counting(3, 2), mesh["tp"], [Shard(0)])
    state["on_dp"] = distribute_tensor(counting(3, 2), mesh["dp"], [Shard(1)])
    state["sections"] = distribute_tensor(
        counting(12, 1), mesh["tp"], [_StridedShard(0, split_factor=3)]
    )
    backwards = dist.DeviceMesh("cpu", [3, 1, 2, 0])
    state["backwards"] = DTensor.from_local(
        counting(2, start=2 * [3, 1, 2, 0].index(rank)), backwards, [Shard(0)]
    )

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 10), torch.nn.Linear(10, 3))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    return {**state, **model.state_dict()}


def sharded_tensors(rank: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """In "rows" the last rank has no shard, and in "tiles" each has two."""
    whole = {"rows": counting(5, 2), "tiles": counting(4, 6, start=100)}
    boxes = {
        "rows": [([2 * rank, 0], [min(2, 5 - 2 * rank), 2])] if rank < 3 else [],
        "tiles": [([rank, 0], [1, 2]), ([3 - rank, 2], [1, 4])],
    }
    state: dict[str, Any] = {}
    for name, own in boxes.items():
        shards = [
            sharded_tensor.Shard(
                whole[name][at[0] : at[0] + size[0], at[1] : at[1] + size[1]].clone(),
                ShardMetadata(at, size, f"rank:{rank}/cpu"),
            )
            for at, size in own
        ]
        state[name] = sharded_tensor.init_from_local_shards(shards, *whole[name].shape)
    return state, whole


def save_on_ranks(rank: int, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    state = dtensors(rank)
    whole = {name: tensor.full_tensor().contiguous() for name, tensor in state.items()}
    whole["backwards"] = counting(8)
    torch.save(state, f"dtensors/rank_{rank}.pt")
    partial = DTensor.from_local(counting(2), init_device_mesh("cpu", (4,)), [Partial()])
    shards, tiles = sharded_tensors(rank)
    torch.save(shards, f"sharded_tensors/rank_{rank}.pt")
    stage_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))["dp"]
    norm = distribute_tensor(counting(4, start=4 * (rank // 2)), stage_mesh, [Shard(0)])
    for folder, layer in [("stages", rank // 2), ("stages_from_0", 0)]:
        torch.save({f"layers.{layer}.ffn_norm.weight": norm}, f"{folder}/rank_{rank}.pt")
    some = {name: state[name] for name in ("pair1", "1.bias")}
    writer = dcp.FileSystemWriter("zstd", _extensions=[ZStandard()])
    dcp.save(some | {"step": 7}, storage_writer=writer)
    # Large once it is expanded. Element i of tensor n is i % 251 + n.
    cycle = torch.arange(2048 * 1024, dtype=torch.int32).view(2048, 1024) % 251
    large = {f"w{n}": distribute_tensor(cycle + n, stage_mesh, [Shard(n % 2)]) for n in range(6)}
    dcp.save(large, storage_writer=dcp.FileSystemWriter("zstd_large", _extensions=[ZStandard()]))
    if rank == 0:
        torch.save({"sum": partial}, "partial.pt")
        save_file(whole, "dtensors.safetensors")
        save_file(tiles, "sharded_tensors.safetensors")
        torch.save({name: whole[name] for name in some} | {"step": 7}, "zstd.pt")
    dist.destroy_process_group()


def save_optimisers() -> None:
    """Of a model with the layers a, b and c, and of the same with b called d."""
    for folder, second, is_flat in [
        ("adam", "b", False),
        ("adam_d", "d", False),
        ("flat", "b", True),
    ]:
        torch.manual_seed(0)
        layers = {name: torch.nn.Linear(2, 3, bias=False) for name in ("a", second, "c")}
        model = torch.nn.ModuleDict(layers)
        first, middle, last = model.parameters()
        optimizer = torch.optim.AdamW([{"params": [first, middle]}, {"params": [last], "lr": 0.5}])
        sum((p * p).sum() for p in model.parameters()).backward()
        optimizer.step()
        options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
        weights, moments = get_state_dict(model, optimizer, options=options)
        if is_flat:
            moments = {k: v for k, v in moments.items() if k.endswith((".lr", "exp_avg", "step"))}
        else:
            moments["param_groups"] = [
                {key: group[key] for key in ("lr", "params")} for group in moments["param_groups"]
            ]
        dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=folder, no_dist=True)


def save_single_files() -> None:
    arrays = {
        "f32": np.arange(6, dtype=np.float32).reshape(2, 3) - 2.5,
        "fortran": np.asfortranarray(np.arange(24, dtype=np.int64).reshape(2, 3, 4)),
        "mask": np.array([True, False]),
        "empty": np.zeros((0, 2), dtype=np.float16),
    }
    save_file({k: torch.from_numpy(v).contiguous() for k, v in arrays.items()}, "numpy.safetensors")
    others = {"words": np.array(["a"]), "rng": ("MT19937", np.arange(4, dtype=np.uint32), 0)}
    for protocol in (2, 4, 5):
        torch.save(arrays | others, f"numpy_{protocol}.pt", pickle_protocol=protocol)

    net = torch.nn.Linear(2, 2)
    save_file({f"state_dict.{k}": v for k, v in net.state_dict().items()}, "lightning.safetensors")
    state = {
        "state_dict": net.state_dict(),
        "hyper_parameters": {"net": net, "lr": 0.1, "shuffle": True, "seed": 2**40},
    }
    torch.save(state, "lightning.ckpt")
    del state["hyper_parameters"]["net"]
    torch.save(state, "protocol_2.pt")
    torch.save(state, "protocol_1.pt", pickle_protocol=1)
    torch.save(state, "protocol_1_old.pt", pickle_protocol=1, _use_new_zipfile_serialization=False)
    state["hyper_parameters"]["lr"] = 0.25
    torch.save(state, "other_lr.pt")

    wide = torch.complex(counting(3, 4).double(), -counting(3, 4).double())
    torch.save({"c128": wide.t(), "one": wide[1, 1].clone()}, "c128.pt")
    dcp.save({"c128": wide.t().contiguous(), "one": wide[1, 1]}, checkpoint_id="c128", no_dist=True)
    packed = {"w": torch.arange(12, dtype=torch.uint8).view(3, 4).view(torch.float4_e2m1fn_x2)}
    torch.save(packed, "fp4.pt")
    save_file(packed, "fp4.safetensors")


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name in ("dtensors", "sharded_tensors", "stages", "stages_from_0"):
        (FOLDER / name).mkdir(parents=True)
    os.chdir(FOLDER)  # DCP records the path that it is given.
    save_optimisers()
    save_single_files()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.multiprocessing.spawn(save_on_ranks, (f"{folder}/store",), nprocs=4)


if __name__ == "__main__":
    main()
