"""What trainers save is read as it was meant, and a part of it never passes for the whole."""

import json
import os
import shutil
import struct
from pathlib import Path

from testing.checkpoint_files import GOLDEN, Array, CommandTest, counting, load, numbered, save
from testing.tiny_models import llama, meta_name, write_model

FILES = GOLDEN / "trainer_files"


def copy(source, name):
    return Path(shutil.copytree(source, name, copy_function=shutil.copyfile))


def save_shards(arrays, ranks):
    """As PyTorch's HuggingFaceStorageWriter saves FSDP2's shards."""
    for rank in range(ranks):
        held, info = {}, {}
        for name, array in arrays.items():
            rows = array.shape[0] // ranks
            held[name] = array.rows(rank * rows, (rank + 1) * rows)
            info[name] = {"saved_offsets": [rank * rows] + [0] * (len(array.shape) - 1)}
        path = Path(f"shards/shard-0000{rank + 1}-model-00001-of-00001.safetensors")
        save(path, held, {"DCP_SHARDING_INFO": json.dumps(info)})
    return sorted(Path("shards").iterdir())


class SavedLayoutTest(CommandTest):
    def test_dtensors_and_sharded_tensors_need_no_layout(self):
        for name in ("dtensors", "sharded_tensors"):
            ran = self.dtensor("reshard", FILES / name, f"{name}.safetensors", "--memory", 40)
            self.assertEqual(ran.stderr, "")
            self.assertEqual(load(Path(f"{name}.safetensors")), load(FILES / f"{name}.safetensors"))
            self.dtensor("run", "--tensors", FILES / name, "--to", "a=2:S(0)", "--repeat", 1)

    def test_the_files_say_where_their_shards_go_whatever_they_are_called(self):
        Path("swapped").mkdir()
        for rank, name in enumerate(["1_1", "0_0", "1_0", "0_1"]):
            shutil.copyfile(FILES / f"dtensors/rank_{rank}.pt", f"swapped/part_{name}.pt")
        self.dtensor("diff", "swapped", FILES / "dtensors.safetensors")

    def test_any_missing_file_is_noticed(self):
        for name in ("dtensors", "sharded_tensors"):
            for rank in range(4):
                folder = copy(FILES / name, f"{name}{rank}")
                (folder / f"rank_{rank}.pt").unlink()
                self.refuses(["reshard", folder, "out"], "missing")
                self.refuses(["reshard", folder, "out", "--partial"], "missing")
        self.refuses(["reshard", FILES / "partial.pt", "out"], "Partial")

    def test_a_layout_that_contradicts_the_files_is_refused(self):
        for layout in ("dp=2,tp=2:S(0),S(0)", "a=4:S(0)"):
            self.refuses(["reshard", FILES / "dtensors", "out", "--from", layout], "--from")
        self.refuses(["reshard", FILES / "sharded_tensors", "out", "--from", "a=4:S(1)"], "--from")
        save(Path("in.safetensors"), numbered({"w": [4, 4]}))
        for kind in ("ranks", "dcp"):
            self.dtensor("reshard", "in.safetensors", kind, "--to", "a=2:S(0)", "--format", kind)
            self.assertEqual(self.dtensor("verify", kind, "--from", "b=2:S(0)").stderr, "")
            for layout in ("a=2:S(1)", "a=4:S(0)", "a=2:R"):
                self.refuses(["reshard", kind, "out", "--from", layout], "'w'", "was saved")
        self.refuses(["reshard", "ranks", "out", "--from", "a=2@[1,0]:S(0)"], "was saved")

    def test_stages_may_each_number_their_layers_from_0_and_share_them_in_any_way(self):
        whole, config = llama(layers=5)
        for cuts in ([0, 2, 4, 5], [0, 1, 4, 5]):
            for is_local in (True, False):
                stages = [{}, {}, {}]
                for name, array in whole.items():
                    words = name.split(".")
                    stage = 0 if "embed" in name else 2
                    if words[1] == "layers":
                        stage = sum(int(words[2]) >= cut for cut in cuts) - 1
                        words[2] = str(int(words[2]) - is_local * cuts[stage])
                    stages[stage][".".join(words)] = array
                for stage, held in enumerate(stages):
                    save(Path(f"job/stage_{stage}.safetensors"), held)
                Path("job/config.json").write_text(json.dumps(config))
                self.dtensor("reshard", "job", "out", "--from", "pp=3:llama", "--overwrite")
                self.assertEqual(load(Path("out/model.safetensors")), whole)

    def test_saved_dtensors_tell_of_their_pipeline_stages(self):
        expected = {f"layers.{i}.ffn_norm.weight": counting([4], 4 * i) for i in range(2)}
        for name, options in [("stages", []), ("stages_from_0", ["--from", "pp=2,fsdp=2:llama"])]:
            self.dtensor("reshard", FILES / name, f"{name}.safetensors", *options)
            self.assertEqual(load(Path(f"{name}.safetensors")), expected)
        self.refuses(["reshard", FILES / "stages_from_0", "out", "--first-replica"], "a pp axis")
        folder = copy(FILES / "stages", "first")
        for rank in (2, 3):
            (folder / f"rank_{rank}.pt").unlink()
        self.refuses(["reshard", folder, "out"], "stage 1 are missing")

    def test_drifted_replicas_say_by_how_much_and_one_can_be_taken(self):
        for rank, last in enumerate([3, 3.25]):
            save(Path(f"job/rank_{rank}.safetensors"), {"w": Array([3], [1, 2, last])})
        command = ["reshard", "job", "out.safetensors", "--from", "a=2:R"]
        self.refuses(command, "'w'", "1 of the 3", "by up to 0.25", "--first-replica")
        self.assertEqual(self.dtensor(*command, "--first-replica").stderr, "")
        self.assertEqual(load(Path("out.safetensors"))["w"].values, [1, 2, 3])


