"""Times dtensor reshard on trainers' checkpoints of 2 GiB, beside cp and DeepSpeed's own script.

Usage, with the wheel installed: conversions DTENSOR ROUNDS. It needs 20 GiB in $TMPDIR.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.reshard_bench import RESULT, measure

SIZES: dict[str, Any] = {
    "vocab_size": 32016,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 64,
}


def save_zero() -> None:
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    from testing import trainers
    from testing.torch_ranks import on_ranks

    def body(_: int) -> None:
        config = transformers.LlamaConfig(**SIZES, num_hidden_layers=9)
        with no_init_weights():
            model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
        # With no state, so that cp copies just what is converted.
        optimizer = torch.optim.SGD(model.parameters())
        trainers.deepspeed_engine(model, optimizer, 3).save_checkpoint(folder / "zero")

    folder = Path.cwd()
    on_ranks(3, body, "gloo")


def save_megatron_ranks() -> None:
    import transformers

    from testing import trainers
    from testing.torch_ranks import on_ranks

    def body(_: int) -> None:
        model = trainers.megatron_model(config, tp=2, perform_initialization=False)
        trainers.megatron_save_ranks(model, folder / "megatron-ranks")
        trainers.megatron_save(model, folder / "megatron-dist")

    folder = Path.cwd()
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=9)
    config.save_pretrained("llama")
    on_ranks(2, body, "gloo")


def save_experts() -> None:
    """In bf16, with an adapter of rank 16 for every matrix in the layers."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file
    from transformers.initialization import no_init_weights

    config = transformers.Qwen3MoeConfig(
        **SIZES, num_hidden_layers=6, num_experts=32, moe_intermediate_size=768
    )
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = torch.randn(1 << 16)
    for each in model.parameters():
        each.data.view(-1).copy_(noise.repeat(math.ceil(each.numel() / len(noise)))[: each.numel()])
    model.save_pretrained("experts")
    factors = {}
    for name, each in load_file("experts/model.safetensors").items():
        if name.endswith("_proj.weight"):
            factors[name.replace("weight", "lora_A.weight")] = torch.randn(16, each.shape[1])
            factors[name.replace("weight", "lora_B.weight")] = torch.randn(each.shape[0], 16)
    os.mkdir("adapter")
    save_file(factors, "adapter/adapter_model.safetensors")
    Path("adapter/adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 16}')


def merge_with_deepspeed() -> None:
    """Prints its own time, so that starting Python doesn't count against it."""
    import time

    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    sys.stdout = sys.stderr
    start = time.perf_counter()
    convert_zero_checkpoint_to_fp32_state_dict("zero", RESULT, safe_serialization=True)
    print(json.dumps({"own_seconds": time.perf_counter() - start}), file=sys.__stdout__)


def write_deepseek() -> None:
    """The names, dtypes and shapes of DeepSeek-V3's files, over a sparse file."""
    matrices = {"self_attn.q_a_proj": [1536, 7168], "self_attn.q_b_proj": [24576, 1536]}
    matrices |= {"self_attn.kv_a_proj_with_mqa": [576, 7168], "self_attn.kv_b_proj": [32768, 512]}
    matrices["self_attn.o_proj"] = [7168, 16384]
    tensors = {
        name: ("BF16", [129280, 7168]) for name in ("model.embed_tokens.weight", "lm_head.weight")
    }
    for layer in range(62):
        own = dict(matrices)
        experts = ["mlp.shared_experts", *(f"mlp.experts.{each}" for each in range(256))]
        for block, inner in [("mlp", 18432)] if layer < 3 else [(one, 2048) for one in experts]:
            own |= {f"{block}.{each}_proj": [inner, 7168] for each in ("gate", "up")}
            own[f"{block}.down_proj"] = [7168, inner]
        for name, shape in own.items():
            weight = f"model.layers.{layer}.{name}.weight"
            tensors[weight] = "F8_E4M3", shape
            tensors[weight + "_scale_inv"] = "F32", [math.ceil(size / 128) for size in shape]
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = "BF16", [7168]
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    os.mkdir("deepseek")
    text = json.dumps(header).encode()
    with open("deepseek/model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_nextn_predict_layers": 1}
    sizes = {"num_attention_heads": 128, "kv_lora_rank": 512, "n_routed_experts": 256}
    sizes |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    Path("deepseek/config.json").write_text(json.dumps(config | sizes))


def quantising(block: object) -> list[str]:
    return ["--transform", json.dumps({"quantize": "*_proj.weight", "to": "e4m3", "block": block})]


TO_HF = ["--transform", "megatron-to-hf", "--config", "llama"]
# What makes each source, and what is done to it.
CASES: dict[Any, dict[str, dict[str, list[str]]]] = {
    save_zero: {"zero": {"to hf": []}},
    save_megatron_ranks: {
        "megatron-ranks": {"megatron-to-hf": TO_HF},
        "megatron-dist": {"megatron-to-hf": TO_HF},
    },
    save_experts: {
        "experts": {
            "to tp=4,ep=2,pp=2:auto": ["--to", "tp=4,ep=2,pp=2:auto"],
            "hf-to-megatron": ["--transform", "hf-to-megatron"],
            "stack-experts": ["--transform", "stack-experts"],
            "transpose": ["--transform", '{"transpose": "*_proj.weight"}'],
            "merge": ["--transform", '{"merge": "adapter"}'],
            "quantize by block": quantising([128, 128]),
            "quantize by row": quantising("row"),
            "quantize by tensor": quantising("tensor"),
        }
    },
}


def compare(dtensor: str, rounds: int) -> None:
    itself = [sys.executable, "-m", "bench.conversions"]
    for save, sources in CASES.items():
        subprocess.run([*itself, save.__name__], check=True, stdout=sys.stderr)
        for source, cases in sources.items():
            for _ in range(rounds):
                measure(source, "cp -r", ["cp", "-r", "--reflink=never", source, RESULT])
                for name, words in cases.items():
                    command = [dtensor, "reshard", source, RESULT, "--no-sync", *words]
                    measure(source, f"dtensor: {name}", command)
                if source == "zero":
                    measure(source, "DeepSpeed: zero_to_fp32", [*itself, "merge_with_deepspeed"])
            shutil.rmtree(source)
    subprocess.run([*itself, "write_deepseek"], check=True)
    for _ in range(rounds):
        words = ["reshard", "deepseek", RESULT, "--dry-run", "--to", "tp=4,ep=8,pp=2:auto"]
        measure("deepseek", "dtensor: a dry run to tp=4,ep=8,pp=2:auto", [dtensor, *words])


def main() -> None:
    if len(sys.argv) == 2:
        from testing import trainers

        trainers.install()
        globals()[sys.argv[1]]()
        return
    dtensor, rounds = os.path.abspath(sys.argv[1]), int(sys.argv[2])
    os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        compare(dtensor, rounds)


if __name__ == "__main__":
    main()
