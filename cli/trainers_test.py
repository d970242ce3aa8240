"""Checkpoints that DeepSpeed, Megatron-Core and verl save open with no --from."""

import json
import shutil
import struct
from pathlib import Path

from testing.checkpoint_files import GOLDEN, CommandTest, load

SAVED = GOLDEN / "trainer_checkpoints"
HF = SAVED / "qwen3_moe"
WEIGHTS_ALONE = ["--transform", [{"drop": "optimizer.*"}]]
TO_HF = ["--transform", "megatron-to-hf", "--config", HF]


class TrainerTest(CommandTest):
    def copy(self, name):
        shutil.rmtree("run", ignore_errors=True)
        return Path(shutil.copytree(SAVED / name, "run", copy_function=shutil.copyfile))

    def converted(self, source, *options):
        self.dtensor("reshard", source, "out", "--overwrite", *options)
        return load(Path("out/model.safetensors"))

    def files(self):
        return sorted(path.name for path in Path("out").rglob("*") if "index" not in path.name)


class ZeroTest(TrainerTest):
    def test_weights_and_their_state_are_what_deepspeed_holds(self):
        for name in ("zero1", "zero3"):
            held = load(SAVED / f"{name}.safetensors")
            for source, options in [("run", []), ("run/global_step1", ["--memory", "40"])]:
                self.copy(name)
                self.assertEqual(self.converted(source, *options), held)
                self.assertEqual(self.files(), ["config.json", "model.safetensors"])
            # Columns are read from within the flat runs, and the state follows a step.
            steps = ["--to", "tp=2:llama", "--transform", "fuse", "--overwrite"]
            self.dtensor("reshard", "run", "cut", *steps, "--format", "dcp")
            self.assertEqual(self.converted("cut", "--transform", "unfuse"), held)
            entries = json.loads(self.dtensor("inspect", "cut", "--json").stdout)["other_entries"]
            self.assertIn("optimizer.param_groups.0.params", entries)

    def test_a_missing_or_damaged_file_is_named(self):
        step = Path("run/global_step1")
        for gone, phrase in [
            ("zero_pp_rank_2_mp_rank_00_optim_states.pt", "one of 3 ranks"),
            ("zero_pp_rank_1_mp_rank_00_optim_states.pt", "rank_1_mp_rank_00_optim_states.pt"),
            ("zero_pp_rank_2_mp_rank_00_model_states.pt", "frozen weights"),
        ]:
            self.copy("zero3")
            (step / gone).unlink()
            self.refuses(["reshard", "run", "out"], phrase)
        self.copy("zero3")
        weight = load(SAVED / "zero3.safetensors")["lm_head.weight"].values[0]
        file = step / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
        file.write_bytes(file.read_bytes().replace(struct.pack("f", weight), b"flip"))
        self.refuses(["reshard", "run", "out", *WEIGHTS_ALONE], file.name, "damaged")

    def test_latest_is_followed_as_people_save_it(self):
        self.copy("zero1")
        shutil.copytree(SAVED / "zero3/global_step1", "run/global_step20")
        shutil.copyfile(GOLDEN / "trainer_files/protocol_2.pt", "run/rng_state_0.pth")
        Path("run/latest").write_bytes(b"\xef\xbb\xbfglobal_step1\r\n")
        self.assertEqual(self.converted("run"), load(SAVED / "zero1.safetensors"))
        Path("run/rng_state_0.pth").unlink()
        for text in ("global_step7", "..", "../run/global_step1"):
            Path("run/latest").write_text(text)
            self.refuses(["reshard", "run", "new"], "whose folder is missing")
        Path("run/latest").unlink()
        self.refuses(["reshard", "run", "new"], "several checkpoints", "global_step20")
        shutil.rmtree("run/global_step1")
        self.assertEqual(self.converted("run"), load(SAVED / "zero3.safetensors"))

    def test_an_export_beside_latest_is_read_with_a_warning(self):
        shutil.copyfile(SAVED / "zero1.safetensors", self.copy("zero3") / "model.safetensors")
        self.assertIn("run/global_step1", self.dtensor("reshard", "run", "out").stderr)


