"""Runs the fine-tuning example on tiny models. ./dev conformance holds it to transformers."""

import json
import random
import re
import shutil
from pathlib import Path

from testing import jobs
from testing.checkpoint_files import GOLDEN, CommandTest

FINETUNE = str(Path("examples/finetune").absolute())
MOE = GOLDEN / "causal_lms/qwen3_moe"


class FineTuneTest(CommandTest):
    def setUp(self):
        super().setUp()
        draw = random.Random(0)
        self.lines = [[draw.randrange(19) for _ in range(draw.randint(2, 30))] for _ in range(9)]
        Path("tokens.txt").write_text("".join(f"{' '.join(map(str, ids))}\n" for ids in self.lines))

    def run_example(self, ranks, *words, model=MOE, tokens="tokens.txt"):
        sizes = "--steps 6 --batch 7 --length 13 --microbatches 3 --learning-rate 0.02"
        return jobs.run([*jobs.launch(ranks), FINETUNE, str(model), tokens, *sizes.split(), *words])

    def losses(self, ranks, *words, **files):
        ran = self.run_example(ranks, *words, **files)
        self.assertEqual(ran.returncode, 0, ran.stderr)
        return [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", ran.stdout)]

    def assert_close(self, curve, expected, tolerance=1e-4):
        for loss, other in zip(curve, expected, strict=True):
            self.assertAlmostEqual(loss / other, 1, delta=tolerance)

    def test_every_mesh_gives_one_curve_resumes_and_exports(self):
        alone = self.losses(1, "--pack", "--muon")
        self.assertLess(alone[-1], 0.95 * alone[0])
        words = ["--pack", "--muon", "--checkpoint-activations", "--sequence-parallel"]
        self.assert_close(self.losses(8, *words, "--mesh", "pp=2,ep=2,tp=2"), alone)
        first = self.losses(3, *words, "--mesh", "pp=3", "--stop-after", "2", "--save", "run")
        rest = self.losses(4, *words, "--mesh", "cp=2,fsdp=2", "--resume", "run")
        self.assert_close(first + rest, alone)
        # bf16 has 8 bits.
        self.assert_close(self.losses(2, *words, "--mesh", "ep=2", "--dtype", "bf16"), alone, 2**-6)

    def test_an_export_has_the_bits_that_were_loaded(self):
        self.losses(4, "--mesh", "pp=2,ep=2", "--stop-after", "0", "--export", "out/")
        self.dtensor("diff", MOE, "out")
        self.assertEqual(sorted(path.name for path in Path().iterdir()), ["out", "tokens.txt"])
        self.losses(1, "--stop-after", "0", "--dtype", "bf16", "--export", "half")
        self.assertEqual(json.loads(Path("half/config.json").read_text())["dtype"], "bfloat16")

    def test_tokens_as_people_save_them(self):
        text = "\r\n\r\n".join(map(json.dumps, self.lines))
        Path("saved.txt").write_text(text, encoding="utf-8-sig")
        self.assertEqual(self.losses(1, tokens="saved.txt"), self.losses(1))

    def test_bad_input_gets_a_clear_error(self):
        Path("words.txt").write_text("1 2 3\n4 five\n")
        Path("large.txt").write_text("1 2 19\n")
        config = json.loads((MOE / "config.json").read_text())
        changes = {"yarn": {"rope_scaling": {"type": "yarn"}}, "short": {"num_hidden_layers": 2}}
        for name, change in changes.items():
            shutil.copytree(MOE, name, copy_function=shutil.copyfile)
            Path(name, "config.json").write_text(json.dumps(config | change))
        shutil.copytree(MOE.with_name("qwen3"), "tied", copy_function=shutil.copyfile)
        config = json.loads(Path("tied/config.json").read_text())
        Path("tied/config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
        for ranks, words, files, message in [
            (4, ["--mesh", "pp=4"], {}, "4 stages and only 3 layers"),
            (1, [], {"tokens": "words.txt"}, "line 2 is not token ids"),
            (2, ["--mesh", "pp=2"], {"tokens": "large.txt"}, "19 is outside the vocabulary"),
            (1, [], {"model": "yarn"}, "its rope_type is yarn"),
            (1, [], {"model": "short"}, "has no place for"),
            (2, [], {"model": "tied"}, "has a head of its own"),
            (1, ["--export", "yarn"], {}, "yarn exists"),
            (1, ["--export", "new", "--save", "new/"], {}, "named twice"),
            (1, ["--logits", "absent/out.safetensors"], {}, "absent is not a folder"),
        ]:
            ran = self.run_example(ranks, *words, **files)
            self.assertNotEqual(ran.returncode, 0)
            self.assertIn(message, ran.stderr)
