"""Builds each model of transformers that has a parallel plan, at a tiny size."""

import copy
import warnings
from typing import Any

import transformers
from transformers.models.auto import configuration_auto, modeling_auto

warnings.simplefilter("ignore")
transformers.logging.set_verbosity_error()

# Sizes that differ from each other, so that no wrong dim fits.
TEXT: dict[str, Any] = {
    "vocab_size": 64,
    "vocab_size_per_layer_input": 64,
    "hidden_size": 32,
    "intermediate_size": 40,
    "intermediate_size_mlp": 40,
    "ffn_hidden_size": 40,
    "moe_intermediate_size": 12,
    "expert_ffn_hidden_size": 12,
    "shared_expert_intermediate_size": 20,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "global_head_dim": 24,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "moe_num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_topk": 2,
    "moe_k": 2,
    "top_k_experts": 2,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "zero_expert_num": 0,
    "first_k_dense_replace": 1,
    "interleave_moe_layer_step": 2,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "index_n_heads": 2,
    "index_head_dim": 8,
    "num_hidden_layers": 4,
    "num_layers": 2,
    "num_layers_per_stack": 2,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "enable_moe_block": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOWER: dict[str, Any] = dict.fromkeys(
    ["num_hidden_layers", "depth", "num_blocks", "encoder_layers"], 1
)
TOWER |= dict.fromkeys(["hidden_size", "embed_dim", "d_model", "out_hidden_size", "output_dim"], 48)
TOWER |= dict.fromkeys(["intermediate_size", "encoder_ffn_dim", "mlp_dim"], 56)
TOWER |= dict.fromkeys(
    ["num_attention_heads", "num_heads", "num_key_value_heads", "encoder_attention_heads"], 2
)
CLASSES = [
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]
# These need timm, have no one stack of layers with one kind of expert, or can't be built from
# their defaults.
LEFT_OUT = {
    "aya_vision",
    "ernie4_5_vl_moe",
    "fast_vlm",
    "gemma3n",
    "gemma4_vision",
    "granite4_vision",
    "perception_lm",
    "t5gemma2",
    "vision-encoder-decoder",
    "voxtral_realtime_text",
}
# Much used, and cut as Llama is, though transformers cuts neither one's attention.
WITHOUT_A_PLAN = {"gpt_oss", "qwen3_vl_text"}


def has_plan(config: Any) -> bool:
    return bool(config.base_model_tp_plan) or config.model_type in WITHOUT_A_PLAN


def model_types() -> list[str]:
    found = []
    for name in configuration_auto.CONFIG_MAPPING_NAMES:
        if name in LEFT_OUT or not any(name in names for names in CLASSES):
            continue
        kind = configuration_auto.CONFIG_MAPPING[name]
        if has_plan(kind) or (name in CLASSES[0] and has_plan(kind().get_text_config())):
            found.append(name)
    return sorted(found)


def shrunk(config: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make a config of this class with those of `sizes` that it has."""
    own = {key: value for key, value in sizes.items() if key in vars(config)}
    if "kv_lora_rank" in own:
        own["num_key_value_heads"] = own["num_attention_heads"]
        own.pop("head_dim", None)
    if config.model_type == "helium":  # Its heads must add up to its hidden size.
        own["head_dim"] = 4
    return own


def config_of(model_type: str) -> Any:
    kind = configuration_auto.CONFIG_MAPPING[model_type]
    default = kind()
    text = default.get_text_config()
    arguments = shrunk(default, TEXT) if text is default else {}
    for key, part in vars(default).items():
        if part is text:
            arguments[key] = shrunk(part, TEXT) | {"model_type": part.model_type}
        elif isinstance(part, transformers.PreTrainedConfig):
            arguments[key] = copy.deepcopy(part)
            for name, value in shrunk(part, TOWER).items():
                setattr(arguments[key], name, value)
    return kind(**arguments)


def class_of(model_type: str) -> Any:
    name = next(names[model_type] for names in CLASSES if model_type in names)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def build(model_type: str) -> Any:
    return class_of(model_type)(config_of(model_type))