class MegatronTest(TrainerTest):
    def test_both_kinds_become_the_model(self):
        for name in ("megatron_dist", "megatron_ranks"):
            self.assertEqual(self.converted(SAVED / name, *TO_HF), load(HF / "model.safetensors"))
            self.assertEqual(self.files(), ["config.json", "model.safetensors"])

    def test_the_model_becomes_what_megatron_saves(self):
        self.dtensor("reshard", HF, "ours", "--transform", "hf-to-megatron")
        trims = [{"trim": name, "size": 11} for name in ("embedding.*", "output_layer.*")]
        expected = self.converted(SAVED / "megatron_dist", "--transform", trims)
        for_engine = expected["decoder.layers.mlp.linear_fc1.layer_norm_weight"]
        expected["decoder.layers.pre_mlp_layernorm.weight"] = for_engine
        self.assertEqual(self.converted("ours"), expected)
        self.assertEqual(self.converted("ours", *TO_HF), load(HF / "model.safetensors"))
        self.dtensor("reshard", HF, "summed", "--to", "tp=2:auto")
        self.dtensor("reshard", "summed", "again", "--transform", "hf-to-megatron")
        self.assertEqual(self.converted("again"), expected)
        ours, theirs = (
            set(json.loads(self.dtensor("inspect", each, "--json").stdout)["other_entries"])
            for each in ("ours", SAVED / "megatron_dist")
        )
        self.assertLessEqual(theirs, ours)
        self.assertIn("torch_dist", Path("ours/metadata.json").read_text())

    def test_a_missing_rank_or_another_models_config_is_refused(self):
        for gone in ("01_*", "*_001_*", "*_001", "01_001_001"):
            for folder in self.copy("megatron_ranks").glob(f"iter_*/mp_rank_{gone}"):
                shutil.rmtree(folder)
            self.assertNotEqual(
                self.dtensor("reshard", "run", "out", *TO_HF, status=None).returncode, 0
            )
        config = json.loads((HF / "config.json").read_text())
        words = ["reshard", SAVED / "megatron_dist", "out", "--transform", "megatron-to-hf"]
        self.refuses(words, "--config")
        for change, phrase in [
            # These heads have as many rows in all.
            ({"num_attention_heads": 12, "num_key_value_heads": 2}, "num_attention_heads 8"),
            ({"num_hidden_layers": 3}, "num_layers 2"),
            ({"tie_word_embeddings": True}, "ties the head"),
            ({"model_type": "mixtral"}, "q_norm"),
            ({"model_type": "gemma"}, "model type 'gemma'"),
        ]:
            Path("wrong.json").write_text(json.dumps(config | change))
            self.refuses([*words, "--config", "wrong.json"], phrase)


class VerlTest(TrainerTest):
    def test_the_model_its_files_and_its_state(self):
        loader = self.copy("verl") / "global_step_1/data.pt"
        shutil.copyfile(GOLDEN / "trainer_files/protocol_2.pt", loader)
        result = self.converted("run")
        for rank in range(2):
            own = result.pop(f"optimizer.extra_state.rank_{rank}.rng.cpu")
            self.assertEqual(own.values, [rank] * 3)
        self.assertEqual(result, load(SAVED / "verl.safetensors"))
        self.assertEqual(self.files(), ["config.json", "model.safetensors"])

    def test_with_megatron_as_its_trainer(self):
        shutil.copytree(SAVED / "megatron_dist", "run/global_step_5/actor/dist_ckpt")
        Path("run/global_step_5/actor/huggingface").mkdir()
        shutil.copyfile(HF / "config.json", "run/global_step_5/actor/huggingface/config.json")
        self.assertEqual(self.converted("run", *TO_HF[:2]), load(HF / "model.safetensors"))
        self.assertEqual(self.files(), ["config.json", "model.safetensors"])

    def test_the_model_opens_without_a_whole_optimiser(self):
        self.copy("verl")
        Path("run/global_step_1/actor/optim_world_size_2_rank_1.pt").unlink()
        self.refuses(["reshard", "run", "out"], "rank_1.pt' is missing")
        self.assertIn("lm_head.weight", self.converted("run", *WEIGHTS_ALONE))
        self.assertEqual(self.files(), ["config.json", "model.safetensors"])
