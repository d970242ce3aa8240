"""PyTorch's side of model_work.h, on its default device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

HEAD_DIM = 64


def noise(shape: Sequence[int], seed: int, scale: float) -> Any:
    index = torch.arange(torch.Size(shape).numel())
    numbers = (index * index + seed * index) % 1_000_003
    return ((numbers.double() / 500_001 - 1) * scale).float().reshape(shape)


def digest_of(x: Any) -> float:
    columns = x.view(torch.uint8).view(-1, 4096, 64).sum(1, dtype=torch.int32).sum(0)
    return float((columns * torch.arange(1, 65)).sum().item())


def float8_scale(x: Any) -> Any:
    """This and to_float8 take the steps that torchao does."""
    return (448 / x.abs().max().double().clamp(min=1e-12)).float()


def to_float8(x: Any, scale: Any) -> Any:
    return (x.float() * scale).clamp_(-448, 448).to(torch.float8_e4m3fn)


def module_of(forward: Callable[[Any, Any], Any], **children: Any) -> Any:
    module = torch.nn.ModuleDict(children)
    module.forward = lambda x: forward(module, x)
    return module


def llama_block(width: int, tokens: int, dtype: Any) -> Any:
    """The block of examples/llama.h."""
    angles = torch.arange(tokens)[:, None] * 10000 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    cos = torch.cat([angles.cos(), angles.cos()], -1).to(dtype)
    sin = torch.cat([-angles.sin(), angles.sin()], -1).to(dtype)

    def attend(layers: Any, x: Any) -> Any:
        q, k, v = (
            layers[f"{name}_proj"](x).view(1, tokens, -1, HEAD_DIM).transpose(1, 2)
            for name in "qkv"
        )
        q, k = (part * cos + part.roll(HEAD_DIM // 2, -1) * sin for part in (q, k))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return layers.o_proj(heads.transpose(1, 2).reshape(1, tokens, -1))

    def gate(layers: Any, x: Any) -> Any:
        return layers.down_proj(F.silu(layers.gate_proj(x)) * layers.up_proj(x))

    def forward(parts: Any, x: Any) -> Any:
        x = x + parts.self_attn(parts.input_layernorm(x))
        return x + parts.mlp(parts.post_attention_layernorm(x))

    def linear(inputs: int = width, outputs: int = width) -> Any:
        return torch.nn.Linear(inputs, outputs, bias=False)

    hidden = width * 11 // 4
    block = module_of(
        forward,
        input_layernorm=torch.nn.RMSNorm(width, 1e-6),
        self_attn=module_of(attend, **{f"{name}_proj": linear() for name in "qkvo"}),
        post_attention_layernorm=torch.nn.RMSNorm(width, 1e-6),
        mlp=module_of(
            gate,
            gate_proj=linear(width, hidden),
            up_proj=linear(width, hidden),
            down_proj=linear(hidden, width),
        ),
    )
    for name, weight in block.named_parameters():
        if weight.dim() == 2:
            weight.data = noise(weight.shape, sum(name.encode()), weight.shape[1] ** -0.5)
    return block.to(dtype)


def block_step(block: Any, optimizer: Any, x: Any) -> Any:
    optimizer.zero_grad()
    y = block(x).float()
    loss = (y * y).mean()
    loss.backward()
    optimizer.step()
    return loss
