"""Runs the real DeepSpeed and Megatron-Core on a CPU, inside a gloo process group."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

# Without their dependencies, which would bring another PyTorch. DeepSpeed needs the rest to build.
PACKAGES = [
    "megatron-core==0.21.0 peft==0.22.0 compressed-tensors==0.21.0 torchao==0.18.0 setuptools "
    "hjson msgpack einops py-cpuinfo ninja loguru annotated-types typing-inspection "
    "pydantic==2.14.4 pydantic-core==2.50.5",
    "--no-build-isolation deepspeed==0.20.4",
]


def install() -> None:
    """Puts them beside the peers' environment, once, and on this process's path."""
    folder = Path(sys.prefix) / "share/trainers"
    os.environ.update(DS_ACCELERATOR="cpu", DS_BUILD_OPS="0", TORCHDYNAMO_DISABLE="1")
    done = folder / "installed"
    if not done.exists() or done.read_text() != str(PACKAGES):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        for words in PACKAGES:
            subprocess.run(
                [*pip, "--root-user-action=ignore", "--target", folder, *words.split()],
                check=True,
                env=os.environ | {"PYTHONPATH": str(folder)},
            )
        done.write_text(str(PACKAGES))
    sys.path.append(str(folder))


def deepspeed_engine(model: Any, optimizer: Any, stage: int, **zero: Any) -> Any:
    os.environ.update(
        RANK=str(dist.get_rank()), LOCAL_RANK="0", WORLD_SIZE=str(dist.get_world_size())
    )
    import deepspeed

    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": next(model.parameters()).dtype == torch.bfloat16},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0} | zero,
    }
    if stage == 3:
        config["zero_optimization"] = {"reduce_bucket_size": 1 << 20} | config["zero_optimization"]
    # It would compile its shared-memory collectives.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        return deepspeed.initialize(
            model=model, optimizer=optimizer, config=config, dist_init_required=False
        )[0]


def import_megatron() -> None:
    """Stands in for what it takes from a GPU. Call it only in a rank's own process."""
    for name in ("triton", "triton.language"):
        sys.modules[name] = mock.MagicMock(__version__="3.3.0", __spec__=None)
    for name, value in {
        "current_device": lambda: "cpu",
        "synchronize": lambda *_: None,
        "Stream": mock.MagicMock(),
        "stream": mock.MagicMock(),
        "current_stream": mock.MagicMock(),
    }.items():
        setattr(torch.cuda, name, value)
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_latent_attention

    multi_latent_attention.QuantizedTensor = ()
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: (
        self.get_emb(length, offset),
    )
    tracker = mock.MagicMock()
    random._CUDA_RNG_STATE_TRACKER, random._CUDA_RNG_STATE_TRACKER_INITIALIZED = tracker, True


class CausalAttention(torch.nn.Module):  # type: ignore[misc]
    """Megatron's own, without Transformer Engine, can't take latent attention's head sizes."""

    def __init__(self, *_: Any, softmax_scale: float, **__: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
        heads = [each.permute(1, 2, 0, 3) for each in (query, key, value)]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], is_causal=True, scale=self.scale
        )
        return mixed.permute(2, 0, 1, 3).flatten(2)


def megatron_settings(hf: Any) -> dict[str, Any]:
    settings = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": getattr(hf, "head_dim", None),
        "layernorm_epsilon": hf.rms_norm_eps,
        "add_qkv_bias": hf.model_type.startswith("qwen2"),
        "qk_layernorm": hf.model_type.startswith(("qwen3", "deepseek")),
    }
    if experts := getattr(hf, "num_local_experts", None) or getattr(hf, "num_experts", None):
        settings |= {
            "num_moe_experts": experts,
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_ffn_hidden_size": getattr(hf, "moe_intermediate_size", hf.intermediate_size),
            "moe_router_pre_softmax": not getattr(hf, "norm_topk_prob", True),
            "moe_router_load_balancing_type": "none",
        }
    if hf.model_type == "qwen2_moe":
        settings["moe_shared_expert_intermediate_size"] = hf.shared_expert_intermediate_size
        settings["moe_shared_expert_gate"] = True
    if hf.model_type == "deepseek_v3":
        dense = hf.first_k_dense_replace
        settings |= {
            "q_lora_rank": hf.q_lora_rank,
            "kv_lora_rank": hf.kv_lora_rank,
            "qk_head_dim": hf.qk_nope_head_dim,
            "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
            "v_head_dim": hf.v_head_dim,
            "rope_type": "rope",
            "moe_layer_freq": [0] * dense + [1] * (hf.num_hidden_layers - dense),
            "moe_shared_expert_intermediate_size": hf.moe_intermediate_size * hf.n_shared_experts,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": hf.routed_scaling_factor,
        }
    return settings


def megatron_model(hf: Any, tp: int = 1, pp: int = 1, ep: int = 1, **more: Any) -> Any:
    """This rank's part of the model of a Hugging Face config, with its vocabulary padded."""
    import_megatron()
    from megatron.core import parallel_state, transformer
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
    is_latent = hf.model_type == "deepseek_v3"
    config = (transformer.MLATransformerConfig if is_latent else transformer.TransformerConfig)(
        **megatron_settings(hf) | more,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
    )
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, normalization="RMSNorm")
    for layer in block.layer_specs if is_latent else []:
        layer.submodules.self_attention.submodules.core_attention = CausalAttention
    return GPTModel(
        config,
        block,
        vocab_size=(hf.vocab_size + 47) // 48 * 48,
        max_sequence_length=64,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
    ).eval()


def megatron_logits(model: Any, tokens: torch.Tensor) -> Any:
    """As an array, since unpickling a tensor from here would import Megatron."""
    length = tokens.shape[1]
    hidden = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    with torch.no_grad():
        return model(tokens, torch.arange(length)[None], hidden).numpy()


def megatron_load(model: Any, folder: Path) -> None:
    from megatron.core import dist_checkpointing

    state = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(folder))
    model.load_state_dict(state["model"])


def megatron_arguments(model: Any) -> argparse.Namespace:
    plain = {
        key: value for key, value in vars(model.config).items() if isinstance(value, int) and value
    }
    return argparse.Namespace(**plain, group_query_attention=True)


def megatron_save(model: Any, folder: Path) -> None:
    from megatron.core import dist_checkpointing

    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    state = {"model": model.sharded_state_dict(), "args": megatron_arguments(model), "iteration": 7}
    dist_checkpointing.save(state, str(folder))


def megatron_save_ranks(model: Any, folder: Path) -> None:
    """Under the names that Megatron-LM's training script gives a file for each rank."""
    from megatron.core import parallel_state as ranks

    name = f"mp_rank_{ranks.get_tensor_model_parallel_rank():02}"
    if model.config.pipeline_model_parallel_size > 1:
        name += f"_{ranks.get_pipeline_model_parallel_rank():03}"
    if model.config.expert_model_parallel_size > 1:
        name += f"_{ranks.get_expert_model_parallel_rank():03}"
    own = folder / "iter_0000007" / name
    own.mkdir(parents=True)
    state = {"model": model.state_dict_for_save_checkpoint(), "args": megatron_arguments(model)}
    torch.save(state | {"iteration": 7, "checkpoint_version": 3.0}, own / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("7")
