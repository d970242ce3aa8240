"""PyTorch's side of long_models.cc: torch_long_models experts | attention | pipeline"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from bench import peer
from bench.torch_ranks import multiply_with_onednn, on_ranks, report_slowest
from bench.torch_work import llama_block, noise

EXPERTS, TOP_K, WIDTH = 8, 2, 512


def modes() -> Iterator[tuple[str, Callable[[Any], Any]]]:
    """Each is tried, and the fastest counts."""
    yield "PyTorch", lambda function: function
    yield "PyTorch, compiled", lambda function: torch.compile(function, dynamic=True)
    _kept = multiply_with_onednn()
    yield "PyTorch, oneDNN", lambda function: function


def summed(x: Any) -> float:
    total = x.detach().clone()
    dist.all_reduce(total)
    return float(total)


def route(x: Any, router: Any) -> tuple[Any, Any, Any, Any]:
    weights, choices = F.linear(x, router).softmax(-1).topk(TOP_K)
    order = choices.flatten().argsort(stable=True)
    return x[order // TOP_K], (weights / weights.sum(-1, keepdim=True)), choices, order


def expert(rows: Any, gate_up: Any, down: Any) -> Any:
    gate, up = F.linear(rows, gate_up).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def combine(rows: Any, weights: Any, order: Any) -> Any:
    y = (rows[order.argsort()].view(-1, TOP_K, WIDTH) * weights[..., None]).sum(1)
    return (y * y).sum() / (512 * WIDTH)


def measure_expert_step(hidden: int, mode: str, prepare: Callable[[Any], Any]) -> None:
    rank, swap = dist.get_rank(), collectives.all_to_all_single_autograd
    routed, multiplied, combined = map(prepare, (route, expert, combine))

    def weight(name: str, *shape: int) -> Any:
        return noise(shape, sum(name.encode()), shape[-1] ** -0.5)

    def own(stack: Any) -> list[Any]:
        """A parameter for each expert spares the copies of stacking their gradients."""
        return [matrix.clone().requires_grad_() for matrix in stack.chunk(2)[rank]]

    router = weight("gate.weight", EXPERTS, WIDTH).requires_grad_()
    gate_ups = own(weight("experts.gate_up_proj", EXPERTS, 2 * hidden, WIDTH))
    downs = own(weight("experts.down_proj", EXPERTS, WIDTH, hidden))
    optimizer = torch.optim.AdamW([router, *gate_ups, *downs], fused=True)
    x = noise((512, WIDTH), 1, 1).chunk(2)[rank].clone().requires_grad_()
    digests = []

    def step() -> float:
        optimizer.zero_grad()
        rows, weights, choices, order = routed(x, router)
        counts = choices.flatten().bincount(minlength=EXPERTS)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        sent, received = (each.view(2, -1).sum(1).tolist() for each in (counts, arriving))
        by_expert = (
            (torch.arange(EXPERTS) % len(downs)).repeat_interleave(arriving).argsort(stable=True)
        )
        rows = swap(rows, received, sent, dist.group.WORLD).index_select(0, by_expert)
        parts = rows.split(arriving.view(2, -1).sum(0).tolist())
        rows = torch.cat(list(map(multiplied, parts, gate_ups, downs)))
        rows = swap(rows.index_select(0, by_expert.argsort()), sent, received, dist.group.WORLD)
        loss = combined(collectives.wait_tensor(rows), weights, order)
        loss.backward()
        dist.all_reduce(router.grad)
        optimizer.step()
        return summed(loss)

    def keep_digest(_: int, loss: float) -> None:
        digests.append(loss * summed(x.grad.square().sum()) ** 0.5)
        x.grad = None

    times = peer.time_repeats(15, peer.nothing, dist.barrier, step, keep_digest)
    report_slowest("experts", f"width {hidden}", times, digests[0], mode)


def measure_experts() -> None:
    for mode, prepare in modes():
        for hidden in (192, 1408):
            measure_expert_step(hidden, mode, prepare)


def measure_attention() -> None:
    """Compiling calls the same kernel, and flex_attention has no backward pass on a CPU."""
    *inputs, gradient = (
        noise((1, 4, 8192, 64), seed, 1).chunk(2, 1)[dist.get_rank()].clone()
        for seed in range(1, 5)
    )
    inputs = [x.requires_grad_() for x in inputs]
    digests = []

    def run() -> Any:
        y = F.scaled_dot_product_attention(*inputs, is_causal=True)
        return torch.autograd.grad(y, inputs, gradient)

    def keep_digest(_: int, gradients: Any) -> None:
        digests.append(sum(summed(each.square().sum()) ** 0.5 for each in gradients))

    times = peer.time_repeats(3, peer.nothing, dist.barrier, run, keep_digest, warm_ups=1)
    report_slowest("attention", "8,192 tokens", times, digests[0])


def measure_pipeline() -> None:
    x = noise((8, 128, WIDTH), 1, 1)
    for mode, prepare in modes():
        blocks = torch.nn.Sequential(*(llama_block(WIDTH, 128, torch.float32) for _ in range(2)))
        for block in blocks:
            block.forward = prepare(block.forward)
        stage = PipelineStage(blocks, dist.get_rank(), 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 8, lambda y, _: (y * y).mean(), scale_grads=False)

        def step(schedule: Any = schedule) -> float:
            losses: list[Any] = []
            schedule.step(x) if dist.get_rank() == 0 else schedule.step(target=x, losses=losses)
            return summed(sum(losses, torch.zeros(())))

        def clear(_: int, own: Any = blocks) -> None:
            own.zero_grad()

        digests: dict[int, float] = {}
        times = peer.time_repeats(5, clear, dist.barrier, step, digests.__setitem__, 1)
        report_slowest("pipeline", "2 stages, 8 microbatches", times, digests[0], mode)


if __name__ == "__main__":
    suites = {
        "experts": measure_experts,
        "attention": measure_attention,
        "pipeline": measure_pipeline,
    }
    on_ranks(2, suites[sys.argv[1]])
