"""Presets and transforms, through the command. Expected cuts are worked out here, by hand."""

import json
import shutil
from pathlib import Path

from testing.checkpoint_files import (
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

ATTENTION = "model.layers.0.self_attn."
MLP = "model.layers.0.mlp."


def rows_of_heads(heads, head_dim=2):
    return [head * head_dim + row for head in heads for row in range(head_dim)]


class ModelTest(CommandTest):
    def cut(self, layout, *options):
        """Also checks that the files merge back, with the manifest and without."""
        self.warnings = self.dtensor(
            "reshard", "hf", "cut", "--to", layout, "--overwrite", *options
        ).stderr
        self.dtensor("reshard", "hf", "whole", "--overwrite", *options)
        self.dtensor("diff", "cut", "whole")
        Path("cut/manifest.json").unlink()
        self.dtensor("diff", "cut", "whole", "--from", layout)
        return load_ranks(Path("cut"))

    def transformed(self, transform, source="hf"):
        ran = self.dtensor(
            "reshard", source, "out.safetensors", "--overwrite", "--transform", transform
        )
        self.warnings = ran.stderr
        return load(Path("out.safetensors"))


class LayoutPresetTest(ModelTest):
    def test_query_heads_stay_with_their_kv_head(self):
        for heads, kv_heads, queries, keys in [
            (4, 2, [[0, 1], [2, 3]], [[0], [1]]),
            (4, 2, [[0], [1], [2], [3]], [[0], [0], [1], [1]]),
            (9, 3, [range(6), [6, 7, 8]], [[0, 1], [2]]),
            (9, 3, [[0, 1, 2], [3, 4, 5], [6, 7, 8], []], [[0], [1], [2], []]),
            (9, 3, [[0, 1], [2], [3, 4], [5], [6, 7], [8]], [[0], [0], [1], [1], [2], [2]]),
            (2, 1, [[0], [1], [], []], [[0], [0], [0], [0]]),
        ]:
            with self.subTest(heads=heads, ranks=len(queries)):
                whole = write_model(*llama(heads, kv_heads))
                ranks = self.cut(f"tp={len(queries)}:llama")
                for held, query, key in zip(ranks, queries, keys, strict=True):
                    for name, dim, own in [
                        ("q", 0, query),
                        ("k", 0, key),
                        ("v", 0, key),
                        ("o", 1, query),
                    ]:
                        name = f"{ATTENTION}{name}_proj.weight"
                        self.assertEqual(held[name], whole[name].take(dim, rows_of_heads(own)))
                sizes = {len(query) for query in queries}
                self.assertEqual("empty share" in self.warnings, 0 in sizes)
                self.assertEqual("share" in self.warnings, len(sizes) > 1)

    def test_fused_weights_are_cut_by_section(self):
        whole = write_model(*llama())
        for rank, held in enumerate(self.cut("tp=4:llama", "--transform", "fuse")):
            q, k, v = (whole[f"{ATTENTION}{name}_proj.weight"] for name in "qkv")
            own, shared = rows_of_heads([rank]), rows_of_heads([rank // 2])
            expected = stack_rows(q.take(0, own), k.take(0, shared), v.take(0, shared))
            self.assertEqual(held[ATTENTION + "qkv_proj.weight"], expected)
            gate, up = (
                whole[f"{MLP}{name}_proj.weight"].rows(3 * rank, 3 * rank + 3)
                for name in ("gate", "up")
            )
            self.assertEqual(held[MLP + "gate_up_proj.weight"], stack_rows(gate, up))
        self.assertEqual(self.transformed("unfuse", "whole"), whole)

    def test_fused_groups_that_ranks_cannot_share_equally_stay_whole(self):
        write_model(*llama(9, 3))
        ranks = self.cut("tp=6:llama", "--transform", "fuse")
        self.assertEqual(
            [held[ATTENTION + "qkv_proj.weight"].shape[0] for held in ranks], [10] * 3 + [0] * 3
        )
        self.assertEqual(
            [held[ATTENTION + "o_proj.weight"].shape[1] for held in ranks], [6] * 3 + [0] * 3
        )
        self.assertIn("unfuse them", self.warnings)

    def test_tp_cuts_before_fsdp_and_the_other_axes_replicate(self):
        whole = write_model(*llama())
        ranks = self.cut("dp=2,fsdp=3,TP=2,cp=1:llama", "--hard-links")
        for rank, held in enumerate(ranks):
            fsdp, tp = rank // 2 % 3, rank % 2
            start = 6 * tp + 2 * fsdp
            self.assertEqual(
                held[MLP + "up_proj.weight"], whole[MLP + "up_proj.weight"].rows(start, start + 2)
            )
            down = whole[MLP + "down_proj.weight"].take(1, range(6 * tp, 6 * tp + 6))
            self.assertEqual(held[MLP + "down_proj.weight"], down.rows(2 * fsdp, 2 * fsdp + 2))
        self.assertTrue(Path("cut/rank-00001.safetensors").samefile("cut/rank-00007.safetensors"))

    def test_stages_take_ranges_of_layers_and_a_tied_embedding_goes_to_both_ends(self):
        for is_tied in (False, True):
            arrays, config = llama(layers=11)
            if is_tied:
                del arrays["lm_head.weight"]
            write_model(arrays, config)
            ranks = self.cut("pp=3,tp=2:llama")
            for rank, held in enumerate(ranks):
                layers = {int(name.split(".")[2]) for name in held if ".layers." in name}
                self.assertEqual(layers, set([range(4), range(4, 8), range(8, 11)][rank // 2]))
                self.assertEqual("model.norm.weight" in held, rank >= 4)
                self.assertEqual(
                    "model.embed_tokens.weight" in held, rank < 2 or (is_tied and rank >= 4)
                )
        for rank in (4, 5):
            Path(f"cut/rank-0000{rank}.safetensors").unlink()
        self.refuses(["reshard", "cut", "out", "--from", "pp=2,tp=2:llama"], "layers")
        Path("cut/rank-00001.safetensors").unlink()
        self.refuses(["reshard", "cut", "out"], "rank-00001.safetensors' is missing")
        self.refuses(["reshard", "hf", "out", "--to", "pp=12:llama"], "11 layers can't fill 12")

    def test_gpt2_is_cut_as_in_by_out(self):
        shapes = {
            "wte.weight": [5, 4],
            "wpe.weight": [3, 4],
            "ln_f.bias": [4],
            "h.0.attn.bias": [1, 1, 3, 3],
        }
        for name, shape in {
            "attn.c_attn": [4, 12],
            "attn.c_proj": [4, 4],
            "mlp.c_fc": [4, 16],
            "mlp.c_proj": [16, 4],
        }.items():
            shapes |= {f"h.0.{name}.weight": shape, f"h.0.{name}.bias": shape[1:]}
        whole = write_model(
            numbered(shapes), {"model_type": "gpt2", "n_embd": 4, "n_head": 2, "n_inner": None}
        )
        second = self.cut("tp=2:gpt2")[1]
        cuts = {
            "wte.weight": (0, [3, 4]),
            "h.0.attn.c_attn.weight": (1, [2, 3, 6, 7, 10, 11]),
            "h.0.attn.c_attn.bias": (0, [2, 3, 6, 7, 10, 11]),
            "h.0.attn.c_proj.weight": (0, [2, 3]),
            "h.0.mlp.c_fc.weight": (1, range(8, 16)),
            "h.0.mlp.c_fc.bias": (0, range(8, 16)),
            "h.0.mlp.c_proj.weight": (0, range(8, 16)),
        }
        self.assertEqual(
            second, whole | {name: whole[name].take(*cut) for name, cut in cuts.items()}
        )
        self.cut("fsdp=3,tp=2:gpt2")

    def test_what_a_preset_does_not_know_is_an_error(self):
        arrays, config = llama()
        write_model(arrays, config)
        for layout, phrase in [
            ("sp=2:llama", "axis 'sp'"),
            ("tp=2:fsdp", "axis 'tp'"),
            ("tp=2:gpt2", "model type 'llama'"),
            ("tp=2:lama", "fsdp, gpt2, llama"),
        ]:
            self.refuses(["reshard", "hf", "out", "--to", layout], phrase)
        command = ["reshard", "hf", "out", "--to", "tp=2:llama"]
        self.refuses([*command, "--config", "none"], "heads", "--config")
        for name in ["model.layers.0.mamba.norm.weight", MLP + "up_proj.weight.other", "alpha"]:
            write_model(arrays | {name: counting([6])}, config)
            self.refuses(command, name, "no rule")
        write_model(arrays, config | {"num_key_value_heads": 4})
        self.refuses(command, "k_proj", "4x6", "8x6")

    def test_old_rotary_buffers_are_replicated(self):
        arrays, config = llama()
        names = [f"model.layers.0.self_attn.rotary_emb.{kind}_cached" for kind in ("cos", "sin")]
        whole = write_model(arrays | {name: counting([1, 1, 4, 2]) for name in names}, config)
        self.dtensor("reshard", "hf", "out", "--to", "fsdp=2,tp=2:llama")
        for rank in range(4):
            held = load(Path(f"out/rank-{rank:05}.safetensors"))
            self.assertEqual([held[name] for name in names], [whole[name] for name in names])

    def test_a_printed_preset_can_be_edited_and_used(self):
        arrays, config = llama()
        whole = write_model(arrays | {"extra": counting([2, 4])}, config | {"model_type": "mine"})
        preset = json.loads(self.dtensor("preset", "llama").stdout)
        preset["model_types"] = ["mine"]
        preset["tensors"].append({"match": "extra", "tp": {"shard": 1}, "pp": "last"})
        Path("mine.json").write_text(json.dumps(preset))
        self.assertEqual(self.cut("tp=2:mine.json")[1]["extra"], whole["extra"].take(1, [2, 3]))
        Path("fuse.json").write_text(self.dtensor("preset", "fuse").stdout)
        self.assertEqual(self.transformed("fuse.json"), self.transformed("fuse"))

    def test_merged_shapes_are_checked_against_the_config(self):
        write_model(*llama())
        self.cut("tp=2:llama")
        wrong = ["reshard", "cut", "out", "--from", "tp=2:S(0)"]
        self.refuses(wrong, "config", "input_layernorm", "its shape is 12")
        self.assertIn("unchecked", self.dtensor(*wrong, "--config", "none").stderr)

    def test_a_stray_tensor_in_bare_files_can_be_dropped(self):
        whole = write_model(*llama())
        for rank, held in enumerate(self.cut("tp=2:llama")):
            save(Path(f"cut/rank-0000{rank}.safetensors"), held | {"rng": counting([3 + rank])})
        command = ["reshard", "cut", "out.safetensors", "--from", "tp=2:llama"]
        self.refuses(command, "'rng'", "no rule")
        self.dtensor(*command, "--transform", [{"drop": "rng"}])
        self.assertEqual(load(Path("out.safetensors")), whole)

    def test_what_would_be_cut_or_fused_wrongly_is_refused(self):
        arrays, config = llama(ffn=6)
        write_model(arrays, config)
        self.dtensor("reshard", "hf", "ranks", "--to", "tp=2:llama")
        self.refuses(
            ["reshard", "ranks", "out", "--format", "ranks", "--transform", "fuse"], "--to"
        )
        write_model(arrays | {f"state.{MLP}up_proj.weight.exp_avg_sq_col": counting([6])}, config)
        self.refuses(["reshard", "hf", "out", "--to", "tp=2:llama"], "exp_avg_sq_col")
        write_model({f"{ATTENTION}{name}_proj.qweight": counting([2, 2]) for name in "qkv"}, {})
        self.refuses(["reshard", "hf", "out", "--transform", "fuse"], "qweight")

    def test_optimiser_state_follows_its_parameter(self):
        arrays, config = llama()
        name = MLP + "down_proj.weight"
        state = {
            f"optimizer.state.{name}.exp_avg": counting([6, 12], 7),
            f"optimizer.state.{name.removeprefix('model.')}.exp_avg_sq": counting([6, 12], 8),
            f"exp_avg.{name}": counting([6, 12], 9),
            f"optimizer.state.{name}.col_var": counting([1, 12]),
        }
        scalars = {f"optimizer.state.{name}.step": counting([], 5), "optimizer.lr": counting([])}
        scalars["optimizer.random_stream"] = counting([2], 1, "I64")
        write_model(arrays | state | scalars, config)
        rules = {
            "mesh": "tp=2",
            "placements": ["R"],
            "tensors": [{"match": name, "placements": ["S(1)"]}],
        }
        for layout in ("tp=2:llama", rules):
            second = self.cut(layout)[1]
            for key, array in state.items():
                self.assertEqual(second[key], array.take(1, range(6, 12)), key)
            self.assertEqual({key: second[key] for key in scalars}, scalars)


class ScalesTest(ModelTest):
    def setUp(self):
        super().setUp()
        self.whole = {}
        for name, rows in [("a", 256), ("b", 300)]:
            self.whole |= {
                f"{name}.weight": counting([rows, 130], rows, "F8_E4M3"),
                f"{name}.weight_scale_inv": counting([-(-rows // 128), 2], rows),
            }
        write_model(self.whole, {})

    def test_scales_are_cut_with_their_weight(self):
        for dim, length, count in [(0, 300, 3), (1, 130, 2)]:
            second = self.cut({"mesh": "tp=2", "placements": [{"shard": dim, "unit": 128}]})[1]
            weight, scales = self.whole["b.weight"], self.whole["b.weight_scale_inv"]
            self.assertEqual(second["b.weight"], weight.take(dim, range(128 * (count - 1), length)))
            self.assertEqual(second["b.weight_scale_inv"], scales.take(dim, [count - 1]))
        self.assertEqual(
            [held["b.weight"].shape[0] for held in self.cut("fsdp=4:fsdp")], [128, 128, 44, 0]
        )

    def test_a_cut_inside_a_block_is_refused_by_name(self):
        self.refuses(
            ["reshard", "hf", "out", "--to", "tp=2:S(0)"],
            "'b.weight'",
            "cut at 150",
            "block of 128",
        )
        self.refuses(
            ["reshard", "hf", "out", "--to", {"flat": {"ranks": [0, 1]}}], "'a.weight'", "block"
        )

    def test_row_and_tensor_scales_follow_any_cut(self):
        weight = counting([6, 4], 0, "F8_E4M3")
        write_model(
            {
                "r.weight": weight,
                "r.weight_scale": counting([6, 1]),
                "t.weight": weight,
                "t.weight_scale": counting([1], 9),
            },
            {},
        )
        last = self.cut("a=2,b=2:S(0),S(1)")[3]
        self.assertEqual(
            (last["r.weight_scale"].values, last["t.weight_scale"].values), ([3, 4, 5], [9])
        )

    def test_transforms_move_scales_too(self):
        fuse = {"fuse": ["a.weight", "b.weight"], "into": "c.weight"}
        fused = self.transformed([fuse])
        self.assertEqual(
            fused["c.weight_scale_inv"],
            stack_rows(self.whole["a.weight_scale_inv"], self.whole["b.weight_scale_inv"]),
        )
        unfuse = {"unfuse": "c.{s}", "into": ["a.{s}", "b.{s}"], "sizes": [256, 300]}
        self.assertEqual(self.transformed([fuse, unfuse]), self.whole)
        trimmed = self.transformed(
            [
                {"trim": "b.*", "size": 129},
                {"rename": "b.weight", "to": "d.weight"},
                {"drop": "a.weight"},
            ]
        )
        self.assertEqual(
            {name: array.shape for name, array in trimmed.items()},
            {"d.weight": [129, 130], "d.weight_scale_inv": [2, 2]},
        )
        for steps in (
            [{"fuse": ["b.{s}", "a.{s}"], "into": "c.{s}"}],
            [fuse, unfuse | {"sizes": [200, 356]}],
            [{"rope": "a.weight", "head_dim": 256, "to": "halves"}],
        ):
            self.refuses(["reshard", "hf", "out", "--transform", steps], "weight_scale_inv", "128")

    def test_tensor_scales_fuse_only_if_they_are_equal(self):
        weights = {f"{name}.weight": counting([2, 2], 0, "F8_E4M3") for name in "ab"}
        weights |= {f"{name}.input_scale": counting([1], 3) for name in "ab"}
        fuse = [{"fuse": ["a.{s}", "b.{s}"], "into": "c.{s}"}]
        write_model(
            weights | {"a.weight_scale": counting([1], 3), "b.weight_scale": counting([1], 3)}, {}
        )
        for name in ("c.weight_scale", "c.input_scale"):
            self.assertEqual(self.transformed(fuse)[name], counting([1], 3))
        write_model(
            weights | {"a.weight_scale": counting([1], 3), "b.weight_scale": counting([1], 4)}, {}
        )
        self.refuses(["reshard", "hf", "out", "--transform", fuse], "a.weight_scale", "differs")


class TransformTest(ModelTest):
    def test_a_padded_vocabulary_keeps_its_real_rows(self):
        whole = write_model(*llama(vocab=5))["lm_head.weight"]
        pad = [
            {"pad": pattern, "dim": 0, "multiple": 4}
            for pattern in ("*.embed_tokens.weight", "lm_head.*")
        ]
        ranks = self.cut("tp=4:llama", "--transform", pad)
        self.assertEqual(
            ranks[2]["lm_head.weight"], stack_rows(whole.rows(4, 5), Array([1, 6], [0] * 6))
        )
        self.assertEqual(
            self.transformed([{"trim": "lm_head.*", "size": "vocab"}], "whole")["lm_head.weight"],
            whole,
        )

    def test_rope_reorders_each_head(self):
        whole = write_model({"q": counting([12, 3]), "bias": counting([6])}, {})
        for order, rows in [("halves", [0, 2, 4, 1, 3, 5]), ("pairs", [0, 3, 1, 4, 2, 5])]:
            steps = [{"rope": "*", "head_dim": 6, "to": order}]
            for memory in ("256MiB", "200", "40"):
                self.dtensor(
                    "reshard",
                    "hf",
                    "out.safetensors",
                    "--overwrite",
                    "--transform",
                    steps,
                    "--memory",
                    memory,
                )
                expected = {
                    "q": whole["q"].take(0, rows + [6 + row for row in rows]),
                    "bias": whole["bias"].take(0, rows),
                }
                self.assertEqual(load(Path("out.safetensors")), expected)

    def test_rope_takes_optimiser_state_along(self):
        shapes = {"exp_avg": [4, 4], "row_var": [4, 1], "exp_avg_sq_row": [4]}
        moved = {f"state.q.weight.{name}": counting(shape) for name, shape in shapes.items()}
        moved["q.weight"] = counting([4, 4])
        kept = {"state.q.weight.col_var": counting([1, 4]), "state.q.weight.sq_col": counting([4])}
        write_model(moved | kept, {})
        found = self.transformed([{"rope": "q.weight", "head_dim": 4, "to": "halves"}])
        self.assertEqual(
            found, kept | {name: array.take(0, [0, 2, 1, 3]) for name, array in moved.items()}
        )

    def test_casts_round_to_even_and_a_pattern_spares_integers(self):
        write_model(
            {
                "w": Array([4], [1.0, 1.00390625, 1.01171875, -2.5]),
                "step": counting([2], 1001, "I64"),
            },
            {},
        )
        cast = self.transformed([{"cast": "*", "to": "bf16"}])
        self.assertEqual(cast["w"], Array([4], [0x3F80, 0x3F80, 0x3F82, 0xC020], "BF16"))
        self.assertEqual(cast["step"].dtype, "I64")
        self.assertIn("'step'", self.warnings)
        self.assertEqual(
            self.transformed([{"cast": "step", "to": "f16"}])["step"],
            Array([2], [1001, 1002], "F16"),
        )

    def test_meta_and_torchtitan_become_hugging_face(self):
        whole, config = llama(heads=2, kv_heads=2, head_dim=4, hidden=8)
        meta = {meta_name(name): array for name, array in whole.items()}
        for name in ("layers.0.attention.wq.weight", "layers.0.attention.wk.weight"):
            meta[name] = meta[name].take(0, [0, 2, 1, 3, 4, 6, 5, 7])
        params = {"dim": 8, "n_heads": 2, "n_layers": 1, "vocab_size": -1, "norm_eps": 1e-6}
        write_model(meta | {"rope.freqs": counting([2])}, params, name="params.json")
        # Llama 2 cuts its embedding by columns.
        for rank, held in enumerate(self.cut("tp=2:llama")):
            held["tok_embeddings.weight"] = meta["tok_embeddings.weight"].take(
                1, range(4 * rank, 4 * rank + 4)
            )
            save(Path(f"meta/consolidated.0{rank}.safetensors"), held)
        shutil.copy("hf/params.json", "meta")
        self.dtensor("reshard", "meta", "out", "--from", "tp=2:llama", "--transform", "meta-to-hf")
        self.assertEqual(load(Path("out/model.safetensors")), whole)
        one_rank = ["reshard", "meta/consolidated.00.safetensors", "half"]
        self.refuses([*one_rank, "--transform", "meta-to-hf"], "its shape is")
        made = json.loads(Path("out/config.json").read_text())
        self.assertEqual(made, made | config | {"rms_norm_eps": 1e-6, "tie_word_embeddings": False})

        titan = {f"model.{name}": array for name, array in meta.items()}
        write_model(titan | {"optimizer.state.step": counting([])}, params, "titan", "params.json")
        self.assertEqual(self.transformed("torchtitan-to-hf", "titan"), whole)
        self.refuses(["reshard", "out", "again", "--transform", "meta-to-hf"], "matches no tensor")
        write_model(
            meta | {"layers.0.attention.q_norm.weight": counting([4])}, params, name="params.json"
        )
        self.refuses(["reshard", "hf", "again", "--transform", "meta-to-hf"], "q_norm")

    def test_plans_and_manifests_record_transforms(self):
        write_model(*llama())
        options = ["--to", "tp=2:llama", "--transform", "fuse", "--transform", "unfuse"]
        Path("plan.json").write_text(
            self.dtensor("plan", "--tensors", "hf", "--json", *options).stdout
        )
        self.dtensor("reshard", "hf", "direct", *options)
        self.dtensor("reshard", "hf", "planned", "--plan", "plan.json")
        self.dtensor("run", "--tensors", "hf", "--plan", "plan.json", "--repeat", 1)
        manifest = json.loads(Path("direct/manifest.json").read_text())
        self.assertEqual(json.loads(Path("planned/manifest.json").read_text()), manifest)
        self.assertEqual(
            json.loads(Path("plan.json").read_text())["transforms"], manifest["transforms"]
        )
        self.assertEqual(
            [step.get("sizes") for step in manifest["transforms"]], [None, None, [8, 4, 4], None]
        )

    def test_bad_transforms_are_named(self):
        write_model({"a.x": counting([4, 2]), "b.x": counting([4, 3]), "b.y": counting([4])}, {})
        for steps, phrase in [
            ("fuze", "meta-to-hf"),
            ([{"rename": "{p}.x", "to": "x"}], "two tensors have the name 'x'"),
            ([{"rename": "{p}.x", "to": "{q}"}], "{q}"),
            ([{"rename": "{p.x", "to": "x"}], "braces"),
            ([{"renam": "a", "to": "b"}], "unknown step 'renam'"),
            ([{"pad": "a.x", "multiples": 2}], "did you mean 'multiple'"),
            ([{"pad": "a.x", "multiple": 0}], "multiple is 0"),
            ([{"pad": "a.x", "multiple": 2**62}], "overflow"),
            ([{"trim": "a.x", "size": 5}], "only 4"),
            ([{"trim": "a.x", "dim": 2, "size": 1}], "dim 2"),
            ([{"fuse": ["a.x", "b.x"], "into": "c"}], "f32[4x3]"),
            ([{"fuse": ["a.{s}", "b.{s}"], "into": "c.{s}", "dim": 1}], "'b.y'"),
            ([{"unfuse": "a.x", "into": ["p", "q"], "sizes": [1, 2]}], "add up"),
            ([{"rope": "a.x", "head_dim": 8, "to": "halves"}], "whole heads"),
            ([{"rope": "a.x", "head_dim": "2 +", "to": "halves"}], "not a size"),
            ([{"cast": "a.x", "to": "f12"}], "f12"),
            ([{"drop": "a.x"}, {"drop": "c.*"}], "'c.*' matches no tensor"),
            ([{"rename": "c", "to": "d"}], "optional"),
            ([{"drop": "*"}], "no tensors"),
            ([{"unfuse": "a.x", "into": ["p", "q"], "groups": 0}], "groups is 0"),
            ([{"unfuse": "a.x", "into": ["p", "q"], "groups": 3}], "3 equal groups"),
        ]:
            self.refuses(["reshard", "hf", "out", "--transform", steps], phrase)
        self.assertEqual(len(self.transformed([{"drop": "c.*", "optional": True}])), 3)
