"""The checkpoint commands as users meet them: formats, damage, and what a failure leaves."""

import json
import os
import pickletools
import resource
import shutil
import signal
import struct
import subprocess
import time
import zipfile
import zlib
from io import BytesIO
from pathlib import Path

from testing import jobs
from testing.checkpoint_files import GOLDEN, CommandTest, counting, load, load_ranks, numbered, save

CHECKPOINTS = GOLDEN / "checkpoints"
EXPECTED = CHECKPOINTS / "expected.safetensors"
TORCH_FILES = GOLDEN / "torch_files"
SMALL = numbered({"w": [6, 4], "b": [6], "step": []})


def copy(source, name):
    shutil.rmtree(name, ignore_errors=True)
    shutil.copytree(source, name, copy_function=shutil.copyfile)
    return Path(name)


def flip(path, offset):
    contents = bytearray(path.read_bytes())
    contents[offset] ^= 1
    path.unlink()  # It may be a link.
    path.write_bytes(contents)


def contents_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def zeros(path, rows, columns):
    """A sparse file."""
    size = 4 * rows * columns
    header = json.dumps(
        {"w": {"dtype": "F32", "shape": [rows, columns], "data_offsets": [0, size]}}
    )
    Path(path).write_bytes(struct.pack("<Q", len(header)) + header.encode())
    os.truncate(path, 8 + len(header) + size)


def limited(kind, limit, *words):
    return subprocess.run(
        [jobs.DTENSOR, *words],
        preexec_fn=lambda: resource.setrlimit(kind, (limit, limit)),
        capture_output=True,
        text=True,
    )


