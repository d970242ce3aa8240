"""Input that is huge: docs/limits.md, through the command."""

import json
import os
import resource
import struct
import subprocess
from pathlib import Path

from testing import jobs
from testing.checkpoint_files import CommandTest

MEMORY = 1 << 30


def sparse_file(name, start, size):
    Path(name).write_bytes(start)
    os.truncate(name, size)
    return name


def header(text):
    Path("header.safetensors").write_bytes(struct.pack("<Q", len(text)) + text.encode())
    return "header.safetensors"


def document(name, contents):
    Path(name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    return name


class Limits(CommandTest):
    def capped(self, *words, status=0):
        ran = subprocess.run(
            [jobs.DTENSOR, *words],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY)),
        )
        self.assertEqual(ran.returncode, status, ran.stderr)
        return ran

    def test_what_is_past_a_limit_is_refused_in_little_memory(self):
        def show(layout, shape="4"):
            return ["show", layout, "--shape", shape]

        many_dims = {"w": {"dtype": "U8", "shape": [1] * 33, "data_offsets": [0, 1]}}
        for words, phrase in [
            (show(sparse_file("big.json", b"{", 8 << 30)), "over 1 GiB"),
            (show("/dev/zero"), "NUL"),
            (show(document("deep.json", "[" * 1_000_000)), "deeper than 64"),
            (show("a=1024,b=1025:R,R"), "1048576 ranks"),
            (show("a=1@1048576:R"), "0 to 1048575"),
            (show(",".join(f"a{i}=1" for i in range(33)) + ":R"), "1 to 32"),
            (show("a=1:R", "x".join("1" * 33)), "at most 32"),
            (["inspect", header(json.dumps(many_dims))], "at most 32"),
            (["inspect", sparse_file("long", struct.pack("<Q", 4 << 30), 8 << 30)], "100000000"),
            (["run", "--shape", "4", "--from", "a=1025:R", "--to", "a=1:R"], "1024"),
        ]:
            self.assertIn(phrase, self.capped(*words, status=2).stderr)

    def test_a_long_key_is_not_kept_for_each_of_its_items(self):
        entry = {"dtype": "U8", "shape": [1] * 100_000, "data_offsets": [0, 1]}
        words = ["inspect", header(json.dumps({"w" * 100_000: entry}))]
        self.assertIn("at most 32", self.capped(*words, status=2).stderr)

    def test_many_tensors_on_a_large_mesh_share_it(self):
        names = [f"layer.{i}.w" for i in range(20_000)]
        tensors = document("list.json", [{"name": n, "shape": [8], "dtype": "u8"} for n in names])
        mesh = {"names": ["a"], "shape": [16384]}
        rules = [{"match": n, "mesh": mesh, "placements": ["R"]} for n in names]
        layout = document("rules.json", {"tensors": rules})
        plan = self.capped("plan", "--tensors", tensors, "--from", layout, "--to", layout, "--json")
        self.assertEqual(len(json.loads(plan.stdout)["tensors"]), len(names))
        words = ["run", "--plan", document("plan.json", plan.stdout)]
        self.assertIn("1024", self.capped(*words, status=2).stderr)
