"""The wheel, and the parts that need no PyTorch."""

import ast
import importlib.metadata
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch

import dtensor
from dtensor import _native

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(dtensor.__file__).parent


def run(*command, **options):
    ran = subprocess.run(command, capture_output=True, text=True, **options)
    assert ran.returncode == 0, f"{command}\n{ran.stdout}{ran.stderr}"
    return ran.stdout


class Wheel(unittest.TestCase):
    def test_it_is_small_typed_and_outside_the_checkout(self):
        wheel = Path(os.environ["DTENSOR_WHEEL"])
        self.assertRegex(wheel.name, r"^dtensor_cpp-.*-cp312-abi3-manylinux_2_28_x86_64.whl$")
        self.assertLess(wheel.stat().st_size, 25e6)
        self.assertIn("dtensor/py.typed", zipfile.ZipFile(wheel).namelist())
        self.assertFalse(PACKAGE.is_relative_to(ROOT))
        self.assertEqual(importlib.metadata.version("dtensor-cpp"), dtensor.__version__)

    def test_it_needs_only_the_libraries_of_any_manylinux(self):
        system = r"lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux"
        for binary in [
            PACKAGE / "_native.abi3.so",
            PACKAGE / "_bin/dtensor",
            *PACKAGE.glob("_lib/*.so*"),
        ]:
            about = run("objdump", "-p", binary)
            for needed in re.findall(r"NEEDED +(\S+)", about):
                self.assertTrue(
                    re.match(system, needed) or (PACKAGE / "_lib" / needed).exists(), needed
                )
            needs = about.partition("Version References")[2]
            self.assertLessEqual(max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs)), default=0), 28)
            if "libgcc_s.so" in needs:
                self.assertLessEqual(max(map(int, re.findall(r"GCC_(\d+)", needs))), 7, binary)

    def test_no_symbol_can_be_taken_for_pytorchs(self):
        self.assertEqual(
            run("nm", "-Dj", "--defined-only", PACKAGE / "_native.abi3.so").split(),
            ["PyInit__native"],
        )
        for binary in [PACKAGE / "_native.abi3.so", *PACKAGE.glob("_lib/*.so*")]:
            shared = [
                name for name in run("nm", "-Dj", binary).split() if re.match(r"_Z(?!GTt|TH)", name)
            ]
            self.assertEqual(shared, [], binary)

    def test_it_imports_without_pytorch_and_in_either_order(self):
        use = "print(dtensor.plan([8], 'f32', 'a=2:S(0)', 'a=2:R').summary['bytes_received'])"
        alone = (
            f"import sys; sys.modules['torch'] = sys.modules['numpy'] = None; import dtensor; {use}"
        )
        for program in (alone, f"import dtensor, torch; {use}", f"import torch, dtensor; {use}"):
            self.assertEqual(run(sys.executable, "-c", program), "32\n")

    def test_the_command_runs_on_one_host_and_across_two(self):
        move = [
            "dtensor",
            "run",
            "--shape",
            "64x48",
            "--from",
            "a=2,b=2:P,S(1)",
            "--to",
            "c=3:S(0)",
            "--json",
        ]
        loopback = os.environ | {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        for more in ([], ["--backend", "ucx", "--ranks-per-host", "2"]):
            self.assertTrue(json.loads(run(*move, *more, env=loopback))["verified"])

    def test_the_stub_has_the_native_modules_names(self):
        def declared(node):
            return {
                getattr(each, "name", None) or each.target.id: each
                for each in node.body
                if isinstance(each, ast.FunctionDef | ast.ClassDef | ast.AnnAssign)
            }

        def public(names):
            return {name for name in names if not name.startswith("_")}

        stub = declared(ast.parse((PACKAGE / "_native.pyi").read_text()))
        self.assertEqual(set(stub), public(dir(_native)))
        for name, node in stub.items():
            if isinstance(node, ast.ClassDef):
                self.assertEqual(public(declared(node)), public(dir(getattr(_native, name))), name)


class Plans(unittest.TestCase):
    def test_a_plan_is_the_commands(self):
        source, target = "dp=2,tp=2:P,S(1)", "tp=3@1:S(0)"
        plan = dtensor.plan((8, 6), "f32", source, target, ranks_per_host=2)
        printed = run(
            "dtensor",
            "plan",
            "--shape",
            "8x6",
            "--from",
            source,
            "--to",
            target,
            "--ranks-per-host",
            "2",
            "--json",
        )
        self.assertEqual(plan.to_json(), printed)
        self.assertEqual(plan.summary, json.loads(printed)["summary"])
        self.assertIn("reduce_scatter", repr(plan))
        self.assertTrue(ElementTree.fromstring(plan._repr_svg_()).tag.endswith("svg"))
        self.assertIsNone(dtensor.plan([4096], "u8", "a=4096:S(0)", "a=4096:R")._repr_svg_())

    def test_dtypes_and_layouts_come_in_pythons_forms(self):
        rows = {"mesh": "a=2", "placements": ["S(0)"]}
        for dtype in ("f16", torch.float16, np.float16, np.dtype("float16")):
            self.assertEqual(
                dtensor.plan(torch.Size([8]), dtype, rows, "a=2:R").summary["bytes_received"], 16
            )

    def test_a_layout_cuts_as_pytorch_does(self):
        whole = torch.arange(70).view(10, 7)
        layout = dtensor.layout(whole.shape, "a=3,b=2:S(0),S(1)")
        expected = [part for rows in whole.chunk(3) for part in rows.chunk(2, 1)]
        for rank in layout.ranks:
            (piece,) = layout.pieces(rank)
            self.assertTrue(whole[piece].equal(expected[rank]))
            self.assertEqual(layout.local_shape(rank), expected[rank].shape)
        ElementTree.fromstring(layout._repr_svg_())

    def test_errors_have_our_messages(self):
        with self.assertRaisesRegex(ValueError, "dim 2"):
            dtensor.plan((8, 6), "f32", "a=2:S(2)", "a=2:R")
        with self.assertRaisesRegex(dtensor.InvalidInputError, "f33"):
            dtensor.plan((8, 6), "f33", "a=2:R", "a=2:R")
        with self.assertRaisesRegex(dtensor.Error, "nowhere"):
            dtensor.open("nowhere")


class Checkpoints(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="é ")))
        self.state = {
            "w": torch.arange(120.0).view(4, 5, 6),
            "u": torch.arange(4).to(torch.uint32),
            "s": torch.tensor(2).bfloat16(),
        }
        self.file = self.folder / "state.pt"
        torch.save(self.state, self.file)

    def test_indexing_reads_what_pytorch_would_give(self):
        dtensor.reshard(self.file, self.folder / "cut", to="a=3:S(1)")
        stored = dtensor.open(self.folder / "cut")
        parts = [
            0,
            -1,
            slice(None),
            slice(1, 3),
            slice(None, None, 2),
            slice(-3, 99, 4),
            slice(3, 1),
        ]
        for index in [*itertools.product(parts, repeat=3), 1, ..., (..., 2), (1, ..., slice(2))]:
            self.assertTrue(
                torch.from_dlpack(stored["w"][index]).equal(self.state["w"][index]), index
            )
        self.assertEqual(np.from_dlpack(stored["w"][0, 0, :2]).tolist(), [0, 1])
        for name in ("u", "s"):
            self.assertEqual(repr(torch.from_dlpack(stored[name][...])), repr(self.state[name]))
        for index in (4, (0, 0, 0, 0), slice(None, None, -1)):
            self.assertRaises(IndexError, stored["w"].__getitem__, index)
        self.assertRaises(TypeError, stored["w"].__getitem__, [0, 1])
        self.assertEqual(sorted(stored), ["s", "u", "w"])

    def test_transforms_are_lists_dicts_or_text(self):
        steps = [{"rename": "w", "to": "v"}, {"cast": "v", "to": "f16"}]
        for at, transform in enumerate(
            (steps, json.dumps(steps), [steps[0], json.dumps(steps[1:])])
        ):
            dtensor.reshard(self.file, self.folder / str(at), transform=transform)
            self.assertEqual(
                dtensor.diff(self.folder / str(at), dtensor.open(self.file, transform=transform)),
                {},
            )
        self.assertTrue(
            torch.from_dlpack(dtensor.open(self.folder / "0")["v"].read()).equal(
                self.state["w"].half()
            )
        )
        self.assertEqual(dtensor.diff(self.folder / "0", self.file).keys(), {"v", "w"})
        self.assertRaisesRegex(
            dtensor.Error, "overwrite", dtensor.reshard, self.file, self.folder / "0"
        )

    def test_damage_is_found(self):
        data = bytearray(self.file.read_bytes())
        data[data.index(self.state["w"].numpy().tobytes()) + 9] ^= 1
        self.file.write_bytes(data)
        self.assertRaises(dtensor.DamagedCheckpointError, dtensor.open(self.file).verify)
        self.assertRaises(dtensor.DamagedCheckpointError, dtensor.open(self.file)["w"].read)

    def test_ctrl_c_stops_a_reshard_which_other_threads_run_beside(self):
        def interrupt_once_begun():
            while len(list(self.folder.iterdir())) == 1:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        self.addCleanup(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        threading.Thread(target=interrupt_once_begun, daemon=True).start()
        with self.assertRaises(KeyboardInterrupt):
            dtensor.reshard(
                self.file, self.folder / "out", transform={"pad": "w", "multiple": 1 << 24}
            )
        self.assertEqual(list(self.folder.iterdir()), [self.file])
