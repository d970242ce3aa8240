"""A small model to shard and train, for the tests of the wheel."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def mlp(seed: int = 0) -> Any:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 7))


def tensor_parallel(model: Any, mesh: Any) -> Any:
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def trainer(seed: int, *, dp: Any = None, tp: Any = None) -> tuple[Any, Any]:
    """The model and its optimiser. Both depend on the seed, so that a load must restore both."""
    model = mlp(seed)
    if tp is not None:
        tensor_parallel(model, tp)
    if dp is not None:
        fully_shard(model, mesh=dp)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01 * (1 + seed), foreach=False)


def whole(tensors: Iterable[Any]) -> list[Any]:
    """Copies of them, on the CPU."""
    return [
        (each.full_tensor() if isinstance(each, DTensor) else each).detach().to("cpu", copy=True)
        for each in tensors
    ]


def step(model: Any, optimizer: Any) -> list[Any]:
    """Returns the weights after it."""
    model(torch.arange(14.0).view(2, 7) / 14).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return whole(model.state_dict().values())
