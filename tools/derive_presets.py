"""Writes models/presets/auto.json, and the manual's table of it, from transformers' own plans.

Run it after each release of transformers: ./dev peers python -m tools.derive_presets [--check]
"""

import inspect
import json
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.tensor_parallel import _get_parameter_tp_plan

from testing import families

ROOT = Path(__file__).resolve().parent.parent
Rule = dict[str, Any]

WHOLE: Rule = {}
HALVES = ["equal", "equal"]
# What lies along the cut dim of an attention's projections, where it is heads.
QUERIES = {"parts": ["query"]}
VALUES = QUERIES | {"head_dim": "value_head_dim"}
ONE_PER_HEAD = QUERIES | {"head_dim": 1}
HEADS: dict[str, Rule] = {
    "q_proj": QUERIES,
    "q_b_proj": QUERIES,
    "gate_proj": QUERIES,
    "g_proj": ONE_PER_HEAD,
    "k_proj": {"parts": ["kv"]},
    "v_proj": {"parts": ["kv"]},
    "dt_proj": {"parts": ["kv"]},
    "qkv_proj": {"parts": ["query", "kv", "kv"]},
    "query_key_value": QUERIES | {"head_dim": "3 * head_dim"},
    "kv_b_proj": QUERIES | {"head_dim": "qk_nope_head_dim + v_head_dim"},
    "o_proj": VALUES,
    "dense": VALUES,
}


def cut(dim: int, **more: Any) -> Rule:
    return {"tp": {"shard": dim} | more}


def stacked(dims: list[int], length: str, **more: Any) -> Rule:
    cuts = [{"shard": dim, "length": length} | more for dim in dims]
    return {"tp": cuts if len(cuts) > 1 else cuts[0], "ep": True}


def stacked_experts(leaf: str, text_type: str) -> Rule | None:
    """Most plans leave experts whole, though all families' can be cut alike."""
    # Qwen3-VL has the inputs first on disk, and last in memory.
    dims = [2, 1] if text_type in ("llama4_text", "gpt_oss", "aria_text") else [1, 2]
    pairs = {"unit": 2} if text_type == "gpt_oss" else {"parts": HALVES}
    return {
        "gate_up_proj": stacked(dims, "2 * expert_ffn", **pairs),
        "fc1.weight": stacked(dims, "2 * expert_ffn", **pairs),
        "down_proj": stacked(dims[::-1], "expert_ffn"),
        "fc2.weight": stacked(dims[::-1], "expert_ffn"),
        "gate_up_proj_bias": stacked([1], "2 * expert_ffn", **pairs),
        "down_proj_bias": {"ep": True},
    }.get(leaf)


# Modules that are cut wherever they occur, with or without a plan: columns 0, and rows 1.
SHARED = {
    r"(experts\.\{#\}|shared_experts?|shared_mlp|audio_mlp)\.(gate_proj|up_proj|w1|w3)": 0,
    r"(experts\.\{#\}|shared_experts?|shared_mlp|audio_mlp)\.(down_proj|w2)": 1,
    r"self_attn(\.\{#\})?\.(q_b_proj|kv_b_proj|q_proj)": 0,
    r"self_attn(\.\{#\})?\.o_proj": 1,
}
AS_LLAMA = {"self_attn.k_proj": 0, "self_attn.v_proj": 0}
AS_LLAMA |= {"mlp.gate_proj": 0, "mlp.up_proj": 0, "mlp.down_proj": 1}

