"""Converts checkpoints that the real DeepSpeed and Megatron-Core write, and gives them ours."""

import contextlib
import tempfile
import unittest
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import dtensor
import dtensor.torch
from testing import families, trainers
from testing.torch_ranks import on_ranks

trainers.install()
TOKENS = torch.tensor([[5, 17, 3, 42, 8, 61, 29]])
FOR_MEGATRON = ["llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"]
WEIGHTS_ALONE = {"drop": "optimizer.*"}


def new_model(model_type="llama", **changes):
    config = families.config_of(model_type)
    config.update(changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(mean=float(parameter.ndim == 1), std=0.2)
    return model


def logits_of(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    with torch.no_grad():
        return model(TOKENS).logits


def batch(step):
    return torch.randint(64, (1, 9), generator=torch.Generator().manual_seed(step))


def adamw(model):
    groups = [[p for p in model.parameters() if p.requires_grad and p.ndim == n] for n in (2, 1)]
    return torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], lr=0.01
    )


def train(engine, steps):
    losses = []
    for step in steps:
        loss = engine(batch(step), labels=batch(step)).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


class Converting(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(warnings.catch_warnings(action="ignore"))

    def convert(self, source, transform, **options):
        result = Path(tempfile.mkdtemp(dir=self.folder))
        dtensor.reshard(source, result, transform=transform, sync=False, **options)
        return result


class DeepSpeed(Converting):
    def test_every_stage_gives_its_logits_and_the_weights_of_zero_to_fp32(self):
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        for stage, ranks, dtype, zero in [
            (1, 3, torch.float32, {}),
            (2, 2, torch.bfloat16, {}),
            (2, 3, torch.float32, {"round_robin_gradients": True}),
            (3, 3, torch.float32, {"sub_group_size": 2000}),
            (3, 2, torch.bfloat16, {}),
        ]:
            run = self.folder / f"{stage}-{ranks}"

            def body(_, stage=stage, dtype=dtype, zero=zero, run=run):
                model = new_model(tie_word_embeddings=True, vocab_size=67).to(dtype)
                model.model.layers[1].mlp.up_proj.requires_grad_(False)
                model.model.register_buffer("counted", torch.arange(3))
                model.config.save_pretrained(run)
                engine = trainers.deepspeed_engine(model, adamw(model), stage, **zero)
                train(engine, range(2))
                engine.save_checkpoint(run)
                with torch.no_grad():
                    return engine(TOKENS).logits

            with self.subTest(stage=stage, ranks=ranks):
                logits = on_ranks(ranks, body, "gloo")[0]
                ours = load_file(self.convert(run, WEIGHTS_ALONE) / "model.safetensors")
                theirs = get_fp32_state_dict_from_zero_checkpoint(str(run))
                # In stage 1 it loses the frozen weights.
                self.assertEqual(len(ours.keys() - theirs.keys()), int(stage == 1))
                for name, tensor in theirs.items():
                    self.assertTrue(ours[name].equal(tensor.to(ours[name].dtype)), name)
                if dtype == torch.float32:
                    result = self.convert(run, [WEIGHTS_ALONE, {"drop": "*.counted"}])
                    torch.testing.assert_close(logits_of(result), logits)

    def test_a_run_resumes_under_fsdp2_with_the_same_next_losses(self):
        for stage in (2, 3):
            run = self.folder / str(stage)

            def before(_, stage=stage, run=run):
                model = new_model(vocab_size=67)
                engine = trainers.deepspeed_engine(model, adamw(model), stage, sub_group_size=2000)
                train(engine, range(3))
                engine.save_checkpoint(run)
                return train(engine, range(3, 7))

            def after(_, run=run):
                model = new_model(vocab_size=67)
                for module in (*model.model.layers, model):
                    fully_shard(module)
                optimizer = adamw(model)
                weights, state = get_state_dict(model, optimizer)
                dtensor.torch.load(weights | {"optimizer": state}, run)
                set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
                losses = []
                for step in range(3, 7):
                    loss = model(batch(step), labels=batch(step)).loss
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    losses.append(loss.item())
                return losses

            expected = on_ranks(3, before, "gloo")[0]
            torch.testing.assert_close(on_ranks(2, after, "gloo")[0], expected, atol=1e-5, rtol=0)


class Megatron(Converting):
    def test_its_own_models_give_their_logits_in_transformers(self):
        for model_type, changes in [
            *((each, {}) for each in [*FOR_MEGATRON, "deepseek_v3"]),
            ("qwen3", {"tie_word_embeddings": True}),
        ]:
            config = new_model(model_type, **changes).config
            run = Path(tempfile.mkdtemp(dir=self.folder))
            config.save_pretrained(run / "config")

            def body(rank, config=config, run=run):
                torch.manual_seed(0)
                model = trainers.megatron_model(config, tp=2)
                for number, (name, each) in enumerate(sorted(model.state_dict().items())):
                    if torch.is_tensor(each) and each.is_floating_point():
                        is_cut = "norm" not in name and "router" not in name
                        torch.manual_seed(2 * number + rank * (is_cut and "gate_w" not in name))
                        each.normal_(mean=float(each.ndim == 1), std=0.2)
                trainers.megatron_save(model, run / "dist")
                trainers.megatron_save_ranks(model, run / "ranks")
                return trainers.megatron_logits(model, TOKENS)[..., : config.vocab_size]

            with self.subTest(model_type):
                logits = torch.tensor(on_ranks(2, body, "gloo")[0])
                for kind in ("dist", "ranks"):
                    result = self.convert(run / kind, "megatron-to-hf", config=run / "config")
                    torch.testing.assert_close(logits_of(result), logits, atol=1e-4, rtol=0)

    def test_it_loads_ours_on_any_ranks_and_what_it_then_saves_comes_back_the_same(self):
        for model_type, mesh in [
            *((each, {"tp": 2}) for each in FOR_MEGATRON),
            ("qwen2", {"tp": 2, "pp": 2}),
            ("qwen3_moe", {"ep": 2}),
            ("mixtral", {"pp": 2}),
            ("qwen2_moe", {"tp": 2, "pp": 2, "ep": 2}),
        ]:
            run = Path(tempfile.mkdtemp(dir=self.folder))
            model = new_model(model_type)
            model.save_pretrained(run / "hf")
            ours = self.convert(run / "hf", "hf-to-megatron")

            def body(_, config=model.config, mesh=mesh, ours=ours, run=run):
                model = trainers.megatron_model(config, **mesh)
                if "moe" in config.model_type:
                    # As Transformer Engine's layers name the norm before the experts.
                    names = model.decoder.layers[0].submodules_config.sharded_state_dict_keys_map
                    local = names.pop("pre_mlp_layernorm.")
                    trainers.megatron_load(model, ours)
                    names["pre_mlp_layernorm."] = local
                trainers.megatron_load(model, ours)
                trainers.megatron_save(model, run / "dist")
                trainers.megatron_save_ranks(model, run / "ranks")
                # Its stages and its experts' ranks can't run without a GPU.
                return None if mesh.keys() != {"tp"} else trainers.megatron_logits(model, TOKENS)

            with self.subTest(model_type, **mesh):
                logits = on_ranks(2 ** len(mesh), body, "gloo")[0]
                if logits is not None:
                    expected = logits_of(run / "hf")
                    torch.testing.assert_close(
                        torch.tensor(logits[..., :64]), expected, atol=1e-4, rtol=0
                    )
                original = load_file(run / "hf/model.safetensors")
                for kind in ("dist", "ranks"):
                    result = self.convert(run / kind, "megatron-to-hf", config=run / "hf")
                    back = load_file(result / "model.safetensors")
                    self.assertEqual(back.keys(), original.keys())
                    self.assertTrue(all(back[name].equal(original[name]) for name in back))

    def test_settings_that_are_not_the_configs_are_refused(self):
        config = new_model().config
        config.save_pretrained(self.folder / "config")
        run = self.folder / "run"
        on_ranks(
            1, lambda _: trainers.megatron_save_ranks(trainers.megatron_model(config), run), "gloo"
        )
        (file,) = run.rglob("*.pt")
        state = torch.load(file, weights_only=False)
        right = {"rotary_base": 10000, "norm_epsilon": 1e-6, "swiglu": True, "vocab_size": 64}
        wrong = {"rotary_base": 10**6, "norm_epsilon": 1e-5, "swiglu": False, "vocab_size": 70}
        for key in [*wrong, None]:
            vars(state["args"]).update(right | ({key: wrong[key]} if key else {}))
            torch.save(state, file)
            refusal = self.assertRaisesRegex(dtensor.InvalidInputError, f"trained with {key}")
            with refusal if key else contextlib.nullcontext():
                self.convert(run, "megatron-to-hf", config=self.folder / "config")
