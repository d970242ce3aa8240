"""Eager PyTorch's side of gpu_bench.cc: torch_gpu.py LARGEST_MIB [DEVICE]

It prints the seconds and the digest of a float8 cast, and then of a training step.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from bench.torch_work import block_step, digest_of, float8_scale, llama_block, noise, to_float8

ROUNDS = 7
CALLS_PER_ROUND = 10


def median_seconds(work: Callable[[], Any], synchronize: Callable[[], None]) -> float:
    times = []
    for _ in range(ROUNDS + 1):
        synchronize()
        start = time.perf_counter()
        for _ in range(CALLS_PER_ROUND):
            work()
        synchronize()
        times.append((time.perf_counter() - start) / CALLS_PER_ROUND)
    return statistics.median(times[1:])


def main() -> None:
    mebibytes = int(sys.argv[1])
    device = sys.argv[2] if len(sys.argv) > 2 else "cuda"
    torch.set_default_device(device)
    synchronize = getattr(torch, device).synchronize

    values = noise((mebibytes << 19,), 1, 7).bfloat16()

    def cast() -> Any:
        return to_float8(values, float8_scale(values))

    print(median_seconds(cast, synchronize), digest_of(cast()))

    width, tokens = (4096, 2048) if mebibytes >= 64 else (64, 16)
    block = llama_block(width, tokens, torch.bfloat16)
    optimizer = torch.optim.AdamW(block.parameters(), lr=1e-3, fused=True)
    x = noise((1, tokens, width), 1, 1).bfloat16().requires_grad_()

    def step() -> Any:
        x.grad = None
        return block_step(block, optimizer, x)

    digest = step().item() * x.grad.double().norm().item()
    print(median_seconds(step, synchronize), digest)


if __name__ == "__main__":
    main()