# Tensors that no model of default sizes shows: what the fuse and unfuse presets make, what only
# some configs have, and the layers that predict further tokens.
ADDED: list[Rule] = [
    {"match": ["self_attn.sinks"]} | cut(0, **ONE_PER_HEAD),
    {"match": ["self_attn.q_norm.weight"], "for": ["cohere"]} | cut(0, **ONE_PER_HEAD),
    {"match": ["self_attn.k_norm.weight"], "for": ["cohere"]} | cut(0, parts=["kv"], head_dim=1),
    {"match": [f"attention.{one}.*" for one in ("query", "key", "value")]} | cut(0, **QUERIES),
    {"match": ["attn.gqkv_proj.weight"]} | cut(0, parts=["query", "query", "kv", "kv"]),
    {"match": ["attn.o_proj.weight"], "for": ["hrm_text"]} | cut(1, **VALUES),
    {"match": ["gate_up_proj.weight", "gate_up_proj.bias", "w13.weight"]} | cut(0, parts=HALVES),
    {"match": ["experts.gate_proj", "experts.up_proj"], "for": ["gpt_oss", "llama4_text"]}
    | stacked([2], "expert_ffn"),
    {"match": ["experts.gate_proj", "experts.up_proj"]} | stacked([1, 2], "expert_ffn"),
    {"match": ["experts.gate_proj_bias", "experts.up_proj_bias"]} | stacked([1], "expert_ffn"),
    {"match": ["embed_tokens.weight", "shared_head.head.weight"]} | cut(0),
    {"match": ["eh_proj.weight"]},
]
ADDED_LAST: list[Rule] = [
    {"match": ["*"], "vectors": True},
    {"match": ["embed_tokens.weight", "embed_in.weight"], "pp": "embedding"} | cut(0),
    {"match": ["lm_head.weight", "lm_head.bias", "embed_out.weight"], "pp": "head"} | cut(0),
    {"match": ["norm.*", "final_layernorm.*", "final_layer_norm.*"], "pp": "last"},
    {"match": ["*"], "pp": "all"},
]
TOWER = re.compile(
    r"vis(ion|ual)|audio|image|video|speech|project(or|ion)$|connector|resampler|merger|aligner|"
    r"vqmodel|mlp_AR|mlp1|^vit|generation_"
)
DEFAULTS = ["hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"]


def in_layer(name: str) -> str | None:
    """What follows the layer's number, with any other number as a pattern."""
    found = re.search(r"(?:^|\.)layers\.\d+\.(.+)", name)
    return re.sub(r"(?<=\.)\d+(?=\.)", "{#}", found[1]) if found else None


def tower_of(name: str) -> str | None:
    modules = re.split(r"(?:^|\.)layers\.\d", name)[0].split(".")
    return next((word for word in modules if TOWER.search(word) and "per_layer" not in word), None)


def rule_for(ending: str, style: str | None, text_type: str) -> Rule:
    module, _, leaf = ending.rpartition(".")
    if (experts := re.search(r"(?:^|\.)experts\.([^{].*)", ending)) is not None:
        return stacked_experts(experts[1], text_type) or WHOLE
    dim = 0 if "colwise" in (style or "") else 1 if "rowwise" in (style or "") else None
    if dim is None:
        dim = next((dim for key, dim in SHARED.items() if re.search(key + "$", module)), None)
    if text_type in families.WITHOUT_A_PLAN:
        dim = AS_LLAMA.get(module, dim)
    if dim is None or leaf != "weight":
        return WHOLE
    own = module.rpartition(".")[2]
    if re.match("self_attn|attention", module):
        return cut(dim, **HEADS[own])
    return cut(dim, parts=HALVES) if own == "gate_up_proj" else cut(dim)


def rules_of(model: Any, towers: set[str]) -> Iterator[tuple[str, Rule]]:
    """For each matrix in the layers, under its names in memory and on disk."""
    text_type = model.config.get_text_config().model_type
    state = model.state_dict()
    in_memory: dict[str, Rule] = {}
    for is_on_disk, tensors in enumerate([state, revert_weight_conversion(model, dict(state))]):
        for name, tensor in tensors.items():
            ending = in_layer(name)
            if (tower := tower_of(name)) is not None:
                towers.add(tower)
            elif ending is not None and tensor.ndim > 1 and ending not in in_memory:
                style = None if is_on_disk else _get_parameter_tp_plan(name, model.tp_plan)
                in_memory[ending] = rule_for(ending, style, text_type)
    for ending, rule in in_memory.items():
        yield ending, rule
        if rule.get("tp", {}) and ending.endswith("k_proj.weight"):
            yield (
                ending.replace("k_proj", "qkv_proj"),
                in_memory.get(ending.replace("k_proj", "qkv_proj"), cut(0, **HEADS["qkv_proj"])),
            )


def defaults_of(config: Any) -> dict[str, int]:
    parameters = inspect.signature(type(config)).parameters
    values = {key: parameters[key].default for key in DEFAULTS if key in parameters}
    return {key: value for key, value in values.items() if isinstance(value, int)}


