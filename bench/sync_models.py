"""Llamas for the benchmark of weight sync, and what a rank of their fused server holds, by hand."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

HEAD = 64
FUSED = {"q": "qkv", "k": "qkv", "v": "qkv", "gate": "gate_up", "up": "gate_up"}


class Part(NamedTuple):
    """What a server's rank has of one of the trainer's tensors, as a view of its own."""

    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    view: torch.Tensor

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[
            tuple(slice(at, at + n) for at, n in zip(self.offsets, self.view.shape, strict=True))
        ]


@dataclass(frozen=True)
class Llama:
    hidden: int
    ffn: int
    layers: int
    kv_heads: int
    vocabulary: int
    has_head: bool

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.hidden // HEAD,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": not self.has_head,
        }

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...], int, int]]:
        """Each name and shape, with the dim that a server cuts, and how many units that has."""
        hidden, groups = self.hidden, self.kv_heads
        for name in ["model.embed_tokens", "lm_head"][: 1 + self.has_head]:
            yield f"{name}.weight", (self.vocabulary, hidden), 0, self.vocabulary
        yield "model.norm.weight", (hidden,), 0, 0
        for number in range(self.layers):
            for name, shape, dim, units in [
                ("input_layernorm", (hidden,), 0, 0),
                ("post_attention_layernorm", (hidden,), 0, 0),
                ("self_attn.q_proj", (hidden, hidden), 0, groups),
                ("self_attn.k_proj", (groups * HEAD, hidden), 0, groups),
                ("self_attn.v_proj", (groups * HEAD, hidden), 0, groups),
                ("self_attn.o_proj", (hidden, hidden), 1, groups),
                ("mlp.gate_proj", (self.ffn, hidden), 0, self.ffn),
                ("mlp.up_proj", (self.ffn, hidden), 0, self.ffn),
                ("mlp.down_proj", (hidden, self.ffn), 1, self.ffn),
            ]:
                yield f"model.layers.{number}.{name}.weight", shape, dim, units

    def server(self, rank: int, size: int) -> tuple[dict[str, torch.Tensor], dict[str, Part]]:
        """A rank's fused tensors, and their parts by the trainer's names."""
        cuts: dict[str, list[tuple[str, tuple[int, ...], list[int], list[int]]]] = {}
        for name, shape, dim, units in self.tensors():
            offsets, sizes = [0] * len(shape), list(shape)
            if units:
                first, end = (min(-(-units // size) * at, units) for at in (rank, rank + 1))
                offsets[dim], sizes[dim] = (shape[dim] // units * n for n in (first, end - first))
            kind = name.split(".")[-2].removesuffix("_proj")
            fused = name.replace(f".{kind}_proj", f".{FUSED.get(kind, kind)}_proj")
            cuts.setdefault(fused, []).append((name, shape, offsets, sizes))
        tensors, parts = {}, {}
        for fused, each in cuts.items():
            rows = [sizes[0] for *_, sizes in each]
            tensors[fused] = torch.zeros(sum(rows), *each[0][3][1:], dtype=torch.bfloat16)
            for (name, shape, offsets, _), view in zip(
                each, tensors[fused].split(rows), strict=True
            ):
                parts[name] = Part(shape, tuple(offsets), view)
        return tensors, parts


MODELS = {
    "SmolLM2": Llama(576, 1536, 30, 3, 49152, has_head=False),
    # TinyLlama's sizes.
    "2 GiB": Llama(2048, 5632, 22, 4, 32000, has_head=True),
}
