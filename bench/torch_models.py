"""PyTorch's side of models.cc: torch_models operator | training | generation FOLDER | float8

`download MODEL` prints the folder of a model.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from bench import peer
from bench.torch_ranks import multiply_with_onednn, on_ranks, report_slowest
from bench.torch_work import block_step, digest_of, float8_scale, llama_block, noise, to_float8

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def measure_operators() -> None:
    mesh = init_device_mesh("cpu", (2,))
    x = distribute_tensor(torch.zeros(32, 32), mesh, [Shard(0)])
    twos = distribute_tensor(torch.full((32, 32), 2.0), mesh, [Replicate()])

    def measure(case: str, factor: int, work: Callable[[], Any]) -> None:
        def check(repeat: int, result: Any) -> None:
            peer.expect((result.to_local() == factor * repeat).all(), case)

        times = peer.time_repeats(1001, x.to_local().fill_, peer.nothing, work, check)
        report_slowest("operator", case, times)

    with torch.no_grad():
        measure("32x32 add", 2, lambda: x + x)
        measure("32x32 matmul", 64, lambda: torch.mm(x, twos))


def measure_step(mesh: Any, width: int, tokens: int, case: str, mode: str = "PyTorch") -> None:
    # Without oneDNN's bf16, PyTorch's matmul in it is a hundred times slower than in f32.
    dtype = DTYPES[case] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    block = llama_block(width, tokens, DTYPES[case]).to(dtype)
    # With its input made a DTensor once, a module's gradients share one all-reduce.
    once = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())
    plan = {"self_attn": once, "self_attn.[qkv]_proj": ColwiseParallel(), "mlp": once}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    parallelize_module(block, mesh, plan, src_data_rank=None)
    # A fused step can't mix DTensors with plain tensors.
    groups = [{"params": [p for p in block.parameters() if p.dim() == dims]} for dims in (1, 2)]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, fused=True)
    values = noise((1, tokens, width), 1, 1).to(DTYPES[case]).to(dtype)
    x = values.clone().requires_grad_()
    digests: list[float] = []

    def rewrite(_: int) -> None:
        x.grad = None
        x.data.copy_(values)

    def step() -> Any:
        return block_step(block, optimizer, x).item()

    def keep_digest(_: int, loss: float) -> None:
        digests.append(loss * x.grad.double().norm().item())

    repeats = 3 if width > 1024 else 21
    times = peer.time_repeats(repeats, rewrite, dist.barrier, step, keep_digest)
    digest = digests[peer.WARM_UPS if case == "f32" else 0]
    report_slowest(f"training, hidden {width}", case, times, digest, mode)


def measure_training() -> None:
    mesh = init_device_mesh("cpu", (2,))
    for case in DTYPES:
        measure_step(mesh, 512, 128, case)
        measure_step(mesh, 2048, 1024, case)
    _kept = multiply_with_onednn()
    measure_step(mesh, 512, 128, "f32", "PyTorch, oneDNN")
    measure_step(mesh, 2048, 1024, "f32", "PyTorch, oneDNN")


def measure_generation(folder: str) -> None:
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(2)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    # The file's pages would be slower to read than memory of the process's own.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    tokens = torch.arange(1000, 1032)[None]
    cache = None
    digest = 0

    def next_token() -> Any:
        nonlocal tokens, cache
        output = model(tokens, past_key_values=cache, use_cache=True)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        return tokens

    def add_to_digest(repeat: int, token: Any) -> None:
        nonlocal digest
        digest += (repeat + 1) * token.item()

    with torch.inference_mode():
        next_token()
        times = peer.time_repeats(33, peer.nothing, peer.nothing, next_token, add_to_digest)
    peer.report("generation", "GPT-2", "transformers", times, digest)


def measure_casts(name: str) -> None:
    dtype = DTYPES[name]
    values = noise(((64 << 20) // dtype.itemsize,), 1, 7).to(dtype)
    x = values.clone()

    def rewrite(_: int) -> None:
        x.copy_(values)
        payload.copy_(original_payload)

    def measure(case: str, work: Callable[[], Any]) -> None:
        digests = set()

        def check(_: int, result: Any) -> None:
            digests.add(digest_of(result))

        times = peer.time_repeats(3, rewrite, peer.nothing, work, check)
        peer.expect(len(digests) == 1, case)
        peer.report("float8", f"{name}, {case}", "PyTorch", times, digests.pop())

    scale = float8_scale(x)
    payload, original_payload = to_float8(x, scale), to_float8(x, scale)
    measure("scale and cast", lambda: to_float8(x, scale))
    measure("amax, scale and cast", lambda: to_float8(x, float8_scale(x)))
    measure("widen", lambda: payload.float().mul_(scale.reciprocal()).to(dtype))


def main() -> None:
    suite = sys.argv[1]
    if suite == "download":
        from huggingface_hub import snapshot_download

        files = ["model.safetensors", "config.json"]
        print(json.dumps({"folder": snapshot_download(sys.argv[2], allow_patterns=files)}))
    elif suite == "generation":
        measure_generation(sys.argv[2])
    elif suite == "float8":
        torch.set_num_threads(1)
        for name in DTYPES:
            measure_casts(name)
    else:
        on_ranks(2, measure_training if suite == "training" else measure_operators)


if __name__ == "__main__":
    main()
