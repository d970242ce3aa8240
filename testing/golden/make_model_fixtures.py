"""Makes operators.safetensors and llama.safetensors with PyTorch and transformers.

Usage: ./dev peers python testing/golden/make_model_fixtures.py
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

FOLDER = Path(__file__).resolve().parent
Case = tuple[Callable[..., Any], list[torch.Tensor]]


def real(*shape: int) -> torch.Tensor:
    """Sixteenths, which bf16 holds exactly, and which often tie."""
    return torch.randint(-32, 33, shape).double() / 16


def positive(*shape: int) -> torch.Tensor:
    return real(*shape).abs() + 0.25


def coarse(*shape: int) -> torch.Tensor:
    return real(*shape).round()


def ids(limit: int, *shape: int) -> torch.Tensor:
    return torch.randint(limit, shape)


def rotary(x: torch.Tensor, first: int, theta: float, interleaved: bool) -> torch.Tensor:
    length, width = x.shape[-2:]
    angles = torch.outer(
        torch.arange(first, first + length).double(),
        theta ** -(torch.arange(0, width, 2).double() / width),
    )
    pairs = x.unflatten(-1, (-1, 2)) if interleaved else x.unflatten(-1, (2, -1)).mT
    turned = torch.view_as_complex(pairs.contiguous()) * torch.polar(
        torch.ones_like(angles), angles
    )
    return (torch.view_as_real(turned) if interleaved else torch.view_as_real(turned).mT).flatten(
        -2
    )


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    visible = torch.ones(q.shape[-2], k.shape[-2]).tril(k.shape[-2] - q.shape[-2]).bool()
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


def elementwise_cases() -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for name in ["neg", "abs", "exp", "sin", "cos", "tanh", "sigmoid", "clone"]:
        cases[name] = getattr(torch, name), [real(5, 3)]
    for name in ["log", "sqrt", "rsqrt"]:
        cases[name] = getattr(torch, name), [positive(5, 3)]
    for name in ["gelu", "silu", "relu"]:
        cases[name] = getattr(F, name), [real(5, 3) * 2]
    for name in ["maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"]:
        cases[name] = getattr(torch, name), [coarse(5, 3), coarse(3)]
    return cases | {
        "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), [real(5, 3) * 2]),
        "gated_silu": (lambda a, b: F.silu(a) * b, [real(5, 3), real(5, 3)]),
        "add": (torch.add, [real(5, 3), real(5, 3)]),
        "sub": (torch.sub, [real(5, 1), real(1, 3)]),
        "mul": (torch.mul, [real(2, 5, 3), real(5, 1)]),
        "div": (torch.div, [real(5, 3), positive(3)]),
        "pow": (torch.pow, [positive(5, 3), real(3)]),
        "square": (lambda x: x**2, [real(5, 3)]),
        "scalars": (lambda x: 2 / (3 - x * 0.5) + 10, [real(5, 3)]),
        "scalar_tensor": (torch.mul, [real(5, 3), real()]),
        "reused": (lambda x: x * x + x, [real(5, 3)]),
        "integers": (lambda a, b: torch.maximum(a * b - 3, -a).abs(), [ids(9, 5, 3), ids(9, 3)]),
        "promotion": (lambda a, b: a * b + a / 2, [ids(9, 5, 3), real(3)]),
        "where": (torch.where, [real(5, 3) > 0, real(5, 3), real(3)]),
        "where_scalar": (lambda c, x: torch.where(c, -1.5, x), [real(3) > 0, real(5, 3)]),
        "cast": (lambda x: x.bfloat16().float(), [real(5, 3)]),
        "cast_to_integers": (lambda x: x.int(), [real(5, 3)]),
    }


def other_cases() -> dict[str, Case]:
    targets = torch.tensor([[6, -100, 0], [3, 5, 6]])
    return {
        "matmul": (torch.matmul, [real(5, 4), real(4, 3)]),
        "matmul_batched": (torch.matmul, [real(3, 2, 5), real(3, 5, 4)]),
        "matmul_broadcast": (torch.matmul, [real(2, 1, 3, 4), real(3, 4, 2)]),
        "matmul_vector": (torch.matmul, [real(5, 4), real(4)]),
        "vector_matmul": (torch.matmul, [real(5), real(2, 5, 3)]),
        "matmul_empty": (torch.matmul, [real(3, 0), real(0, 2)]),
        "linear": (F.linear, [real(2, 3, 5), real(4, 5), real(4)]),
        "linear_in_out": (lambda x, w, b: x @ w + b, [real(3, 5), real(5, 4), real(4)]),
        "sum": (torch.sum, [real(5, 3)]),
        "sum_dims": (lambda x: x.sum((0, 2), keepdim=True), [real(5, 2, 3)]),
        "sum_bools": (lambda x: x.sum(0), [real(5, 3) > 0]),
        "mean": (lambda x: x.mean(0), [real(5, 3)]),
        "max": (lambda x: x.amax(-1), [coarse(3, 5)]),
        "max_integers": (lambda x: x.amax(0), [ids(9, 5, 3) - 20]),
        "min": (lambda x: x.amin((0, 1), keepdim=True), [coarse(2, 5, 3)]),
        "argmax": (lambda x: x.argmax(0), [coarse(7, 3)]),
        "norm": (lambda x: x.norm(2, 0), [real(5, 3) * torch.tensor([1, 0, 1])]),
        "norm_1": (lambda x: x.norm(1), [coarse(5, 3)]),
        "norm_3": (lambda x: x.norm(3, 1, keepdim=True), [real(3, 5)]),
        "norm_infinity": (lambda x: x.norm(torch.inf, 1), [real(3, 5)]),
        "reshape_apart": (lambda x: x.reshape(2, 5, -1), [real(2, 10)]),
        "reshape_together": (lambda x: x.reshape(10, 1, 3), [real(5, 2, 3)]),
        "reshape_across": (lambda x: x.reshape(4, 9), [real(6, 1, 6)]),
        "transpose": (lambda x: x.transpose(0, -1), [real(5, 2, 3)]),
        "slice": (lambda x: x[2:-1], [real(7, 3)]),
        "split": (lambda x: x.split([4, 0, 3], 1), [real(3, 7)]),
        "concat": (lambda a, b: torch.cat([a, b, a]), [real(5, 3), real(2, 3)]),
        "softmax": (lambda x: x.softmax(-1), [real(3, 5) * 4]),
        "softmax_first": (lambda x: x.softmax(0), [real(5, 1)]),
        "layer_norm": (lambda x, w, b: F.layer_norm(x, [5], w, b), [real(3, 5), real(5), real(5)]),
        "layer_norm_bare": (lambda x: F.layer_norm(x, [5], eps=0.1), [real(2, 3, 5)]),
        "rms_norm": (lambda x, w: F.rms_norm(x, [5], w, 1e-6), [real(3, 5), real(5)]),
        "embedding": (F.embedding, [ids(7, 2, 5), real(7, 3)]),
        "cross_entropy": (lambda x, t: F.cross_entropy(x.mT, t), [real(2, 3, 7) * 4, targets]),
        "cross_entropy_each": (
            lambda x, t: F.cross_entropy(x, t, reduction="none"),
            [real(5, 2), ids(2, 5)],
        ),
        "cross_entropy_sum": (
            lambda x, t: F.cross_entropy(x, t, reduction="sum", ignore_index=1),
            [real(5, 4), ids(4, 5)],
        ),
        "rotary": (lambda x: rotary(x, 0, 10000, False), [real(2, 5, 6)]),
        "rotary_interleaved": (lambda x: rotary(x, 3, 50, True), [real(5, 4)]),
        "attention": (attention, [real(2, 6, 5, 4), real(2, 3, 5, 4), real(2, 3, 5, 2)]),
        "attention_cached": (attention, [real(2, 2, 3), real(1, 5, 3), real(1, 5, 3)]),
        "attention_full": (
            lambda *x: F.scaled_dot_product_attention(*x, scale=0.3),
            [real(2, 4, 3), real(2, 3, 3), real(2, 3, 3)],
        ),
        # Rows of several vectors and a remainder, and more than one block of queries.
        "long_gelu": (lambda x, b: F.gelu(x + b), [real(3, 71), real(71)]),
        "long_softmax": (lambda x: x.softmax(-1), [real(3, 71)]),
        "long_layer_norm": (
            lambda x, w, b: F.layer_norm(x, [71], w, b),
            [real(3, 71), real(71), real(71)],
        ),
        "long_cross_entropy": (F.cross_entropy, [real(4, 71), torch.tensor([0, 17, 63, 70])]),
        "long_embedding": (F.embedding, [ids(3, 5), real(3, 71)]),
        "long_attention": (attention, [real(2, 131, 2), real(1, 140, 2), real(1, 140, 2)]),
    }


def masked_attention(*inputs: torch.Tensor, window: int = 0, causal: bool = True) -> torch.Tensor:
    q, k, v, padding, lengths = inputs
    places = torch.arange(k.shape[-2])
    sequences = (places[:, None] >= lengths.cumsum(-1)[..., None, :]).sum(-1)
    distances = places[-q.shape[-2] :, None] - places
    visible = sequences[..., -q.shape[-2] :, None] == sequences[..., None, :]
    visible = visible & padding.bool()[..., None, :] & (distances.abs() < (window or len(places)))
    visible = visible & (distances >= 0) if causal else visible
    return F.scaled_dot_product_attention(q, k, v, visible.unsqueeze(-3), enable_gqa=True)


def rotary_at(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    angles = positions[..., None] * 10000 ** -(torch.arange(0, 6, 2).double() / 6)
    angles = torch.cat([angles, angles], -1)
    return apply_rotary_pos_emb(x, x, angles.cos(), angles.sin())[0]  # type: ignore[no-any-return,unused-ignore]


def stable_top(x: torch.Tensor, k: int, dim: int, largest: bool) -> tuple[torch.Tensor, ...]:
    return tuple(
        part.narrow(dim, 0, k) for part in x.sort(dim=dim, descending=largest, stable=True)
    )


def batch_cases() -> dict[str, Case]:
    padding = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 0, 0]])
    lengths = torch.tensor([[3, 0, 4], [1, 2, 2]])

    def heads(queries: int = 7) -> list[torch.Tensor]:
        return [real(2, 4, queries, 3), real(2, 2, 7, 3), real(2, 2, 7, 2)]

    return {
        "attention_masked": (masked_attention, [*heads(), padding, lengths]),
        "attention_window": (
            lambda *x: masked_attention(*x, window=2),
            [*heads(3), padding[1].bool(), lengths[:1]],
        ),
        "attention_both_ways": (
            lambda *x: masked_attention(*x, window=3, causal=False),
            [*heads(), padding.bool(), lengths[0]],
        ),
        "rotary_positions": (rotary_at, [real(2, 3, 5, 6), ids(9, 2, 5)]),
        "gather": (lambda x, i: x.gather(0, i), [real(5, 3), ids(5, 7, 3)]),
        "gather_integers": (lambda x, i: x.gather(1, i), [ids(99, 2, 5, 3), ids(5, 2, 2, 3)]),
        "gather_bools": (lambda x, i: x.gather(1, i), [real(3, 5) > 0, ids(5, 3, 4)]),
        "scatter_add": (
            lambda x, i, y: x.scatter_add(1, i, y),
            [real(3, 4), ids(4, 3, 7), real(3, 7)],
        ),
        "scatter_add_integers": (
            lambda x, i, y: x.scatter_add(0, i, y),
            [ids(9, 5), ids(5, 40), ids(9, 40)],
        ),
        "sort": (lambda x: stable_top(x, 7, 0, False), [coarse(7, 3)]),
        "sort_integers": (lambda x: stable_top(x, 37, 1, True), [ids(9, 2, 37) - 4]),
        "top_k": (lambda x: stable_top(x, 3, 1, True), [coarse(3, 11)]),
        "top_k_smallest": (
            lambda x: tuple(x.topk(2, 0, largest=False)),
            [torch.randperm(18).view(6, 3) / 4],
        ),
    }


def operator_fixtures() -> dict[str, torch.Tensor]:
    """For each case, in f64: its inputs, its outputs, and the gradients of both."""
    tensors: dict[str, torch.Tensor] = {}
    for name, (function, inputs) in (elementwise_cases() | other_cases() | batch_cases()).items():
        results = function(*[x.requires_grad_(x.is_floating_point()) for x in inputs])
        outputs = results if isinstance(results, tuple) else [results]
        gradients = {
            i: real(*y.shape).to(y.dtype) for i, y in enumerate(outputs) if y.requires_grad
        }
        if gradients:
            torch.autograd.backward([outputs[i] for i in gradients], list(gradients.values()))
        for kind, values in {
            "input": enumerate(inputs),
            "output": enumerate(outputs),
            "output_gradient": gradients.items(),
            "input_gradient": [(i, x.grad) for i, x in enumerate(inputs) if x.grad is not None],
        }.items():
            tensors |= {f"{name}.{kind}{i}": value for i, value in values}
    return tensors


def llama_fixtures() -> dict[str, torch.Tensor]:
    """A tiny model, its logits and gradients, and its training under each optimiser."""
    config = LlamaConfig(
        vocab_size=19,
        hidden_size=12,
        intermediate_size=11,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=3,
        head_dim=4,
        initializer_range=0.3,
    )
    model = LlamaForCausalLM(config)
    start = {name: value.clone() for name, value in model.state_dict().items()}
    tokens = ids(19, 3, 8)
    tensors = start | {"tokens": tokens}
    optimisers = {
        "adamw": torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1),
        "sgd": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01),
    }
    for name, optimiser in optimisers.items():
        model.load_state_dict(start)
        curve = []
        for step in range(5):
            optimiser.zero_grad()
            logits = model(tokens[:, :-1]).logits
            loss = F.cross_entropy(logits.mT, tokens[:, 1:])
            loss.backward()  # type: ignore[no-untyped-call,unused-ignore]
            if step == 0:
                tensors["logits"] = logits
                tensors |= {f"gradient.{n}": p.grad.clone() for n, p in model.named_parameters()}
            curve.append(
                [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 2).item()]
            )
            optimiser.step()
        tensors[f"{name}.losses_and_norms"] = torch.tensor(curve)
    return tensors


def main() -> None:
    for name, make in {"operators": operator_fixtures, "llama": llama_fixtures}.items():
        torch.manual_seed(0)
        tensors = {
            key: (x.float() if x.is_floating_point() else x).detach().contiguous().clone()
            for key, x in make().items()
        }
        save_file(tensors, FOLDER / f"{name}.safetensors", {"torch": str(torch.__version__)})


if __name__ == "__main__":
    main()
