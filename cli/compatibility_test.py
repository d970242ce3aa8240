"""Files that a release stored must open in every later one. Add folders; never change one."""

import json
from pathlib import Path

from testing.checkpoint_files import (
    GOLDEN,
    Array,
    CommandTest,
    counting,
    load,
    numbered,
    save,
    stack_rows,
)
from testing.tiny_models import llama, write_model

VERSION_1 = GOLDEN / "version_1"
TENSORS = {
    "embedding": counting([5, 3], 100),
    "flat": counting([3, 4], 200, "I32"),
    "norm": Array([3], [0x3F80, 0x4000, 0x4040], "BF16"),
    "qkv": counting([8, 2], 300),
    "step": counting([], 7, "I64"),
    "tiles": counting([4, 4], 400),
}


class Version1(CommandTest):
    def test_checkpoints_open_whole(self):
        for name in ("ranks", "dcp"):
            self.dtensor("verify", VERSION_1 / name)
            self.dtensor("reshard", VERSION_1 / name, f"{name}.safetensors")
            self.assertEqual(load(Path(f"{name}.safetensors")), TENSORS)

    def test_the_layout_cuts_as_it_did(self):
        self.dtensor("reshard", VERSION_1 / "dcp", "cut", "--to", VERSION_1 / "layout.json")
        stored = sorted((VERSION_1 / "ranks").glob("*.safetensors"))
        self.assertEqual(len(stored), 4)
        for file in stored:
            self.assertEqual(load(Path("cut", file.name)), load(file))
        self.assertEqual(load(stored[1])["qkv"], TENSORS["qkv"].take(0, [2, 3, 5, 7]))

    def test_the_plan_runs_and_reshards(self):
        plan = VERSION_1 / "plan.json"
        self.assertTrue(
            json.loads(self.dtensor("run", "--plan", plan, "--json").stdout)["verified"]
        )
        self.dtensor("reshard", VERSION_1 / "ranks", "moved", "--plan", plan)
        first = load(Path("moved/rank-00000.safetensors"))
        self.assertEqual(first["model.embedding"], TENSORS["embedding"].rows(0, 2))

    def transformed_model(self):
        """Writes the source of transformed/, and returns what two drops and a pad left of it."""
        whole = write_model(*llama(heads=2, kv_heads=1, hidden=4, ffn=6, vocab=5, layers=2))
        left = {k: v for k, v in whole.items() if "lm_head" not in k and ".1.mlp." not in k}
        up = "model.layers.0.mlp.up_proj.weight"
        return left | {up: Array([8, 4], whole[up].values + [0] * 8)}

    def test_checkpoints_open_whole_though_their_config_went_stale(self):
        expected = self.transformed_model()
        for name in ("hf", "ranks", "dcp"):
            self.dtensor("verify", VERSION_1 / "transformed" / name)
            self.dtensor("reshard", VERSION_1 / "transformed" / name, f"from_{name}")
            self.assertEqual(load(Path(f"from_{name}/model.safetensors")), expected)

    def test_a_plan_may_list_applied_scales_and_state_under_old_names(self):
        held = numbered({"a": [2, 2], "b": [2, 2], "c": [4]})
        held |= {f"optim.state.{name}.exp_avg": held[name] for name in "abc"}
        scaled = {"w": Array([2, 1], [0x38, 0x40], "F8_E4M3"), "w_scale": Array([2, 1], [3, 5])}
        save(Path("in.safetensors"), held | scaled)
        self.dtensor("reshard", "in.safetensors", "cut", "--plan", VERSION_1 / "state_plan.json")
        self.dtensor("reshard", "cut", "out.safetensors")
        weights = {"ab": stack_rows(held["a"], held["b"]), "d": held["c"]}
        state = {f"optim.state.{name}.exp_avg": array for name, array in weights.items()}
        expected = weights | state | {"w": Array([2, 1], [3, 10])}
        self.assertEqual(load(Path("out.safetensors")), expected)

    def test_a_plan_may_have_a_step_that_matches_nothing(self):
        expected = self.transformed_model()
        plan = json.loads((VERSION_1 / "transformed/plan.json").read_text())
        plan["transforms"].append({"drop": "optimizer.*"})
        Path("plan.json").write_text(json.dumps(plan))
        self.dtensor("run", "--plan", "plan.json", "--tensors", "hf", "--repeat", 1)
        self.dtensor("reshard", "hf", "cut", "--plan", "plan.json")
        self.dtensor("reshard", "cut", "out.safetensors")
        self.assertEqual(load(Path("out.safetensors")), expected)
