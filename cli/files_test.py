"""No file is lost, of the source or of the destination."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from testing import jobs
from testing.checkpoint_files import CommandTest, load, numbered, save

SMALL = numbered({"w": [6, 4], "b": [6]})


def write(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(json.dumps({"name": f"{folder}/{name}"}))


def files_of(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
    }


def mode(path):
    return Path(path).stat().st_mode & 0o777


class SourceFilesTest(CommandTest):
    def test_everything_comes_along_but_bookkeeping_and_other_copies(self):
        kept = [
            "config.json",
            "modules.json",
            "1_Pooling/config.json",
            "2_Dense/model.safetensors",
            "huggingface/tokenizer.json",
            "original/tokenizer.model",
            "original/lora.safetensors",
            "adapter-lora.gguf",
            "sharded/notes.md",
            "optimizer.pt",
            "a/b/c/.hidden",
        ]
        left_out = [
            ".cache",
            ".gitattributes",
            "a/__pycache__",
            "model.fp16.safetensors",
            "original/consolidated.00.pth",
            "pytorch_model.bin",
            "tf_model.h5",
        ]
        write("in", kept)
        expected = files_of("in")
        write("in", [*left_out, ".git/HEAD", "onnx/model.onnx"])
        save(Path("in/model.safetensors"), SMALL)
        os.symlink("..", "in/a/loop")
        os.mkfifo("in/pipe")
        Path("in/a/b/c/.hidden").chmod(0o600)
        ran = self.dtensor("reshard", "in", "cut", "--to", "a=2:S(0)", "--json")
        self.assertEqual(ran.stderr, "")
        self.assertCountEqual(
            json.loads(ran.stdout)["left_out"], [*left_out, ".git", "onnx", "a/loop", "pipe"]
        )
        self.dtensor("reshard", "cut", "dcp", "--format", "dcp")
        ran = jobs.run([*jobs.launch(2), jobs.DTENSOR, "reshard", "dcp", "out"])
        self.assertEqual(ran.returncode, 0, ran.stderr)
        found = files_of("out")
        del found["model.safetensors"], found["model.safetensors.index.json"]
        self.assertEqual(found, expected)
        self.assertEqual(mode("out/a/b/c/.hidden"), 0o600)
        self.assertIn("modules.json", self.dtensor("reshard", "out", "one.safetensors").stdout)

    def test_an_adapter_keeps_its_file_name_through_every_format(self):
        save(Path("in/adapter_model.safetensors"), SMALL)
        write("in", ["adapter_config.json", "optimizer.pt"])
        self.dtensor("reshard", "in", "cut", "--to", "a=2:S(0)")
        for source in ("in", "cut"):
            self.dtensor("reshard", source, "out", "--overwrite")
            self.assertEqual(sorted(os.listdir("out")), sorted(os.listdir("in")))
            self.assertEqual(load(Path("out/adapter_model.safetensors")), SMALL)

    def test_a_name_that_the_result_needs_is_not_overwritten(self):
        save(Path("in/model.safetensors"), SMALL)
        write("in", ["manifest.json"])
        self.refuses(["reshard", "in", "out", "--to", "a=2:R"], "'manifest.json'")


class DestinationTest(CommandTest):
    def setUp(self):
        super().setUp()
        save(Path("in/model.safetensors"), SMALL)

    def test_overwrite_replaces_only_the_checkpoint(self):
        write("in", ["tokenizer/vocab.txt"])
        own = ["notes.txt", "eval/results.json", "ema.safetensors", "step-1/model.safetensors"]
        kinds = [["--to", "a=3:S(0)"], ["--format", "dcp"], ["--max-file-size", 1], []]
        for number, options in enumerate(kinds):
            self.dtensor("reshard", "in", "out", "--overwrite", *options)
            if number == 0:
                write("out", [*own, "tokenizer/mine.txt"])
                os.symlink("nowhere", "out/link")
                mine = {
                    k: v for k, v in files_of("out").items() if k in (*own, "tokenizer/mine.txt")
                }
            self.dtensor("reshard", "in", f"fresh{number}", *options)
            self.assertEqual(files_of("out"), files_of(f"fresh{number}") | mine)
            self.assertEqual(os.readlink("out/link"), "nowhere")
            write("out", ["config.json"])  # Of the checkpoint that is replaced next.

    def test_no_weights_or_config_of_the_old_checkpoint_stay(self):
        self.dtensor("reshard", "in", "fresh")
        for names in [
            ["adapter_model.safetensors", "adapter_config.json"],
            ["diffusion_pytorch_model.bin", "config.json"],
            ["consolidated.safetensors", "params.json", "model.safetensors"],
            ["model.safetensors", "modules.json", "hf_quant_config.json"],
        ]:
            write("out", names)
            self.dtensor("reshard", "in", "out", "--overwrite")
            self.assertEqual(files_of("out"), files_of("fresh"))
            shutil.rmtree("out")
        write("out", ["model.safetensors", "adapter_model.bin", "adapter_config.json"])
        self.dtensor("reshard", "in", "out", "--overwrite")
        self.assertLess({"adapter_model.bin", "adapter_config.json"}, set(os.listdir("out")))

    def test_a_file_of_the_users_is_not_replaced_by_one_of_the_sources(self):
        write("in", ["notes.txt"])
        self.dtensor("reshard", "in", "out")
        self.dtensor("reshard", "in", "out", "--overwrite")
        write("out", ["notes.txt"])
        self.refuses(["reshard", "in", "out", "--overwrite"], "out/notes.txt")
        os.remove("out/notes.txt")
        for name in ("ema.pt", "my_eval_config.json", "best/model.safetensors"):
            for folder in ("in", "out"):
                write(folder, [name])
            self.refuses(["reshard", "in", "out", "--overwrite"], "not a checkpoint's own")
            os.remove(f"out/{name}")
        os.mkdir("folder.safetensors")
        self.refuses(["reshard", "in", "folder.safetensors", "--overwrite"], "is a folder")

    def test_overwrite_keeps_permissions(self):
        for name in ("out", "one.safetensors"):
            self.dtensor("reshard", "in", name)
        for name in ("out/model.safetensors", "one.safetensors"):
            Path(name).chmod(0o600)
        Path("out").chmod(0o750)
        self.dtensor("reshard", "in", "one.safetensors", "--overwrite")
        self.dtensor("reshard", "in", "out", "--overwrite", "--to", "a=2:S(0)")
        self.assertEqual({mode(p) for p in ["one.safetensors", *Path("out").iterdir()]}, {0o600})
        self.assertEqual(mode("out"), 0o750)

    def test_files_that_a_kill_left_in_the_replaced_folder_come_back(self):
        self.dtensor("reshard", "in", "out")
        hidden = Path(".out.dtensor-partial")
        write(hidden / "swapped", ["notes.txt", "model-00001-of-00002.safetensors"])
        (hidden / "swapped").rename(hidden / f"old-{(hidden / 'swapped').stat().st_ino}")
        # One that was never exchanged is only an unfinished result.
        write(hidden / "old-1", ["unfinished.txt"])
        self.dtensor("reshard", "in", "out", "--overwrite")
        self.assertEqual(
            sorted(os.listdir("out")),
            ["model.safetensors", "model.safetensors.index.json", "notes.txt"],
        )
        self.assertFalse(hidden.exists())

    def test_an_empty_folder_needs_no_overwrite_even_if_it_is_the_current_one(self):
        for name in ("empty", "current"):
            os.mkdir(name, 0o700)
        self.dtensor("reshard", "in", "empty")
        self.assertEqual(mode("empty"), 0o700)
        os.chdir("current")
        self.dtensor("reshard", "../in", ".")
        self.assertEqual(files_of("."), files_of("../empty"))

    def test_saving_over_one_ranks_file_leaves_the_others(self):
        self.dtensor("reshard", "in", "out", "--to", "a=2:R")
        Path("out/rank-00000.safetensors").write_bytes(b"")
        self.assertEqual(load(Path("out/rank-00001.safetensors")), SMALL)

    def test_identical_rank_files_are_cloned_where_the_file_system_can(self):
        Path("probe").write_bytes(b"1")
        if subprocess.run(["cp", "--reflink", "probe", "clone"], capture_output=True).returncode:
            self.skipTest("this file system can't clone")
        reports = [
            json.loads(self.dtensor("reshard", "in", to, "--to", to, "--json").stdout)
            for to in ("a=1:R", "a=8:R")
        ]
        self.assertLess(reports[1]["bytes_needed"], 4 * reports[0]["bytes_needed"])
        files = list(Path("a=8:R").glob("rank-*"))
        self.assertEqual([(load(file), file.stat().st_nlink) for file in files], [(SMALL, 1)] * 8)