class ReadTest(CommandTest):
    def test_pytorchs_checkpoints_hold_the_expected_tensors(self):
        for name in ("dcp", "dcp_per_rank_metadata", "sharded_safetensors"):
            self.dtensor("verify", CHECKPOINTS / name)
            self.dtensor("diff", CHECKPOINTS / name, EXPECTED)
        self.dtensor(
            "diff", TORCH_FILES / "dcp_of_safetensors", TORCH_FILES / "dtensors.safetensors"
        )

    def test_torch_save_files_keep_their_strides_and_shared_storages(self):
        for name in ("views", "views_protocol_4", "views_old_format", "rare_dtypes"):
            expected = TORCH_FILES / (
                "views.safetensors" if "views" in name else f"{name}.safetensors"
            )
            for options in ([], ["--memory", "64", "--to", "a=3:S(0)"], ["--format", "dcp"]):
                ran = self.dtensor(
                    "reshard", TORCH_FILES / f"{name}.pt", "out", "--overwrite", *options
                )
                self.dtensor("diff", "out", expected)
                self.assertEqual(
                    "'args', 'epoch', 'optimizer.param_groups'" in ran.stderr, "views" in name
                )

    def test_saved_dtensors_agree_with_the_layout_given(self):
        folder = TORCH_FILES / "dtensors"
        layout = {
            "mesh": "x=2",
            "placements": ["S(0)"],
            "tensors": [{"match": "norm", "placements": ["R"]}],
        }
        self.dtensor("diff", folder, TORCH_FILES / "dtensors.safetensors", "--from", layout)
        self.refuses(["reshard", folder, "out", "--from", "x=2:S(0)"], "'norm'", "DTensor of 4")
        self.refuses(["reshard", folder / "model_world_size_2_rank_0.pt", "out"], "rank_1.pt")

    def test_pickles_are_not_executed_and_no_tensor_is_lost_in_silence(self):
        source = TORCH_FILES / "unreadable.pt"
        listing = json.loads(self.dtensor("inspect", source, "--json").stdout)
        self.assertEqual(
            [entry["name"] for entry in listing["tensors"] if "problem" in entry],
            ["bad.conjugate", "bad.sparse"],
        )
        self.refuses(["reshard", source, "out"], "bad.conjugate", "drop it")
        self.dtensor("reshard", source, "out.safetensors", "--transform", [{"drop": "bad.*"}])
        self.assertEqual(list(load(Path("out.safetensors"))), ["good"])
        self.assertFalse(Path("was_executed").exists())
        self.refuses(["reshard", TORCH_FILES / "module.pt", "module"], "Linear", "state dict")

    def test_hub_cache_links_and_companions_come_through_every_format(self):
        save(Path("blobs/1"), {"w": SMALL["w"]}, {"note": "kept"})
        save(Path("blobs/2"), {"b": SMALL["b"], "step": SMALL["step"]})
        Path("blobs/3").write_text('{"model_type": "toy", "limit": Infinity}')
        Path("hub").mkdir()
        for blob, name in enumerate(
            [
                "model-00001-of-00002.safetensors",
                "model-00002-of-00002.safetensors",
                "config.json",
                "tokenizer.json",
            ]
        ):
            Path("hub", name).symlink_to(f"../blobs/{min(blob + 1, 3)}")
        Path("hub/additional_chat_templates").mkdir()
        Path("hub/additional_chat_templates/tools.jinja").symlink_to("../../blobs/3")
        self.dtensor("reshard", "hub", "ranks", "--to", "a=2:S(0)")
        self.assertIn(b'"note": "kept"', Path("ranks/rank-00001.safetensors").read_bytes())
        self.dtensor("reshard", "ranks", "dcp", "--format", "dcp")
        self.dtensor("reshard", "dcp", "hf")
        self.assertEqual(load(Path("hf/model.safetensors")), SMALL)
        for name in ("config.json", "tokenizer.json", "additional_chat_templates/tools.jinja"):
            self.assertFalse(Path("hf", name).is_symlink())
            self.assertEqual(Path("hf", name).read_text(), Path("blobs/3").read_text())
        self.refuses(["reshard", "hub", "blobs", "--overwrite"], "would replace the source")

    def test_an_index_is_checked(self):
        save(Path("outside.safetensors"), SMALL)
        save(Path("hf/a.safetensors"), SMALL)
        for file, phrase in [
            ("../outside.safetensors", "outside its folder"),
            (str(Path("outside.safetensors").absolute()), "outside its folder"),
            ("b.safetensors", "b.safetensors"),
            ("a.safetensors", "lacks it"),
        ]:
            index = {"weight_map": {"w": "a.safetensors", "lost": file}}
            Path("hf/model.safetensors.index.json").write_text(json.dumps(index))
            self.refuses(["reshard", "hf", "out"], "'lost'", phrase)
        for number in (1, 3):
            save(Path(f"series/model-0000{number}-of-00003.safetensors"), {str(number): SMALL["w"]})
        self.refuses(["reshard", "series", "out"], "model-00002-of-00003.safetensors' is missing")
        Path("series/model-00003-of-00003.safetensors").unlink()
        self.refuses(["reshard", "series", "out"], "model-00002-of-00003.safetensors' is missing")

    def test_the_usual_weights_are_read_and_the_others_named(self):
        save(Path("hf/adapter_model.safetensors"), SMALL)
        shutil.copyfile(TORCH_FILES / "views.pt", "hf/pytorch_model.bin")
        ran = self.dtensor("diff", "hf", TORCH_FILES / "views.safetensors")
        self.assertIn("not read: 'hf/adapter_model.safetensors'", ran.stderr)

    def test_bare_files_go_by_number(self):
        for rank in range(12):
            save(
                Path(f"bare/step9_rank_{rank}.safetensors"),
                {"w": counting([1], rank), "step": SMALL["step"]},
            )
        command = ["reshard", "bare", "out.safetensors", "--from", "a=12:S(0)", "--overwrite"]
        self.assertIn("unchecked", self.dtensor(*command).stderr)
        self.assertEqual(load(Path("out.safetensors"))["w"], counting([12]))
        self.refuses(["reshard", "bare", "out"], "--from")
        self.refuses(["reshard", "bare", "out", "--from", "a=11:S(0)"], "11 ranks", "12 files")
        self.refuses(["reshard", "out.safetensors", "out", "--from", "a=12:S(0)"], "whole tensors")

        save(
            Path("bare/step9_rank_7.safetensors"), {"w": counting([1], 7), "step": counting([], 1)}
        )
        self.refuses(command, "replicas of tensor 'step'", "rank_0.", "rank_7.")
        Path("bare/step9_rank_7.safetensors").unlink()
        self.refuses(command, "step9_rank_7.safetensors' is missing")
        save(Path("bare/step8_rank_7.safetensors"), SMALL)
        self.refuses(command, "two numbers vary")

    def test_bare_files_may_be_in_folders_uneven_or_named_by_a_pattern(self):
        for rank, rows in enumerate([(0, 1), (1, 6)]):
            save(Path(f"job/mp_rank_0{rank}/model.safetensors"), {"w": SMALL["w"].rows(*rows)})
            save(Path(f"mixed/model_{rank + 1}.safetensors"), {"w": SMALL["w"].rows(*rows)})
            save(Path(f"mixed/optim_{rank + 1}.safetensors"), SMALL)
        save(Path("w.safetensors"), {"w": SMALL["w"]})
        for source in ("job", "mixed/model_*"):
            self.dtensor("diff", source, "w.safetensors", "--from", "a=2:S(0)")
        self.refuses(["reshard", "mixed", "out", "--from", "a=2:S(0)"], "pattern")


