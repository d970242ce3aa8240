"""Runs the manual's commands, on tiny stand-ins for the checkpoints that they name."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

from bench import publish
from testing import jobs, tutorials
from testing.checkpoint_files import CommandTest, counting, save
from testing.tiny_models import llama, meta_name, write_model

ROOT = Path.cwd()
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNABLE = r"(?:\./dev )?dtensor (?:show|plan|run|reshard|diff|launch)|python3 examples/"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class Manual(CommandTest):
    def make_checkpoints(self):
        weights, config = llama(heads=8, kv_heads=8, hidden=16, ffn=24, vocab=24)
        write_model(weights, config, "SmolLM2-135M-Instruct")
        write_model(weights | {"optimizer.step": counting([])}, config, "step-9000")
        save(Path("gpt2/model.safetensors"), {"w": counting([6, 4]), "b": counting([4])})
        params = {"dim": 16, "n_heads": 8, "n_layers": 1, "vocab_size": 24, "norm_eps": 1e-6}
        write_model({meta_name(n): w for n, w in weights.items()}, params, "meta", "params.json")
        self.dtensor("reshard", "meta", "Llama3.1-70B", "--to", "tp=8:llama")
        Path("Llama3.1-70B/manifest.json").unlink()

    def test_the_commands_succeed_and_draw_the_pictures(self):
        self.make_checkpoints()
        Path("docs").mkdir()
        Path("bazel-bin").symlink_to(ROOT)
        shutil.copytree(
            ROOT / "examples",
            "examples",
            ignore=shutil.ignore_patterns("join", "train", "finetune"),
        )
        shutil.copy(ROOT / "README.md", ".")
        shutil.copytree(ROOT / "testing/golden/causal_lms/qwen3", "Qwen3-0.6B")
        Path("tokens.txt").write_text("1 2 3 4 5\n6 7 8\n")
        lines = [
            line for page in PAGES for text in blocks(page, "sh") for line in text.splitlines()
        ]
        commands = [line for line in lines if re.match(RUNNABLE, line)]
        self.assertGreater(len(commands), 15)
        for line in commands:
            line = re.sub(r"^(\./dev )?dtensor", shlex.quote(jobs.DTENSOR), line)
            ran = jobs.run(["sh", "-c", re.sub("^python3", sys.executable, line)])
            self.assertEqual(ran.returncode, 0, f"{line}\n{ran.stdout}{ran.stderr}")
        for picture in Path("docs").iterdir():
            self.assertEqual(picture.read_text(), (ROOT / picture).read_text(), picture)
            ElementTree.parse(picture)
        self.assertTrue(Path("docs/plan.svg").exists())

    def test_the_tutorials_can_be_followed(self):
        self.make_checkpoints()
        Path("bazel-bin").symlink_to(ROOT)
        shutil.copy(ROOT / "LICENSE", ".")
        tutorials.follow(ROOT / "docs/tutorial_training.md")
        # The conformance test compares its output, on the real model.
        tutorials.follow(ROOT / "docs/tutorial_checkpoints.md", compares_output=False)

    def test_the_layouts_and_the_plan_are_valid(self):
        for layout in blocks(ROOT / "docs/layouts.md", "json"):
            self.dtensor("show", layout, "--shape", "768x8")
        (plan,) = blocks(ROOT / "docs/plans.md", "json")
        Path("plan.json").write_text(plan)
        ran = json.loads(self.dtensor("run", "--plan", "plan.json", "--json").stdout)
        self.assertEqual(ran["bytes_received"], json.loads(plan)["summary"]["bytes_received"])

    def test_the_figures_are_those_of_the_recorded_benchmarks(self):
        for path, text in publish.render(ROOT).items():
            self.assertEqual(path.read_text(), text, path)

    def test_links_between_pages_lead_somewhere(self):
        for page in PAGES:
            for name, anchor in re.findall(r"\]\(([\w./]+\.md)?(?:#([\w-]+))?\)", page.read_text()):
                target = page.parent / name if name else page
                self.assertIn(anchor, {"", *anchors(target)}, f"{page.name}: {name}")
