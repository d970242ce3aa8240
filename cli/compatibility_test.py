"""Files that a release stored must open in every later one. Add folders; never change one."""

import json
from pathlib import Path

from testing.checkpoint_files import GOLDEN, Array, CommandTest, counting, load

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