def derive() -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The preset, and the model types that have each kind of block."""
    towers: set[str] = set()
    defaults = {}
    users: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    kinds: dict[str, list[str]] = defaultdict(list)
    types: set[str] = set()
    added = [name for rule in ADDED for name in rule["match"]]
    for model_type in families.model_types():
        with torch.device("meta"):
            model = families.build(model_type)
        text = model.config.get_text_config()
        types |= {model_type, text.model_type}
        if text is not model.config:
            defaults[text.model_type] = defaults_of(text)
        own_towers: set[str] = set()
        endings = []
        for ending, rule in rules_of(model, own_towers):
            # A rule matches the last words of a name.
            last_words = re.sub(r".*\.(?=(shared_)?experts?\.)", "", ending)
            if not any(("." + ending).endswith("." + name) for name in added):
                users[last_words][json.dumps(rule)] |= {model_type, text.model_type}
            endings.append(ending)
        towers |= own_towers
        marks = {
            "latent attention": any("kv_b_proj" in each for each in endings),
            "experts": any("experts." in each for each in endings),
            "towers": bool(own_towers),
        }
        kinds[", ".join(mark for mark, has in marks.items() if has) or "dense"].append(model_type)

    # The commonest rule for a name is for all models, and the others come before it.
    shared: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for ending, rules in sorted(users.items()):
        counts = Counter({rule: len(own) for rule, own in sorted(rules.items())})
        for as_json, own in rules.items():
            is_usual = as_json == counts.most_common(1)[0][0]
            names = shared[as_json, () if is_usual else tuple(sorted(own))]
            names.append(ending)
            if '"shard": 0' in as_json and ending.endswith(".weight"):
                names.append(ending.removesuffix("weight") + "bias")
    derived = [
        {"match": names} | ({"for": list(own)} if own else {}) | json.loads(rule)
        for (rule, own), names in sorted(
            shared.items(), key=lambda item: (not item[0][1], item[0][0] == "{}", item[1])
        )
    ]
    preset = {
        "version": 1,
        "about": "Picks by the config's model_type, among the families that transformers "
        f"{transformers.__version__} can cut",
        "model_types": sorted(types),
        "layer": "layers",
        "towers": sorted(towers),
        "tensors": ADDED + derived + ADDED_LAST,
        "defaults": dict(sorted(defaults.items())),
    }
    return preset, kinds


def as_text(preset: dict[str, Any]) -> str:
    def wrapped(value: Any, indent: str, start: str = "") -> str:
        # Lines break only between items.
        text = re.sub(r'"[^"]*"(: )?', lambda m: m[0].replace(" ", "\0"), start + json.dumps(value))
        lines = textwrap.wrap(
            text, 130, initial_indent=indent, subsequent_indent=indent + " ", break_long_words=False
        )
        return "\n".join(lines).replace("\0", " ")

    members = []
    for key, value in preset.items():
        if key == "tensors":
            members.append(
                '  "tensors": [\n' + ",\n".join(wrapped(one, "    ") for one in value) + "\n  ]"
            )
        elif key == "defaults":
            rows = [wrapped(sizes, "    ", f'"{name}": ') for name, sizes in value.items()]
            members.append('  "defaults": {\n' + ",\n".join(rows) + "\n  }")
        else:
            members.append(wrapped(value, "  ", f'"{key}": '))
    return "{\n" + ",\n".join(members) + "\n}\n"


def as_table(kinds: dict[str, list[str]]) -> str:
    """With the families that each transform of a trainer knows in bold."""
    megatron = json.loads((ROOT / "models/presets/megatron-to-hf.json").read_text())["model_types"]
    kinds["dense"] = sorted([*kinds["dense"], "gpt2"])
    rows = ["| blocks | `model_type` |", "|---|---|"]
    for kind, types in sorted(kinds.items(), key=lambda item: (item[0].count(","), item[0])):
        names = [f"**`{name}`**" if name in megatron else f"`{name}`" for name in types]
        rows.append(f"| {kind} | {', '.join(names)} |")
    return "\n".join(rows)


def main() -> int:
    preset, kinds = derive()
    page = ROOT / "docs/families.md"
    table = f"<!-- families -->\n\n{as_table(kinds)}\n\n<!-- end -->"
    texts = {
        ROOT / "models/presets/auto.json": as_text(preset),
        page: re.sub(r"<!-- families -->.*<!-- end -->", table, page.read_text(), flags=re.S),
    }
    if "--check" in sys.argv:
        return int(any(path.read_text() != text for path, text in texts.items()))
    for path, text in texts.items():
        path.write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