class WriteTest(CommandTest):
    def setUp(self):
        super().setUp()
        save(Path("in.safetensors"), SMALL)

    def test_the_manifest_has_shapes_layouts_and_zlibs_checksums(self):
        self.dtensor("reshard", "in.safetensors", "new/out/", "--to", "dp=2,tp=2:R,S(0)")
        manifest = json.loads(Path("new/out/manifest.json").read_text())
        self.assertEqual(manifest["version"], 1)
        ranks = load_ranks(Path("new/out"))
        for entry in manifest["tensors"]:
            self.assertEqual(entry["shape"], SMALL[entry["name"]].shape)
            held = [rank[entry["name"]].values for rank in ranks]
            self.assertEqual(
                entry["crc32"], [zlib.crc32(struct.pack(f"{len(v)}f", *v)) for v in held]
            )
        self.assertEqual(len({path.stat().st_ino for path in Path("new/out").glob("rank-*")}), 4)
        self.assertRegex(
            self.dtensor("inspect", "new/out").stdout, r"w +f32\[6x4\] +96 B +dp=2,tp=2:R,S\(0\)"
        )
        Path("new/out/manifest.json").write_text(json.dumps(manifest | {"version": 2}))
        self.refuses(["inspect", "new/out"], "upgrade")

    def test_hf_files_keep_to_their_size(self):
        whole = numbered({f"layer.{n}": [50] for n in range(12)} | {"large": [500]})
        save(Path("many.safetensors"), whole)
        self.dtensor("reshard", "many.safetensors", "hf", "--max-file-size", "1000")
        index = json.loads(Path("hf/model.safetensors.index.json").read_text())
        self.assertEqual(index["metadata"]["total_size"], 4400)
        for name, file in index["weight_map"].items():
            self.assertEqual(load(Path("hf", file))[name], whole[name])
            self.assertEqual(Path("hf", file).stat().st_size > 1000, name == "large")
        self.assertEqual(index["weight_map"].keys(), whole.keys())

    def test_dcp_is_made_of_valid_zips_and_pickles_and_keeps_other_entries(self):
        self.dtensor("reshard", "in.safetensors", "one", "--format", "dcp", "--max-file-size", "1")
        for path in Path("one").glob("*.distcp"):
            with zipfile.ZipFile(path) as archive:
                self.assertIsNone(archive.testzip())
                pickletools.dis(archive.read("archive/data.pkl"), out=open(os.devnull, "w"))  # noqa: SIM115
        others = json.loads(self.dtensor("inspect", CHECKPOINTS / "dcp", "--json").stdout)[
            "other_entries"
        ]
        self.assertEqual(len(others), 3)
        self.assertNotIn(
            "left out",
            self.dtensor(
                "reshard", CHECKPOINTS / "dcp", "two", "--format", "dcp", "--to", "a=3:S(0)"
            ).stderr,
        )
        self.assertEqual(
            json.loads(self.dtensor("inspect", "two", "--json").stdout)["other_entries"], others
        )
        self.dtensor("diff", "two", EXPECTED)
        warning = self.dtensor("reshard", "two", "three").stderr
        for name in others:
            self.assertIn(repr(name), warning)

    def test_a_dry_run_gives_the_space_and_writes_nothing(self):
        command = ["reshard", "in.safetensors", "deep/out", "--to", "a=2,b=2:R,S(0)"]
        self.assertRegex(
            self.dtensor(*command, "--dry-run").stdout,
            r"(?s)whole -> a=2,b=2:R,S\(0\).*space needed",
        )
        report = json.loads(self.dtensor(*command, "--dry-run", "--json").stdout)
        self.assertEqual(os.listdir(), ["in.safetensors"])
        self.dtensor(*command)
        for file in report["files"]:
            self.assertEqual(Path("deep/out", file["name"]).stat().st_size, file["bytes"])

    def test_diff_says_what_differs(self):
        changed = counting([6, 4])
        changed.values[9] += 0.5
        save(Path("other.safetensors"), {"w": changed, "b": counting([5]), "new": counting([])})
        report = json.loads(
            self.dtensor("diff", "in.safetensors", "other.safetensors", "--json", status=1).stdout
        )
        kinds = {one["name"]: one["kind"] for one in report["differences"]}
        self.assertEqual(
            kinds, {"b": "shape", "new": "only_in_second", "step": "only_in_first", "w": "values"}
        )
        self.assertEqual(
            [report["differences"][-1][key] for key in ("count", "first_index", "largest")],
            [1, [2, 1], 0.5],
        )

    def test_a_plan_describes_bare_files_in_any_layout(self):
        flat = {"flat": {"ranks": [0, 1, 2]}}
        self.dtensor("reshard", "in.safetensors", "flat", "--to", flat)
        Path("plan.json").write_text(
            self.dtensor("plan", "--tensors", "flat", "--to", "a=2:S(0)", "--json").stdout
        )
        Path("flat/manifest.json").unlink()
        self.refuses(["reshard", "flat", "out", "--from", flat], "flat layout")
        self.dtensor("reshard", "flat", "out", "--plan", "plan.json")
        self.assertEqual(load_ranks(Path("out"))[1]["w"], SMALL["w"].rows(3, 6))

    def test_options_that_contradict_are_refused(self):
        for words, phrase in [
            (["out", "--format", "ranks"], "--to"),
            (["out", "--format", "hf", "--to", "a=2:R"], "whole tensors"),
            (["out.safetensors", "--to", "a=2:R"], "folder"),
            (["out", "--format", "zarr"], "ranks, hf or dcp"),
            (["out", "--to", "a=2:P"], "Partial"),
            (["out", "--memory", "0"], "--memory"),
            (["in.safetensors", "--overwrite"], "would replace the source"),
            ([".", "--overwrite"], "would replace the source"),
        ]:
            self.refuses(["reshard", "in.safetensors", *words], phrase)
        self.refuses(["reshard", ".", "out"], "in the source")
        self.refuses(["reshard", "absent", "out"], "absent")
        self.refuses(["reshard", "in.safetensors", "out.pt"], "torch.save")
        save(Path("run/step-1/model.safetensors"), SMALL)
        self.refuses(["reshard", "in.safetensors", "run", "--overwrite"], "other folders")

    def test_1024_rank_files_need_no_more_than_256_open_files(self):
        whole = save(Path("wide.safetensors"), numbered({"w": [3, 1024], "v": [2048, 2]}))
        for source, target, layout in [
            (whole, "a", "x=1024:S(1)"),
            ("a", "b", "x=512,y=2:S(0),S(1)"),
        ]:
            ran = limited(
                resource.RLIMIT_NOFILE, 256, "reshard", source, target, "--to", layout, "--no-sync"
            )
            self.assertEqual(ran.returncode, 0, ran.stderr)
        self.assertEqual(limited(resource.RLIMIT_NOFILE, 256, "diff", "a", "b").returncode, 0)

    def test_launched_ranks_share_the_work_and_write_the_same_bytes(self):
        self.dtensor("reshard", EXPECTED, "dcp", "--format", "dcp", "--to", "a=2:S(1)")
        for options in (["--to", "a=2,b=2:R,S(0)"], ["--format", "dcp"], []):
            command = [
                jobs.DTENSOR,
                "reshard",
                "dcp",
                "--overwrite",
                "--json",
                *options,
            ]
            alone = json.loads(jobs.run([*command, "alone"]).stdout)
            ran = jobs.run([*jobs.launch(3), *command, "shared"])
            self.assertEqual(ran.returncode, 0, ran.stderr)
            self.assertEqual(
                json.loads(ran.stdout.replace("[0] ", ""))["bytes_read"], alone["bytes_read"]
            )
            self.assertEqual(contents_of("shared"), contents_of("alone"))
        ran = jobs.run([*jobs.launch(2), jobs.DTENSOR, "reshard", "in.safetensors", "alone"])
        self.assertEqual((ran.returncode, "exists" in ran.stderr), (2, True))


