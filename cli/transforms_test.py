"""What goes with a transformed tensor stays right: range, scales, config and optimiser state."""

import json
import math
import os
import struct
from pathlib import Path

from testing.checkpoint_files import (
    GOLDEN,
    Array,
    CommandTest,
    counting,
    load,
    load_ranks,
    numbered,
    save,
    stack_rows,
)
from testing.tiny_models import llama, meta_name, write_model

FILES = GOLDEN / "trainer_files"


def e4m3(bits):
    exponent, mantissa = bits >> 3, bits & 7
    return (mantissa + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 10)


def f32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


class TransformTest(CommandTest):
    def transformed(self, steps, *options, source="hf"):
        self.dtensor("reshard", source, "out", "--overwrite", "--transform", steps, *options)
        return load(Path("out/model.safetensors"))

    def config(self, folder="out"):
        return json.loads(Path(folder, "config.json").read_text())


class CastTest(TransformTest):
    def test_the_last_value_that_fits_is_cast_and_the_next_is_refused(self):
        for dtype, to, fits, misfits in [
            ("F32", "e4m3", [464, -464, math.nan], [464.001, -1000, math.inf]),
            ("F16", "e4m3", [464], [464.25]),
            ("F32", "e5m2", [61439, math.inf], [61440]),
            ("F32", "f16", [65519.99, -math.inf], [-65520]),
            ("F32", "bf16", [3.39e38], [3.4e38]),
            ("F32", "i8", [127.9, -128.9], [128, -129, math.nan]),
            ("F32", "i64", [-(2.0**63)], [2.0**63]),
            ("I64", "u8", [0, 255], [-1, 256]),
            ("I64", "i32", [2**31 - 1], [2**31]),
            ("I32", "f16", [65519], [65520]),
        ]:
            command = ["reshard", "in.safetensors", "out.safetensors", "--overwrite"]
            command += ["--transform", [{"cast": "mlp.w", "to": to}]]
            # Values are looked at in blocks of 256, and then one by one.
            save(Path("in.safetensors"), {"mlp.w": Array([300 * len(fits)], fits * 300, dtype)})
            self.dtensor(*command)
            for value, at in zip(misfits, [255, 299, 0], strict=False):
                values = [value if i == at else 1 for i in range(300)]
                save(Path("in.safetensors"), {"mlp.w": Array([300], values, dtype)})
                self.refuses(command, "'mlp.w'", f"at [{at}]", to)

    def test_scales_of_every_kind_are_applied_and_dropped(self):
        weight = counting([130, 5], 3, "F8_E4M3")
        for suffix, shape, scale_at in [
            ("_scale_inv", [2, 1], lambda row, column: row // 128),
            ("_scale", [130, 1], lambda row, column: row),
            ("_scale", [130], lambda row, column: row),
            ("_scale", [1, 5], lambda row, column: column),
            ("_scale", [], lambda row, column: 0),
        ]:
            scales = Array(shape, [f32(0.1 * (i + 1)) for i in range(math.prod(shape))])
            about = {"model_type": "mine", "quantization_config": {"quant_method": "fp8"}, "x": 1}
            write_model({"a.weight": weight, f"a.weight{suffix}": scales}, about)
            values = [
                f32(e4m3(bits) * scales.values[scale_at(*divmod(i, 5))])
                for i, bits in enumerate(weight.values)
            ]
            for memory in ("1MiB", 100):
                found = self.transformed([{"cast": "*", "to": "f32"}], "--memory", memory)
                self.assertEqual(found, {"a.weight": Array([130, 5], values)})
            self.assertEqual(self.config(), {"model_type": "mine", "x": 1})

    def test_scales_that_are_not_applied_stay_exact_and_the_config_says_which(self):
        held = {f"{name}.weight": counting([2, 2], 120, "F8_E4M3") for name in "ab"}
        held |= {f"{name}.weight_scale": Array([], [1000.0]) for name in "ab"}
        write_model(held, {"quantization_config": {"quant_method": "fp8"}})
        self.assertEqual(self.transformed([{"cast": "*", "to": "e4m3"}]), held)
        self.assertEqual(len(self.transformed([{"cast": "a.weight", "to": "bf16"}])), 3)
        self.assertEqual(self.config()["quantization_config"]["modules_to_not_convert"], ["a"])
        for to, phrase in [("f16", "doesn't fit f16"), ("i32", "scales")]:
            steps = [{"cast": "a.weight", "to": to}]
            self.refuses(["reshard", "hf", "more", "--transform", steps], "'a.weight'", phrase)

    def test_scales_under_other_names_are_not_passed_over(self):
        cast = {"cast": "*", "to": "f32"}
        for name in ("qscale_weight", "scale_weight", "scale", "weight._scale"):
            held = {"l.weight": Array([1, 1], [0x40], "F8_E4M3"), f"l.{name}": Array([], [0.25])}
            write_model(held, {})
            Path("hf/hf_quant_config.json").write_text("{}")
            self.refuses(["reshard", "hf", "no", "--transform", [cast]], f"'l.{name}'")
            found = self.transformed([{"rename": f"l.{name}", "to": "l.weight_scale"}, cast])
            self.assertEqual(found, {"l.weight": Array([1, 1], [0.5])})
            self.assertFalse(Path("out/hf_quant_config.json").exists())


class ConfigTest(TransformTest):
    def test_the_dtype_is_never_one_that_no_model_can_be_built_in(self):
        write_model(numbered({"w": [4, 4], "b": [4]}), {"dtype": "float32"})
        self.transformed([{"cast": "w", "to": "e4m3"}])
        self.assertEqual(self.config(), {"dtype": "float32"})

    def test_a_model_that_no_preset_knows_is_resized_as_a_whole_or_not_at_all(self):
        config = {"model_type": "other", "intermediate_size": 6, "hidden_size": 4, "d_state": 3}
        write_model(numbered({"up": [6, 4], "down": [4, 6], "ssm": [3]}), config)
        Path("hf/params.json").write_text('{"hidden_dim": 6}')
        up, down = {"pad": "up", "multiple": 8}, {"pad": "down", "dim": 1, "multiple": 8}
        self.transformed([up, down])
        self.assertEqual(self.config(), config | {"intermediate_size": 8})
        self.assertFalse(Path("out/params.json").exists())
        for steps, name in [([up], "down"), ([{"pad": "ssm", "multiple": 8}], "ssm")]:
            self.refuses(["reshard", "hf", "no", "--transform", steps], "no config", repr(name))
        write_model(numbered({"gate_up": [12, 4], "down": [4, 6]}), config)
        self.refuses(["reshard", "hf", "no", "--transform", [down]], "no config", "'gate_up'")

    def test_a_cast_changes_the_dtype_and_no_other_text(self):
        write_model({"w": counting([9]), "norm": counting([2])}, {})
        text = '{\r\n "z": [1, {"dtype": "x"}], /* "a" */ "torch_dtype" : "%s",\r\n "s": "\\"}"}'
        for form in (text, '{"limit": Infinity, "dtype": "%s", "text_config": {"dtype": "%s"}}'):
            Path("hf/config.json").write_bytes(form.replace("%s", "float32").encode())
            for pattern, options, dtype in [
                ("*", [], "float16"),
                ("*", ["--config", "none"], "float16"),
                ("norm", [], "float32"),
            ]:
                self.transformed([{"cast": pattern, "to": "f16"}], *options)
                self.assertEqual(
                    Path("out/config.json").read_bytes().decode(), form.replace("%s", dtype)
                )

    def test_a_pad_is_recorded_and_a_trim_undoes_it(self):
        arrays, config = llama(vocab=5)
        ends = ["*.embed_tokens.weight", "lm_head.weight"]
        for kind in ("llama", "unknown"):
            write_model(arrays, config | {"model_type": kind})
            self.transformed([{"pad": name, "multiple": 4} for name in ends])
            self.assertEqual(
                self.config(), self.config("hf") | {"vocab_size": 8, "unpadded_vocab_size": 5}
            )
            os.rename("out", kind)
            trim = [{"trim": name, "size": "vocab"} for name in ends]
            self.assertEqual(self.transformed(trim, source=kind), arrays)
            self.assertEqual(self.config(), self.config("hf"))
            self.transformed([{"trim": name, "size": 3} for name in ends])
            self.assertEqual(self.config(), self.config("hf") | {"vocab_size": 3})
            one = ["reshard", "hf", "more", "--transform", [{"pad": ends[0], "multiple": 4}]]
            self.refuses(one, "'lm_head.weight'", "--config none")

    def test_a_padded_mlp_has_its_size_in_the_config(self):
        write_model(*llama())
        steps = [{"pad": f"*.{name}_proj.weight", "multiple": 8} for name in ("gate", "up")]
        self.refuses(["reshard", "hf", "out", "--transform", steps], "down_proj")
        steps.append({"pad": "*.down_proj.weight", "dim": 1, "multiple": 8})
        self.dtensor("reshard", "hf", "out", "--transform", steps, "--to", "tp=2:llama")
        self.assertEqual(self.config()["intermediate_size"], 16)
        heads = [{"pad": "*.q_proj.weight", "multiple": 5}]
        self.refuses(["reshard", "hf", "more", "--transform", heads], "q_proj")

    def test_the_rope_factor_is_metas_or_the_users(self):
        def convert(hidden, layers, status=0, **more):
            arrays, _ = llama(1, 1, layers=layers, hidden=hidden, ffn=1, vocab=1)
            params = {"dim": hidden, "n_layers": layers, "n_heads": 1, "head_dim": 2} | more
            write_model({meta_name(k): v for k, v in arrays.items()}, params, name="params.json")
            command = ["reshard", "hf", "out", "--overwrite", "--transform", "meta-to-hf"]
            return self.dtensor(*command, status=status).stderr

        for hidden, layers, factor in [(2048, 16, 32), (3072, 28, 32), (4096, 32, 8)]:
            convert(hidden, layers, use_scaled_rope=True)
            self.assertEqual(self.config()["rope_scaling"]["factor"], factor)
            self.assertEqual(self.config()["max_position_embeddings"], 131072)
        self.assertIn("rope_scaling_factor", convert(2, 1, status=2, use_scaled_rope=True))
        self.assertIn("context length", convert(2, 1, use_scaled_rope=True, rope_scaling_factor=3))
        self.assertEqual(self.config()["rope_scaling"]["factor"], 3)
        self.assertNotIn("max_position_embeddings", self.config())


class OptimiserTest(TransformTest):
    def test_a_rename_gives_what_pytorch_saves_for_the_renamed_model(self):
        differences = self.dtensor("diff", FILES / "adam", FILES / "adam_d", status=1).stdout
        self.assertIn("['a.weight', 'b.weight'] against ['a.weight', 'd.weight']", differences)
        weight = {"rename": "app.model.b.weight", "to": "app.model.d.weight"}
        state = {"rename": "app.optim.state.b.{s}", "to": "app.optim.state.d.{s}"}
        for steps in ([weight], [weight, state], [{"rename": "{p}.b.{s}", "to": "{p}.d.{s}"}]):
            command = ["reshard", FILES / "adam", "out", "--overwrite", "--format", "dcp"]
            self.dtensor(*command, "--transform", steps)
            self.dtensor("diff", "out", FILES / "adam_d")

    def test_state_and_groups_are_fused_and_split_with_their_parameters(self):
        def steps(*names):
            parts = [f"app.model.{name}.weight" for name in names]
            whole = "app.model.both.weight"
            return {"fuse": parts, "into": whole}, {"unfuse": whole, "into": parts}

        fuse, unfuse = steps("a", "b")
        for name in ("adam", "flat"):
            self.dtensor("reshard", FILES / name, "before.safetensors", "--overwrite")
            before = load(Path("before.safetensors"))
            found = self.transformed([fuse], source=FILES / name)
            moment = "app.optim.state.%s.weight.exp_avg"
            self.assertEqual(
                found[moment % "both"], stack_rows(*(before[moment % n] for n in "ab"))
            )

            to_dcp = ["--overwrite", "--format", "dcp", "--transform"]
            self.dtensor("reshard", FILES / name, "fused", *to_dcp, [fuse])
            listing = self.dtensor("diff", FILES / name, "fused", status=1).stdout
            self.assertIn(
                "against ['both.weight']" if name == "adam" else "both.weight.lr", listing
            )
            self.dtensor("reshard", "fused", "back", *to_dcp, [unfuse])
            self.dtensor("diff", FILES / name, "back")
            # c has another learning rate.
            self.refuses(["reshard", FILES / name, "no", *to_dcp, [steps("a", "c")[0]]], "unfused")

    def test_groups_follow_state_that_was_saved_apart_from_its_model(self):
        to_dcp = ["--overwrite", "--format", "dcp", "--transform"]
        for name in ("adam", "adam_d", "flat"):
            self.dtensor("reshard", FILES / name, name, *to_dcp, [{"drop": "app.model.*"}])
        self.dtensor(
            "reshard", "adam", "out", *to_dcp, [{"rename": "{p}.b.{s}", "to": "{p}.d.{s}"}]
        )
        self.dtensor("diff", "out", "adam_d")
        fuse = [{"fuse": ["{p}.a.{s}", "{p}.b.{s}"], "into": "{p}.both.{s}"}]
        self.dtensor("reshard", "adam", "out", *to_dcp, fuse)
        self.assertIn("['both.weight']", self.dtensor("diff", "adam", "out", status=1).stdout)
        self.refuses(["reshard", "flat", "no", *to_dcp, fuse], "can't follow")

    def test_an_optimisers_file_is_not_left_beside_reordered_weights(self):
        write_model(numbered({"q": [4, 2]}), {})
        Path("hf/optimizer.pt").write_text("state")
        rope = [{"rope": "q", "head_dim": 4, "to": "pairs"}]
        self.refuses(["reshard", "hf", "no", "--transform", rope], "'optimizer.pt'")
        self.transformed(rope, source="hf/model.safetensors")
        self.assertFalse(Path("out/optimizer.pt").exists())

    def test_state_that_cannot_follow_is_refused(self):
        weights = numbered({"a.w": [2, 3], "b.w": [2, 3]})
        fuse = {"fuse": ["a.w", "b.w"], "into": "c.w"}
        for shapes, phrase in [
            ({"optim.state.a.w.exp_avg": [2, 3]}, "optim.state.b.w.exp_avg"),
            ({f"optim.state.{name}.w.col_var": [1, 3] for name in "ab"}, "col_var"),
            ({"optim.state.0.exp_avg": [2, 3]}, "only by a number"),
        ]:
            write_model(weights | numbered(shapes), {})
            self.refuses(["reshard", "hf", "no", "--transform", [fuse]], phrase)
            self.assertEqual(list(self.transformed([{"drop": "optim.*"}, fuse])), ["c.w"])


class NamesTest(TransformTest):
    def test_torchtitans_fused_weight_is_interleaved_by_group(self):
        whole, config = llama()
        titan = {meta_name(name): array for name, array in whole.items()}
        q, k, v = (titan.pop(f"layers.0.attention.w{name}.weight") for name in "qkv")
        groups = [
            (q.rows(4 * g, 4 * g + 4), k.rows(2 * g, 2 * g + 2), v.rows(2 * g, 2 * g + 2))
            for g in (0, 1)
        ]
        name = "layers.0.attention.qkv_linear.w%s.weight"
        fused = titan | {name % "qkv": stack_rows(*groups[0], *groups[1])}
        apart = titan | {name % "q": q, name % "k": k, name % "v": v}
        for held in (fused, apart):
            write_model(held, config)
            self.assertEqual(self.transformed("torchtitan-to-hf"), whole)
        self.assertEqual(self.transformed("fuse")[name % "qkv"], fused[name % "qkv"])
        self.dtensor("reshard", "hf", "cut", "--to", "tp=2:llama")
        self.assertEqual(load_ranks(Path("cut"))[1][name % "k"], k.rows(2, 4))


class CostTest(TransformTest):
    def test_a_long_chain_of_steps(self):
        held = write_model({"w.x": counting([4, 2]), "w.step": counting([], 3)}, {})
        pair = [
            {"unfuse": "w.{s}", "into": ["a.{s}", "b.{s}"]},
            {"cast": "*", "to": "f16"},
            {"fuse": ["a.{s}", "b.{s}"], "into": "w.{s}"},
            {"cast": "*", "to": "f32"},
        ]
        self.assertEqual(self.transformed(pair * 100), held)
        self.refuses(["reshard", "hf", "no", "--transform", pair * 300], "more than 1000 steps")

    def test_many_sections(self):
        count = 20_000
        held = write_model({"w": counting([4 * count])}, {})
        cuts = [{"shard": 0, "sections": [size] * count} for size in (4, 2)]
        Path("layout.json").write_text(json.dumps({"mesh": "a=2,b=2", "placements": cuts}))
        self.dtensor("reshard", "hf", "out", "--to", "layout.json")
        for rank, local in enumerate(load_ranks(Path("out"))):
            self.assertEqual(local["w"].values, held["w"].values[rank::4])


class StackTest(TransformTest):
    STEP = {"stack": "{p}.experts.{#}.w", "into": "{p}.experts.w"}

    def experts(self, numbers, **others):
        arrays = numbered({f"a.experts.{number}.w": [3, 2] for number in numbers})
        save(Path("hf/model.safetensors"), arrays | others)
        return list(arrays.values())

    def test_parts_go_by_the_value_of_their_number_with_their_optimisers_state(self):
        state = {f"optimizer.state.a.experts.{n}.w.exp_avg": counting([3, 2], n) for n in range(12)}
        steps = {f"optimizer.state.a.experts.{n}.w.step": counting([], 4) for n in range(12)}
        shared = {"a.experts.shared.w": counting([1])}
        parts = self.experts(range(12), **state, **steps, **shared)
        expected = {
            "a.experts.w": Array([12, 3, 2], stack_rows(*parts).values),
            "optimizer.state.a.experts.w.exp_avg": Array(
                [12, 3, 2], stack_rows(*state.values()).values
            ),
            "optimizer.state.a.experts.w.step": counting([], 4),
        }
        self.assertEqual(self.transformed([self.STEP]), expected | shared)

    def test_a_gap_a_twin_and_a_misfit_are_refused_by_name(self):
        command = ["reshard", "hf", "out", "--transform", [self.STEP]]
        for numbers, words in [([0, 2], "part 1"), ([1, 2], "part 0"), ([0, 1, "01"], "both")]:
            self.experts(numbers)
            self.refuses(command, "a.experts.", words)
        self.experts([0], **{"a.experts.1.w": counting([2, 3])})
        self.refuses(command, "'a.experts.1.w' is f32[2x3]")
        self.refuses([*command[:-1], [{"stack": "a.{n}", "into": "a"}]], "{#}")


class QuantizeTest(TransformTest):
    def step(self, block, pattern="*.weight"):
        return {"quantize": pattern, "to": "e4m3", "block": block}

    def test_each_block_is_scaled_to_448_and_rounded_to_the_nearest(self):
        weight = Array([130, 131], [f32(abs(math.sin(i)) * (1 + i // 9000)) for i in range(17030)])
        write_model({"a.weight": weight, "b.w": counting([2, 2])}, {"model_type": "x"}, "hf")
        results = [
            self.transformed([self.step([128, 128])], "--memory", m) for m in ("8KiB", "8MiB")
        ]
        self.assertEqual(*results)
        bits, inverse = results[0]["a.weight"].values, results[0]["a.weight_scale_inv"]
        self.assertEqual(inverse.shape, [2, 2])
        blocks = [2 * (i // 131 // 128) + i % 131 // 128 for i in range(17030)]
        for block in range(4):
            own = [i for i in range(17030) if blocks[i] == block]
            scale = f32(448 / max(weight.values[i] for i in own))
            self.assertEqual(inverse.values[block], f32(1 / scale))
            for i in own[::7]:
                scaled = f32(weight.values[i] * scale)
                nearest = min(range(127), key=lambda b: (abs(e4m3(b) - scaled), b % 2))  # noqa: B023
                self.assertEqual(bits[i], nearest)
        about = self.config()["quantization_config"]
        self.assertEqual(about["weight_block_size"], [128, 128])
        self.assertEqual(about["modules_to_not_convert"], ["b.w"])

    def test_what_would_be_spoilt_or_misread_is_refused(self):
        for weight, steps, words in [
            (Array([1, 2], [1, math.nan]), [self.step([1, 1])], "holds nan"),
            (Array([1, 2], [-math.inf, 1]), [self.step([1, 1])], "holds inf"),
            (counting([4]), [self.step([1, 1])], "only matrices"),
            (counting([4, 4]), [self.step([2, 2]), self.step([2, 2])], "already"),
            (counting([4, 4]), [self.step([0, 2])], "block"),
            (counting([6, 4]), [self.step([4, 4])], "give a config"),
        ]:
            save(Path("hf/model.safetensors"), {"a.weight": weight})
            self.refuses(["reshard", "hf", "out", "--transform", steps], "'a.weight", words)
