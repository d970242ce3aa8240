"""Holds merge to PEFT, and quantize to torchao and to what transformers loads."""

import copy
import json
import shutil
import tempfile
import unittest
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, GPT2Config

import dtensor
from testing import families, trainers

trainers.install()
TOKENS = torch.tensor([[5, 17, 3, 42, 8, 61, 29]])
torch.set_grad_enabled(False)


class Steps(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def convert(self, source, transform=None, **options):
        result = Path(tempfile.mkdtemp(dir=self.folder))
        dtensor.reshard(source, result, transform=transform, sync=False, **options)
        return result

    def adapted(self, config, **lora):
        import peft

        run = Path(tempfile.mkdtemp(dir=self.folder))
        model = AutoModelForCausalLM.from_config(config).eval()
        model.save_pretrained(run / "base")
        wrapped = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **lora)).eval()
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.1)
        wrapped.save_pretrained(run / "adapter", save_embedding_layers=False)
        return run, wrapped

    def test_a_merged_adapter_gives_the_logits_of_peft(self):
        llama = families.config_of("llama")
        tied = copy.deepcopy(llama)
        tied.tie_word_embeddings = True
        gpt2 = GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=4)
        for config, lora in [
            (llama, {"target_modules": "all-linear"}),
            (llama, {"use_rslora": True, "modules_to_save": ["lm_head", "norm"]}),
            (llama, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 1}}),
            (tied, {"target_modules": ["embed_tokens", "o_proj"]}),
            (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
        ]:
            with self.subTest(lora):
                run, wrapped = self.adapted(config, **lora)
                results = [self.convert(run / "base", {"merge": str(run / "adapter")})]
                state = {name: each.clone() for name, each in wrapped.state_dict().items()}
                save_file(state, run / "wrapped.safetensors")
                step = {"merge": str(run / "adapter/adapter_config.json")}
                results.append(self.convert(run / "wrapped.safetensors", step, config=run / "base"))
                for result in results:
                    merged = AutoModelForCausalLM.from_pretrained(result)
                    torch.testing.assert_close(merged(TOKENS).logits, wrapped(TOKENS).logits)

    def test_an_adapter_is_cut_as_its_weights_are(self):
        targets = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj", "embed_tokens"]
        run, _ = self.adapted(families.config_of("phi3"), target_modules=targets)
        merged = self.convert(run / "base", {"merge": str(run / "adapter")}, to="tp=2:auto")
        base = self.convert(run / "base", to="tp=2:auto")
        adapter = self.convert(run / "adapter", to="tp=2:auto", config=run / "base")
        for file in ("rank-00000.safetensors", "rank-00001.safetensors"):
            weights, factors = load_file(base / file), load_file(adapter / file)
            for name, expected in load_file(merged / file).items():
                module = "base_model.model." + name.removesuffix("weight")
                if module + "lora_A.weight" in factors:
                    change = factors[module + "lora_B.weight"] @ factors[module + "lora_A.weight"]
                    weights[name] += 1.5 * change
                elif "embed_tokens" in name:
                    a, b = (factors[module + "lora_embedding_" + each] for each in "AB")
                    weights[name] += 1.5 * (b @ a).T
                torch.testing.assert_close(weights[name], expected)

    def test_quantising_has_torchaos_bits_and_a_config_that_transformers_loads(self):
        from torchao.float8.config import ScalingGranularity
        from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
        from torchao.float8.float8_training_tensor import LinearMMConfig

        model = AutoModelForCausalLM.from_config(families.config_of("llama"), dtype=torch.bfloat16)
        model.save_pretrained(self.folder / "base")
        for block, how in [
            ("tensor", {}),
            ("row", {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}),
            ([8, 8], None),
        ]:
            step = {"quantize": "*_proj.weight", "to": "e4m3", "block": block}
            result = self.convert(self.folder / "base", step)
            ours = load_file(result / "model.safetensors")
            for name, weight in model.state_dict().items():
                if how is not None and name.endswith("_proj.weight"):
                    cast = hp_tensor_to_float8_dynamic(
                        weight, torch.float8_e4m3fn, LinearMMConfig(), **how
                    )
                    self.assertTrue(
                        ours[name].view(torch.uint8).equal(cast._data.view(torch.uint8))
                    )
                    self.assertTrue(
                        ours[name + "_scale"].flatten().equal(1 / cast._scale.flatten())
                    )
            self.check_loading(type(model), self.folder / "base", result, block)

    def test_transformers_finds_the_scales_of_just_the_quantised_modules(self):
        towers = ["gemma3", "idefics3", "internvl", "llava", "mistral3", "qwen3_vl"]
        for model_type in ["gemma2", *towers]:
            with self.subTest(model_type):
                model, base = families.build(model_type).eval(), self.folder / model_type
                model.save_pretrained(base)
                if model_type == "gemma2":  # As it is published.
                    config = json.loads((base / "config.json").read_text())
                    del config["tie_word_embeddings"]
                    (base / "config.json").write_text(json.dumps(config))
                step = {"quantize": "*.self_attn.*_proj.weight", "to": "e4m3", "block": "row"}
                self.check_loading(type(model), base, self.convert(base, step), "row")

    def check_loading(self, kind, base, result, block):
        """It must give the logits of the plain model whose weights are the values times scales."""
        from compressed_tensors.quantization import disable_quantization

        tensors = load_file(result / "model.safetensors")
        for name in [name for name in tensors if "weight_scale" in name]:
            scales, weight = tensors.pop(name), name.partition("_scale")[0]
            if isinstance(block, list):
                scales = scales.kron(torch.ones(block))
            tensors[weight] = tensors[weight].float() * scales
        plain = shutil.copytree(base, result / "plain")
        save_file(tensors, plain / "model.safetensors")
        expected = kind.from_pretrained(plain, dtype="float32")(TOKENS).logits
        # Its kernels for blocks need a GPU.
        options = {"quantization_config": FineGrainedFP8Config(dequantize=True)}
        loaded, info = kind.from_pretrained(
            result,
            output_loading_info=True,
            dtype="float32",
            **(options if isinstance(block, list) else {}),
        )
        self.assertFalse(info["missing_keys"] or info["unexpected_keys"], info)
        loaded(TOKENS)  # This decompresses the weights.
        loaded.apply(disable_quantization)  # Of the activations.
        torch.testing.assert_close(loaded(TOKENS).logits, expected, atol=1e-4, rtol=0)
