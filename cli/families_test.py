"""The preset auto: experts, towers, adapters and packed weights. python/conformance holds every
family to transformers."""

import json
import shutil
from pathlib import Path

from testing.checkpoint_files import CommandTest, counting, load, load_ranks, numbered, save
from testing.tiny_models import llama, write_model

LAYER = "model.layers.0."
MOE = {"model_type": "qwen3_moe", "num_experts": 3, "moe_intermediate_size": 4}


def halves(length, rank):
    return range(rank * length // 2, (rank + 1) * length // 2)


class FamilyTest(CommandTest):
    def cut(self, layout, *options):
        """And checks that the bare files merge again."""
        shutil.rmtree("out", ignore_errors=True)
        self.dtensor("reshard", "hf", "out", "--to", layout, *options)
        Path("out/manifest.json").unlink()
        if not options:
            self.dtensor("diff", "out", "hf", "--from", layout)
        return load_ranks(Path("out"))

    def write(self, shapes, **changes):
        config = llama()[1] | {"model_type": "olmo"} | changes
        return write_model(numbered(shapes), config)


class ExpertsTest(FamilyTest):
    def test_one_tensor_each_and_stacked_are_cut_alike(self):
        shapes = {LAYER + "mlp.gate.weight": [3, 6]}
        for expert in ("experts.0", "experts.1", "experts.2", "shared_expert"):
            for name, shape in [("gate", [4, 6]), ("up", [4, 6]), ("down", [6, 4])]:
                shapes[f"{LAYER}mlp.{expert}.{name}_proj.weight"] = shape
        whole = self.write(shapes, **MOE)
        each = self.cut("ep=2,tp=2:auto")
        stacked = self.cut("ep=2,tp=2:auto", "--transform", "stack-experts")
        for rank, experts in enumerate([[0, 1], [0, 1], [2], [2]]):
            expected = {
                name: array.take("down" in name, halves(4, rank % 2)) if "proj" in name else array
                for name, array in whole.items()
                if ".experts." not in name or int(name.split(".")[5]) in experts
            }
            self.assertEqual(each[rank], expected)
            for name, parts in [("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"])]:
                names = [f"{LAYER}mlp.experts.{e}.{p}_proj.weight" for e in experts for p in parts]
                values = [value for one in names for value in expected[one].values]
                self.assertEqual(stacked[rank][f"{LAYER}mlp.experts.{name}"].values, values)
        self.dtensor("reshard", "hf", "stacked", "--transform", "stack-experts")
        self.dtensor("reshard", "stacked", "back", "--transform", "unstack-experts")
        self.assertEqual(load(Path("back/model.safetensors")), whole)

    def test_the_config_tells_which_dim_of_a_stack_is_the_inner_one(self):
        name = LAYER + "mlp.experts.gate_up_proj"
        for model_type, shape, dim, first in [
            ("qwen3_vl_moe", [3, 8, 6], 1, [0, 1, 4, 5]),
            ("qwen3_vl_moe", [3, 6, 8], 2, [0, 1, 4, 5]),
            ("llama4_text", [3, 8, 8], 2, [0, 1, 4, 5]),
            ("gpt_oss", [3, 6, 8], 2, [0, 1, 2, 3]),
        ]:
            whole = self.write({name: shape}, **MOE | {"model_type": model_type})
            self.assertEqual(self.cut("tp=2:auto")[0][name], whole[name].take(dim, first))
        self.write({name: [3, 6, 10]}, **MOE)
        self.refuses(["reshard", "hf", "new", "--to", "tp=2:auto"], name, "2 * expert_ffn")
        self.write({name: [5, 8, 6]}, **MOE)
        self.refuses(["reshard", "hf", "new", "--to", "ep=2:auto"], name, "5 experts")


class PartsTest(FamilyTest):
    def test_towers_stay_whole_on_the_first_stage_and_further_layers_go_to_the_last(self):
        text = [f"language_model.model.layers.{n}.self_attn.k_proj.weight" for n in range(3)]
        tower = "vision_tower.encoder.layers.7.self_attn.k_proj.weight"
        whole = numbered({tower: [3, 3]} | dict.fromkeys(text, (1024, 1)))
        # Its 4 KV heads of 256 are defaults, which the file leaves out.
        section = {"model_type": "gemma3_text", "num_hidden_layers": 2}
        section["num_nextn_predict_layers"] = 1
        write_model(whole, {"model_type": "gemma3", "text_config": section})
        ranks = self.cut("pp=2,tp=2:auto")
        self.assertEqual(ranks[1], {tower: whole[tower], text[0]: whole[text[0]].rows(512, 1024)})
        self.assertEqual(ranks[2], {name: whole[name].rows(0, 512) for name in text[1:]})

    def test_what_it_does_not_know_is_refused(self):
        words = ["reshard", "hf", "out", "--to", "tp=2:auto"]
        self.write({LAYER + "self_attn.mixer.weight": [4, 4]})
        self.refuses(words, "mixer.weight", "no rule")
        self.write({LAYER + "self_attn.q_proj.weight": [12, 6]})
        self.refuses(words, "q_proj.weight", "length of 12", "gives them 8")
        self.write({LAYER + "mlp.up_proj.weight" + end: [36, 1] for end in ("", ".absmax")})
        self.refuses(words, "bitsandbytes")
        self.write({"w": [2]}, model_type="mamba")
        self.refuses(words, "model type 'mamba'")
        Path("hf/config.json").unlink()
        self.refuses(words, "--config")

    def test_it_picks_llama_for_a_llama(self):
        write_model(*llama(layers=2))
        self.assertEqual(self.cut("tp=2,pp=2:auto"), self.cut("tp=2,pp=2:llama"))

    def test_a_reward_models_head_and_a_packed_weights_shape_stay_whole(self):
        arrays, config = llama(layers=2)
        del arrays["lm_head.weight"]
        added = numbered({"score.weight": [1, 6], "model.layers.1.mlp.up_proj.weight_shape": [2]})
        write_model(arrays | added, config)
        last = self.cut("tp=2,pp=2:auto")[3]
        self.assertEqual({name: last[name] for name in added}, added)

    def test_an_adapter_is_cut_as_its_weights_are(self):
        shapes = {"qkv_proj.lora_A": [2, 6], "qkv_proj.lora_B": [16, 2]}
        shapes |= {"o_proj.lora_A": [2, 8], "o_proj.lora_B": [6, 2]}
        whole = self.write({f"base.{LAYER}self_attn.{k}.weight": v for k, v in shapes.items()})
        a, b, c, d = whole.values()
        self.assertEqual(
            [self.cut("tp=2:auto")[1][name] for name in whole],
            [a, b.take(0, [4, 5, 6, 7, 10, 11, 14, 15]), c.take(1, range(4, 8)), d],
        )


