"""Runs the manual's Python, as a user would."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from dtensor.torch import _private
from testing.tiny_models import llama, write_model

ROOT = Path(__file__).resolve().parents[2]


class Manual(unittest.TestCase):
    def run_page(self, page, ranks=None):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
        self.assertTrue(blocks)
        (folder / "tour.py").write_text("".join(blocks))
        write_model(*llama(heads=8, kv_heads=8, hidden=16, ffn=24, vocab=24), folder / "step-9000")
        launcher = [
            "-m",
            "torch.distributed.run",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        command = [sys.executable, *(launcher if ranks else []), "tour.py"]
        ran = subprocess.run(
            command,
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=200,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        self.assertEqual(ran.returncode, 0, ran.stdout + ran.stderr)

    def test_the_page_without_pytorch(self):
        self.run_page("docs/python.md")

    def test_the_page_for_pytorch_under_torchrun(self):
        self.run_page("docs/pytorch.md", ranks=4)

    def test_the_page_for_weight_sync(self):
        self.run_page("docs/sync.md")

    def test_the_example_of_weight_sync_on_the_real_model(self):
        try:
            from huggingface_hub import snapshot_download

            files = ["*.json", "*.txt", "model.safetensors"]
            model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
        except (ImportError, OSError) as reason:
            self.skipTest(f"it needs transformers, and the model: {reason}")
        command = [sys.executable, ROOT / "examples/weight_sync.py", "--steps=1", "--model", model]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=600)
        self.assertEqual(ran.returncode, 0, ran.stdout + ran.stderr)
        before, after = re.findall(r"^step \d: (.*), logits", ran.stdout, re.M)
        self.assertNotEqual(before, after)

    def test_the_readme_which_never_destroys_its_group(self):
        self.run_page("README.md", ranks=2)

    @unittest.skipUnless(
        _private.HAS_PYTHON_BACKENDS, "this PyTorch has no entry points for backends"
    )
    def test_the_backend_needs_no_import(self):
        start = (
            "import torch.distributed as d; d.init_process_group('dtensor',"
            " store=d.HashStore(), rank=0, world_size=1); d.barrier()"
        )
        subprocess.run([sys.executable, "-c", start], check=True)
