"""Tiny Llamas, for the tests of presets and of the manual."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from testing.checkpoint_files import Array, numbered, save

META_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def write_model(
    arrays: dict[str, Array],
    config: Mapping[str, Any],
    folder: str = "hf",
    name: str = "config.json",
) -> dict[str, Array]:
    save(Path(folder, "model.safetensors"), arrays)
    Path(folder, name).write_text(json.dumps(config))
    return arrays


def llama(
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 2,
    layers: int = 1,
    hidden: int = 6,
    ffn: int = 12,
    vocab: int = 12,
) -> tuple[dict[str, Array], dict[str, Any]]:
    shapes = {"model.embed_tokens.weight": [vocab, hidden], "lm_head.weight": [vocab, hidden]}
    shapes["model.norm.weight"] = [hidden]
    for layer in range(layers):
        for name, shape in {
            "self_attn.q_proj.weight": [heads * head_dim, hidden],
            "self_attn.k_proj.weight": [kv_heads * head_dim, hidden],
            "self_attn.v_proj.weight": [kv_heads * head_dim, hidden],
            "self_attn.o_proj.weight": [hidden, heads * head_dim],
            "mlp.gate_proj.weight": [ffn, hidden],
            "mlp.up_proj.weight": [ffn, hidden],
            "mlp.down_proj.weight": [hidden, ffn],
            "input_layernorm.weight": [hidden],
            "post_attention_layernorm.weight": [hidden],
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    config = {
        "model_type": "llama",
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "vocab_size": vocab,
    }
    return numbered(shapes), config


def meta_name(name: str) -> str:
    for ours, theirs in META_NAMES.items():
        name = name.replace(ours, theirs)
    return name
