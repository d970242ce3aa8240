"""PyTorch programs on this backend and on gloo, and checkpoints: wheel_models llama | dcp"""

import contextlib
import functools
import importlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor.torch
from bench import peer
from bench.torch_ranks import on_ranks, report_slowest

# Each rank's own bytes, as they lie in its memory.
PLAINLY = "plain files"
# PyTorch's backend for tests, whose collectives do nothing.
SILENTLY = "no communication"


def llama() -> Any:
    """SmolLM2-135M, with 12 and 4 heads for its 9 and 3."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=12,
        num_key_value_heads=4,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def measure_step(model: Any, contender: str) -> None:
    mesh = init_device_mesh("cpu", (2,))
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.arange(64)[None] * 7 + dist.get_rank()
    losses: list[float] = []

    def step() -> Any:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    times = peer.time_repeats(
        3, peer.nothing, dist.barrier, step, lambda _, loss: losses.append(loss)
    )
    report_slowest("an FSDP2 step", "Llama", times, losses[-1], contender)


def measure_token(model: Any, contender: str) -> None:
    plan = {f"*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan, src_data_rank=None)
    tokens, cache, logits = torch.arange(1000, 1032)[None], None, []

    def next_token() -> Any:
        nonlocal tokens, cache
        output = model(tokens, past_key_values=cache, use_cache=True)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        return output.logits

    with torch.no_grad():
        times = peer.time_repeats(
            15,
            peer.nothing,
            dist.barrier,
            next_token,
            lambda _, last: logits.append(last.max().item()),
        )
    check = None if contender == SILENTLY else logits[-1]
    report_slowest("a tensor-parallel token", "Llama", times, check, contender)


def measure_checkpoints(folder: Path) -> None:
    """64 tensors of 16 MiB are saved by rows, and loaded by columns, from the page cache."""
    mesh = init_device_mesh("cpu", (2,))
    pattern = (torch.arange(2048 * 2048) % 1_000_003).float().view(2048, 2048)
    saved, loaded = (
        {
            f"w{at}": distribute_tensor(
                pattern + at, mesh, [Shard(dim)], src_data_rank=None
            ).clone()
            for at in range(64)
        }
        for dim in (0, 1)
    )

    def remove(_: int) -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(path, ignore_errors=True)

    def clear(_: int) -> None:
        for tensor in loaded.values():
            tensor.to_local().zero_()

    def check(_: int, __: object) -> None:
        own = pattern.chunk(2, 1)[dist.get_rank()]
        peer.expect(
            all(each.to_local().equal(own + at) for at, each in enumerate(loaded.values())), "load"
        )

    def write_plainly() -> None:
        path.mkdir(exist_ok=True)
        with open(path / str(dist.get_rank()), "wb", buffering=0) as file:
            for tensor in saved.values():
                file.write(tensor.to_local().numpy())
            os.fsync(file.fileno())

    def read_plainly() -> None:
        with open(path / str(dist.get_rank()), "rb", buffering=0) as file:
            for tensor in loaded.values():
                file.readinto(tensor.to_local().numpy())

    path = folder / "saved"
    ways: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "PyTorch": (
            lambda: dcp.save(saved, checkpoint_id=path),
            lambda: dcp.load(loaded, checkpoint_id=path),
        ),
        "dtensor": (
            lambda: dtensor.torch.save(saved, path),
            lambda: dtensor.torch.load(loaded, path),
        ),
        PLAINLY: (write_plainly, read_plainly),
    }
    for contender, (save, load) in ways.items():
        times = peer.time_repeats(3, remove, dist.barrier, save, peer.nothing)
        report_slowest("saving", "1 GiB", times, None, contender)
        times = peer.time_repeats(
            3, clear, dist.barrier, load, peer.nothing if contender == PLAINLY else check
        )
        report_slowest("loading on another mesh", "1 GiB", times, None, contender)


def main() -> None:
    if sys.argv[1] == "dcp":
        with tempfile.TemporaryDirectory() as folder:
            return on_ranks(2, lambda: measure_checkpoints(Path(folder)))
    # Threads that ran before the ranks are forked would leave their locks behind.
    torch.set_num_threads(1)
    model = llama()
    for measure in (measure_step, measure_token):
        for contender, backend in [
            ("gloo", "gloo"),
            ("dtensor", "dtensor"),
            ("dtensor, accelerated", "dtensor"),
        ]:
            if measure is measure_token or contender == backend:
                with (
                    contextlib.nullcontext() if contender == backend else dtensor.torch.accelerate()
                ):
                    on_ranks(2, functools.partial(measure, model, contender), backend)
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    on_ranks(2, functools.partial(measure_token, model, SILENTLY), "fake")


if __name__ == "__main__":
    main()