class PackedTest(FamilyTest):
    def write_mlp(self, method, inner=64, group=16, **more):
        """Returns the tensors, and the dim of each that runs along the inner size."""
        shapes, dims = {}, {}
        for module, outputs, inputs in [("up_proj", inner, 32), ("down_proj", 32, inner)]:
            groups = max(inputs // group, 1)
            packed = {
                "gptq": {"qweight": [inputs // 8, outputs], "g_idx": [inputs]},
                "awq": {"qweight": [inputs, outputs // 8]},
            }.get(method)
            if packed is not None:
                packed |= {"qzeros": [groups, outputs // 8], "scales": [groups, outputs]}
            else:
                packed = {
                    "weight_packed": [outputs, inputs // 8],
                    "weight_scale": [outputs, groups],
                }
            for leaf, shape in packed.items():
                name = f"{LAYER}mlp.{module}.{leaf}"
                dim = int((module == "up_proj") == (method != "compressed-tensors"))
                shapes[name], dims[name] = (
                    shape,
                    dim if dim < len(shape) and shape[dim] > 1 else None,
                )
        about = {"quant_method": method, "group_size": group, "num_bits": 4} | more
        whole = self.write(shapes, quantization_config=about)
        whole = {
            name: counting(each.shape, i, "I32") for i, (name, each) in enumerate(whole.items())
        }
        save(Path("hf/model.safetensors"), whole)
        return whole, dims

    def test_scales_and_zeros_go_with_their_integers(self):
        for method in ("gptq", "awq", "compressed-tensors"):
            for group in (16, 32, -1):
                whole, dims = self.write_mlp(method, group=group)
                for rank, own in enumerate(self.cut("tp=2:auto")):
                    for name, dim in dims.items():
                        array = whole[name]
                        part = (
                            array
                            if dim is None
                            else array.take(dim, halves(array.shape[dim], rank))
                        )
                        self.assertEqual(own[name], part, (method, group, name))

    def test_a_cut_that_would_part_a_group_is_refused_by_name(self):
        words = ["reshard", "hf", "out", "--to", "tp=2:auto"]
        for method in ("gptq", "awq", "compressed-tensors"):
            self.write_mlp(method, inner=48)
            self.refuses(words, "down_proj", "part a group of 16")
        self.write_mlp("gptq", desc_act=True)
        self.refuses(words, "down_proj", "order of activations")

    def test_mxfp4_experts(self):
        experts = LAYER + "mlp.experts."
        shapes = {"gate_up_proj_blocks": [2, 128, 1, 16], "gate_up_proj_scales": [2, 128, 1]}
        shapes |= {"down_proj_blocks": [2, 32, 2, 16], "down_proj_scales": [2, 32, 2]}
        shapes = {experts + name: shape for name, shape in shapes.items()}
        whole = self.write(shapes, model_type="gpt_oss", num_local_experts=2, intermediate_size=64)
        own = self.cut("ep=2,tp=2:auto")[3]
        for name, array in whole.items():
            part = array.take(1, range(64, 128)) if "gate" in name else array.take(2, [1])
            self.assertEqual(own[name], part.rows(1, 2))
        self.refuses(["reshard", "hf", "new", "--to", "tp=4:auto"], "down_proj_", "group of 32")


class FusingTest(FamilyTest):
    def test_each_layer_and_tower_is_split_by_its_own_heads(self):
        tower = "vision_tower.layers.0.self_attn."
        rows = {
            LAYER + "self_attn.": [4, 2, 2],
            "model.layers.1.self_attn.": [8, 2, 2],
            tower: [3] * 3,
        }
        shapes = {
            f"{module}{part}_proj.weight": [count, 2]
            for module, counts in rows.items()
            for part, count in zip("qkv", counts, strict=True)
        }
        whole = self.write(
            shapes,
            num_hidden_layers=2,
            num_key_value_heads=1,
            num_attention_heads_per_layer=[2, 4],
            vision_config={"hidden_size": 3, "num_heads": 1},
        )
        self.dtensor("reshard", "hf", "fused", "--transform", "fuse")
        self.assertEqual(len(load(Path("fused/model.safetensors"))), 3)
        words = ["--tensors", "fused", "--from", "a=1:R", "--to", "a=1:R", "--transform", "unfuse"]
        Path("plan.json").write_text(self.dtensor("plan", *words, "--json").stdout)
        self.assertEqual(len(json.loads(Path("plan.json").read_text())["transforms"]), 3)
        self.dtensor("reshard", "fused", "back", "--plan", "plan.json")
        self.assertEqual(load_ranks(Path("back")), [whole])