class FailureTest(CommandTest):
    def check_damage(self, source, *phrases):
        self.refuses(["reshard", source, "out"], *phrases)
        self.refuses(["verify", source], *phrases, status=1)

    def test_damage_to_a_dcp_names_the_file_and_the_tensor(self):
        data = copy(CHECKPOINTS / "dcp", "dcp") / "__1_0.distcp"
        first = data.read_bytes()[: data.read_bytes().index(b"PK\5\6") + 22]
        with zipfile.ZipFile(BytesIO(first)) as archive:
            flip(data, first.index(archive.read("archive/data/0")))
        self.check_damage("dcp", "__1_0.distcp", "tensor '", "checksum")
        os.truncate(data, 5000)
        self.check_damage("dcp", "__1_0.distcp", "tensor '", "truncated")
        data.unlink()
        self.check_damage("dcp", "__1_0.distcp", "tensor '")
        Path("dcp/.metadata").unlink()
        self.check_damage("dcp", ".metadata")
        (copy(CHECKPOINTS / "dcp_per_rank_metadata", "dcp") / "__2.metadata").unlink()
        self.check_damage("dcp", "__2.metadata")
        Path("dcp/__2_0.distcp").unlink()
        self.check_damage("dcp", "__2.metadata")
        for name in ("__3.metadata", "__3_0.distcp"):
            Path("dcp", name).unlink()
        self.check_damage("dcp", "hole", "tensor '")

    def test_holes_and_overlaps_in_shards(self):
        for offset, phrase in [(4, "hole: no chunk holds [3]"), (2, "overlap")]:
            for number, start in [(1, 0), (2, offset)]:
                info = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [start]}})}
                save(
                    Path(f"s/shard-0000{number}-model-00001-of-00001.safetensors"),
                    {"w": counting([3])},
                    info,
                )
            self.check_damage("s", "tensor 'w'", "shard-00001", phrase)

    def test_any_rank_files_damage_is_found(self):
        save(Path("in.safetensors"), {"w": SMALL["w"]})
        for rank in range(4):
            self.dtensor("reshard", "in.safetensors", "r", "--to", "a=2,b=2:R,S(1)", "--overwrite")
            file = Path(f"r/rank-0000{rank}.safetensors")
            flip(file, -5)
            self.check_damage("r", file.name, "tensor 'w'", "checksum")
        self.dtensor("reshard", "in.safetensors", "r", "--to", "a=2:S(0)", "--overwrite")
        Path("r/rank-00001.safetensors").unlink()
        self.check_damage("r", "rank-00001", "tensor 'w'")
        os.link("r/rank-00000.safetensors", "r/rank-00001.safetensors")
        self.check_damage("r", "rank-00001", "checksum")
        # A transform that reads only part of a tensor still checks it.
        self.refuses(["reshard", "r", "out", "--transform", [{"trim": "w", "size": 4}]], "checksum")

    def test_an_existing_destination_needs_overwrite_and_survives_a_failure(self):
        zeros("in.safetensors", 256, 1024)
        self.dtensor("reshard", EXPECTED, "out")
        before = contents_of("out")
        self.refuses(["reshard", "in.safetensors", "out"], "exists", "--overwrite")
        ran = limited(
            resource.RLIMIT_FSIZE, 100_000, "reshard", "in.safetensors", "out", "--overwrite"
        )
        self.assertEqual(ran.returncode, 1)
        self.assertIn("tensor 'w': can't write 'out/model.safetensors'", ran.stderr)
        huge = [{"pad": "w", "multiple": 2**37}]
        self.refuses(
            ["reshard", "in.safetensors", "out", "--overwrite", "--transform", huge],
            "tensor 'w'",
            "No space",
            status=1,
        )
        self.assertEqual(
            (contents_of("out"), sorted(os.listdir())), (before, ["in.safetensors", "out"])
        )

    def test_after_a_signal_the_same_command_succeeds(self):
        zeros("in.safetensors", 256, 1024)
        command = ["reshard", "in.safetensors", "out", "--to", "a=2:S(1)"]
        for sent in (signal.SIGKILL, signal.SIGTERM):
            # It then moves one element at a time.
            process = jobs.start([jobs.DTENSOR, *command, "--memory", "1"])
            while not Path(".out.dtensor-partial/new/rank-00001.safetensors").exists():
                self.assertIsNone(process.poll())
                time.sleep(0.001)
            process.send_signal(signal.SIGSTOP)
            self.refuses(command, "another process", status=1)
            process.send_signal(sent)
            process.send_signal(signal.SIGCONT)
            self.assertEqual(jobs.finish(process).returncode, -sent)
            self.assertEqual(
                (Path("out").exists(), len(os.listdir())), (False, 1 + (sent == signal.SIGKILL))
            )
            self.dtensor(*command)
            self.assertEqual(sorted(os.listdir()), ["in.safetensors", "out"])
            shutil.rmtree("out")

    def test_a_killed_run_goes_on_unless_the_source_has_changed(self):
        def stop_midway(first):
            save(Path("in.safetensors"), {"w": counting([256, 1024], first)})
            process = jobs.start([jobs.DTENSOR, *command, "--memory", "1"])
            while not list(Path(".out.dtensor-partial").glob("journal*")):
                self.assertIsNone(process.poll())
                time.sleep(0.001)
            time.sleep(0.05)
            process.kill()
            jobs.finish(process)

        command = ["reshard", "in.safetensors", "out", "--to", "a=2:S(1)", "--overwrite"]
        stop_midway(0)
        self.dtensor("reshard", "in.safetensors", "whole", *command[3:])
        # Only a run that starts again would repair this first element.
        with Path(".out.dtensor-partial/new/rank-00000.safetensors").open("r+b") as file:
            file.seek(Path("whole/rank-00000.safetensors").stat().st_size - 4 * 256 * 512)
            file.write(b"mark")
        self.dtensor(*command)
        self.assertIn(b"mark", contents_of("out")["rank-00000.safetensors"])
        for is_changed in (False, True):
            stop_midway(0)
            if is_changed:
                save(Path("in.safetensors"), {"w": counting([256, 1024], 1)})
            self.dtensor(*command)
            self.dtensor("reshard", "in.safetensors", "whole", *command[3:])
            self.assertTrue(contents_of("out") == contents_of("whole"))

    def test_a_destination_that_a_kill_left_aside_is_put_back(self):
        save(Path(".out.dtensor-partial/old/model.safetensors"), SMALL)
        self.dtensor("reshard", EXPECTED, "out", status=2)
        self.assertEqual((load(Path("out/model.safetensors")), os.listdir()), (SMALL, ["out"]))