class OrdinaryFilesTest(CommandTest):
    def test_pickles_of_every_kind(self):
        for name, expected in [
            *[(f"numpy_{protocol}.pt", "numpy") for protocol in (2, 4, 5)],
            ("lightning.ckpt", "lightning"),
            ("protocol_1.pt", "lightning"),
            ("protocol_1_old.pt", "lightning"),
            ("fp4.pt", "fp4"),
        ]:
            self.dtensor("reshard", FILES / name, "out", "--overwrite", "--to", "a=2:S(-1)")
            self.dtensor("diff", "out", FILES / f"{expected}.safetensors")

    def test_diff_compares_other_entries_by_value_across_formats(self):
        for name in ("protocol_1.pt", "protocol_1_old.pt"):
            self.dtensor("diff", FILES / name, FILES / "protocol_2.pt")
        ran = self.dtensor("diff", FILES / "protocol_1.pt", FILES / "other_lr.pt", status=1)
        self.assertRegex(ran.stdout, r"1 entry\n +hyper_parameters.lr +0.1 against 0.25")
        ran = self.dtensor("diff", FILES / "lightning.ckpt", FILES / "protocol_2.pt", status=1)
        self.assertRegex(ran.stdout, r"1 entry\n +hyper_parameters.net +only in the first")

    def test_a_compressed_dcp_is_read_and_checked(self):
        self.dtensor("diff", FILES / "zstd", FILES / "zstd.pt")
        self.dtensor("run", "--tensors", FILES / "zstd", "--to", "a=3:S(0)", "--repeat", 2)
        self.dtensor("reshard", FILES / "zstd", "plain", "--format", "dcp", "--memory", 8)
        self.dtensor("diff", "plain", FILES / "zstd.pt")
        data = copy(FILES / "zstd", "damaged") / "__1_0.distcp"
        intact = data.read_bytes()
        outcomes = set()
        for at in range(0, len(intact), len(intact) // 12):
            data.write_bytes(intact[:at] + bytes([intact[at] ^ 4]) + intact[at + 1 :])
            outcomes.add(self.dtensor("diff", "damaged", "plain", status=None).returncode)
        self.assertLessEqual(outcomes, {0, 2}, "damage is refused or harmless")
        self.assertIn(2, outcomes)

    def test_complex128_is_carried_to_dcp(self):
        self.dtensor("reshard", FILES / "c128.pt", "out", "--format", "dcp", "--to", "a=3:S(1)")
        self.dtensor("diff", "out", FILES / "c128")
        self.refuses(["reshard", "out", "hf"], "'c128'", "--format dcp")

    def test_floats_narrower_than_a_byte_are_cut_between_whole_bytes(self):
        def read(path):
            contents = Path(path).read_bytes()
            start = 8 + int.from_bytes(contents[:8], "little")
            about = json.loads(contents[8:start])["w"]
            return about["dtype"], about["shape"], contents[start:]

        def write(dtype, shape, data):
            header = {"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}
            text = json.dumps(header).encode()
            Path("in.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)

        for dtype, bits in [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6)]:
            data = bytes(range(2 * bits))
            write(dtype, [2, 8], data)
            self.dtensor("reshard", "in.safetensors", "cut", "--to", "a=2:S(1)", "--overwrite")
            right = data[bits // 2 : bits] + data[3 * bits // 2 :]
            self.assertEqual(read("cut/rank-00001.safetensors"), (dtype, [2, 4], right))
            self.dtensor("reshard", "cut", "out.safetensors", "--overwrite")
            self.assertEqual(read("out.safetensors"), (dtype, [2, 8], data))
        write("F4", [2, 3], bytes(3))
        self.refuses(["reshard", "in.safetensors", "out"], "inside a byte")

    def test_a_folder_stands_for_its_config(self):
        write_model(*llama())
        shutil.copy("hf/model.safetensors", "in.safetensors")
        self.dtensor("reshard", "in.safetensors", "out", "--to", "tp=2:llama", "--config", "hf")
        self.assertEqual(Path("out/config.json").read_text(), Path("hf/config.json").read_text())
        self.refuses(["reshard", "in.safetensors", "more", "--config", "."], "no config.json")


class WholenessTest(CommandTest):
    def check_is_a_part(self, source, *phrases):
        self.refuses(["reshard", source, "out"], *phrases)
        self.refuses(["verify", source], *phrases, status=1)

    def test_every_tensor_that_the_model_needs_is_missed_by_name(self):
        arrays, config = llama(layers=2)
        config |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
        for layer in range(2):
            for name, rows in [("q", 8), ("k", 4), ("v", 4)]:
                arrays[f"model.layers.{layer}.self_attn.{name}_proj.bias"] = counting([rows])
        for lost in [name for name in arrays if ".0." not in name]:
            write_model({k: v for k, v in arrays.items() if k != lost}, config)
            self.refuses(["verify", "hf"], repr(lost), status=1)
        write_model({k: v for k, v in arrays.items() if "up_proj" not in k}, config)
        self.check_is_a_part("hf", "'model.layers.0.mlp.up_proj.weight'")
        sinks = {"model.layers.0.self_attn.sinks": counting([4])}
        write_model({k: v for k, v in arrays.items() if "up_proj" not in k} | sinks, config)
        self.check_is_a_part("hf", "'model.layers.0.mlp.up_proj.weight'")
        write_model({k: v for k, v in arrays.items() if ".0." not in k}, config)
        self.check_is_a_part("hf/model.safetensors", "'model.layers.0' is missing")
        self.assertIn("missing", self.dtensor("inspect", "hf").stderr)
        self.assertEqual(self.dtensor("reshard", "hf", "out", "--partial").stderr, "")

    def test_whole_models_of_other_kinds_still_open(self):
        arrays, config = llama()
        headless = {k: v for k, v in arrays.items() if "lm_head" not in k}
        causal = config | {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
        packed = {k.replace("proj.weight", "proj.qweight"): v for k, v in arrays.items()}
        for held, about in [
            (headless, causal | {"tie_word_embeddings": True}),
            (headless, causal | {"architectures": ["LlamaModel"]}),
            (
                {k: v for k, v in arrays.items() if "embed" not in k},
                causal | {"tie_word_embeddings": True},
            ),
            ({f"module.{meta_name(k)}": v for k, v in arrays.items()}, causal),
            ({k.replace("mlp.", "ffn."): v for k, v in arrays.items()}, causal),
            (packed, causal),
            ({k.removeprefix("model."): v for k, v in headless.items()}, causal),
            (arrays, causal | {"model_type": "mistral", "attention_bias": True, "mlp_bias": True}),
            (arrays | numbered({"vision_tower.layers.0.self_attn.q_proj.weight": [3, 3]}), causal),
            (arrays | {"model.layers.0.mlp.up_proj.weight": counting([36, 1], 0, "U8")}, causal),
            (numbered({"model.layers.0.self_attn.q_proj.lora_A.weight": [2, 6]}), causal),
        ]:
            write_model(held, about)
            self.assertEqual(self.dtensor("verify", "hf").stderr, "")

    def test_a_model_that_no_preset_knows_needs_its_layers(self):
        config = {"model_type": "bert", "num_hidden_layers": 3}
        arrays = numbered({f"encoder.layer.{i}.dense.weight": [2, 2] for i in range(3)})
        write_model(arrays, config)
        self.dtensor("verify", "hf")
        for lost in arrays:
            write_model({k: v for k, v in arrays.items() if k != lost}, config)
            self.check_is_a_part("hf", repr(lost.removesuffix(".dense.weight")))
        write_model(arrays, config | {"num_hidden_layers": 6, "num_layers": 3})
        self.dtensor("verify", "hf")
        halves = numbered({"model.encoder.layers.0.w": [2], "model.decoder.layers.0.w": [2]})
        write_model(halves, {"model_type": "bart", "encoder_layers": 1, "decoder_layers": 2})
        self.check_is_a_part("hf", "'model.decoder.layers.1'")

    def test_a_named_file_is_held_to_the_config_unless_that_is_another_files(self):
        arrays, config = llama(layers=2)
        write_model(arrays, config)
        save(Path("hf/stage_0.safetensors"), {k: v for k, v in arrays.items() if ".1." not in k})
        self.assertIn("missing", self.dtensor("verify", "hf/stage_0.safetensors").stderr)
        self.dtensor("reshard", "hf", "less", "--transform", [{"drop": "*.layers.1.*"}])
        self.dtensor("verify", "less/model.safetensors")
        os.remove("hf/model.safetensors")
        self.check_is_a_part("hf/stage_0.safetensors", "'model.layers.1' is missing")

    def test_shards_without_their_last_files_disagree_on_the_hidden_size(self):
        arrays, _ = llama(hidden=8)
        files = save_shards(arrays, 4)
        self.dtensor("reshard", "shards", "whole.safetensors")
        self.assertEqual(load(Path("whole.safetensors")), arrays)
        self.check_is_a_part(files[0], "missing")
        for file in reversed(files[1:]):
            file.unlink()
            self.check_is_a_part("shards", "hidden size", "missing")
        arrays["score.weight"] = counting([2, 8])
        save(Path("one.safetensors"), {k: v.rows(0, v.shape[0] // 2) for k, v in arrays.items()})
        self.check_is_a_part("one.safetensors", "hidden size")

    def test_models_that_use_a_presets_names_otherwise_open_with_no_config(self):
        nano_gpt = {"wte.weight": [5, 4], "h.0.ln_1.weight": [4], "h.0.mlp.c_fc.weight": [16, 4]}
        two_towers = {
            "text.layers.0.self_attn.q_proj.weight": [4, 4],
            "vision.layers.0.self_attn.q_proj.weight": [6, 6],
        }
        for shapes in (nano_gpt, two_towers):
            save(Path("in.safetensors"), numbered(shapes))
            self.assertEqual(self.dtensor("verify", "in.safetensors").stderr, "")

    def test_names_show_that_there_is_more(self):
        for number, (names, source, phrase) in enumerate(
            [
                (["mp_rank_00/model.pt", "mp_rank_01/model.pt"], "mp_rank_01", "mp_rank_00"),
                (["mp_rank_00/model.pt", "mp_rank_01/model.pt"], "mp_rank_00", "mp_rank_01"),
                (["mp_rank_01/model.pt"], "", "mp_rank_00' is missing"),
                (["mp_rank_00_000/m.pt", "mp_rank_00_001/m.pt"], "mp_rank_00_000", "00_001"),
                (["consolidated.00.pth", "consolidated.01.pth"], "consolidated.00.pth", ".01.pth"),
                (["model_world_size_2_rank_0.pt"], "", "world_size_2_rank_1.pt' is missing"),
                (
                    ["model-00001-of-00002.safetensors"],
                    "model-00001-of-00002.safetensors",
                    "00002-",
                ),
                (["zero_pp_rank_0_mp_rank_00_model_states.pt"], "", "ZeRO"),
            ]
        ):
            for name in names:
                save(Path(f"job{number}", name), {"w": counting([2])})
            self.check_is_a_part(Path(f"job{number}", source), phrase)
        self.refuses(["reshard", "job0", "out"], "--from")
        self.refuses(["reshard", "job5", "out", "--from", "a=1:R"], "missing")
        self.dtensor("reshard", "job0/mp_rank_01", "half", "--partial")
        save(Path("zero3.safetensors"), {"fc.weight": counting([0])})
        self.check_is_a_part("zero3.safetensors", "'fc.weight'", "ZeRO-3")

    def test_a_number_in_a_name_is_not_always_a_part(self):
        for name in ("lora_rank8/model.pt", "lora_rank16/model.pt", "job/mp_rank_00/model.pt"):
            save(Path(name), {"w": counting([2])})
        for source in ("lora_rank8", "job", "job/mp_rank_00"):
            self.assertEqual(self.dtensor("verify", source).stderr, "")
        for name in ("rerank-0.5b", "rerank-1.5b", "bert-consolidated-2024"):
            save(Path(name, "consolidated_5000.safetensors"), {"w": counting([2])})
            self.assertEqual(self.dtensor("verify", name).stderr, "")
        for name in ("low_rank_0", "low_rank_8"):
            write_model({"w": counting([2])}, {}, folder=name)
            self.assertEqual(self.dtensor("verify", name).stderr, "")
        write_model(*llama(), folder="rank_0")
        os.symlink("rank_0", "rank_1")
        self.dtensor("verify", "rank_1")

    def test_a_float8_weight_needs_its_scales(self):
        weight = counting([2, 2], 0, "F8_E4M3")
        held = {"a.weight": weight, "a.weight_scale_inv": counting([1, 1]), "b.weight": weight}
        write_model(held, {"quantization_config": {"quant_method": "fp8"}})
        self.check_is_a_part("hf", "'b.weight_scale_inv'")
        write_model({"a.weight": weight}, {"quantization_config": {"quant_method": "fp8"}})
        self.check_is_a_part("hf", "'a.weight_scale'")
        held = numbered({"a.qweight": [2, 2], "a.scales": [1, 2], "b.qweight": [2, 2]})
        write_model(held, {"quantization_config": {"quant_method": "gptq"}})
        self.check_is_a_part("hf", "'b.scales'")
