"""Makes trainer_checkpoints/ with the real DeepSpeed, Megatron-Core and FSDP2. Beside each is what
it holds, as safetensors, by the trainer's own account.

Usage, with the wheel installed: python -m testing.golden.make_trainer_checkpoints
"""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard

import dtensor
from testing import trainers
from testing.torch_ranks import on_ranks

FOLDER = Path(__file__).resolve().parent / "trainer_checkpoints"
TOKENS = torch.tensor([[5, 1, 3, 2]])
SIZES: dict[str, Any] = {
    "vocab_size": 11,
    "hidden_size": 6,
    "intermediate_size": 4,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 2,
}


def new_llama() -> Any:
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    )


def save_zero(stage: int, ranks: int, dtype: torch.dtype, **zero: Any) -> None:
    def body(rank: int) -> None:
        from deepspeed import utils

        os.chdir(FOLDER)
        model = new_llama().to(dtype)
        frozen = model.model.norm.weight.requires_grad_(False).detach().float().clone()
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        engine = trainers.deepspeed_engine(
            model, torch.optim.AdamW(trained.values()), stage, **zero
        )
        engine.backward(engine(TOKENS, labels=TOKENS).loss)
        engine.step()
        engine.save_checkpoint(f"zero{stage}")
        held = {"model.norm.weight": frozen}
        for name, each in trained.items():
            held[name] = utils.safe_get_full_fp32_param(each).clone()
            held[f"optimizer.state.{name}.step"] = torch.tensor(1.0)
            for key in ("exp_avg", "exp_avg_sq"):
                state = utils.safe_get_full_optimizer_state(each, key)
                held[f"optimizer.state.{name}.{key}"] = state.clone()
        held["lm_head.weight"] = held["model.embed_tokens.weight"].clone()
        if rank == 0:
            model.config.save_pretrained(f"zero{stage}")
            save_file(held, f"zero{stage}.safetensors")
            # DeepSpeed leaves copies of its own scripts there.
            for script in Path(f"zero{stage}").glob("*.py"):
                script.unlink()

    on_ranks(ranks, body, "gloo")


def save_like_verl(rank: int) -> None:
    os.chdir(FOLDER)
    model = fully_shard(new_llama())
    optimizer = torch.optim.AdamW(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    actor = Path("verl/global_step_1/actor")
    model.config.save_pretrained(actor / "huggingface")
    Path("verl/latest_checkpointed_iteration.txt").write_text("1")
    random = torch.full((3,), rank, dtype=torch.uint8)
    for kind, state in {
        "model": model.state_dict(),
        "optim": optimizer.state_dict(),
        "extra_state": {"lr_scheduler": {"last_epoch": 1}, "rng": {"cpu": random}},
    }.items():
        torch.save(state, actor / f"{kind}_world_size_2_rank_{rank}.pt")
    held = {name: each.full_tensor() for name, each in model.state_dict().items()}
    for name, each in model.named_parameters():
        for key, value in optimizer.state[each].items():
            held[f"optimizer.state.{name}.{key}"] = value if key == "step" else value.full_tensor()
    if rank == 0:
        save_file(held, "verl.safetensors")


def save_megatron() -> None:
    """python/conformance shows that what Megatron loads here gives the model's logits."""
    os.chdir(FOLDER)
    config = transformers.Qwen3MoeConfig(
        **SIZES | {"num_attention_heads": 8, "num_key_value_heads": 4},
        moe_intermediate_size=2,
        num_experts=4,
        num_experts_per_tok=2,
    )
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained("qwen3_moe")
    os.remove("qwen3_moe/generation_config.json")
    dtensor.reshard("qwen3_moe", "loaded", transform="hf-to-megatron")

    def body(_: int) -> None:
        os.chdir(FOLDER)
        model = trainers.megatron_model(config, tp=2, pp=2, ep=2)
        trainers.megatron_load(model, Path("loaded"))
        trainers.megatron_save(model, Path("megatron_dist"))
        trainers.megatron_save_ranks(model, Path("megatron_ranks"))

    on_ranks(8, body, "gloo")
    shutil.rmtree("loaded")


def main() -> None:
    trainers.install()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    save_zero(1, 2, torch.bfloat16)
    save_zero(3, 3, torch.float32, sub_group_size=60)
    on_ranks(2, save_like_verl, "gloo")
    save_megatron()


if __name__ == "__main__":
    main()
