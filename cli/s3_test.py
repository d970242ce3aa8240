"""The checkpoint commands on a real S3 server. The reference is the same command on a disk."""

import array
import itertools
import json
import os
import random
import threading
import time
from pathlib import Path
from unittest import mock

from testing import jobs
from testing.checkpoint_files import GOLDEN, CommandTest
from testing.s3_server import BUCKET, KEYS, S3Server, bytes_in_memory_files

MIB = 1 << 20
TRAIN = str(Path(jobs.DTENSOR).parents[1] / "examples/train")
S3 = f"s3://{BUCKET}"


def write_integers(folder, shapes, make_data):
    header, end = {}, 0
    for name, (rows, columns) in shapes.items():
        offsets = [end, end := end + 4 * rows * columns]
        header[name] = {"dtype": "I32", "shape": [rows, columns], "data_offsets": offsets}
    text = json.dumps(header).encode()
    Path(folder).mkdir(exist_ok=True)
    data = len(text).to_bytes(8, "little") + text + make_data(end)
    Path(folder, "model.safetensors").write_bytes(data)
    return end


def write_noise(folder, shapes, seed=0):
    return write_integers(folder, shapes, random.Random(seed).randbytes)


def files_of(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


class S3Test(CommandTest):
    @classmethod
    def setUpClass(cls):
        cls.server = S3Server(str(Path(os.environ["WEED"]).absolute()), os.environ["TEST_TMPDIR"])
        cls.addClassCleanup(cls.server.close)
        cls.enterClassContext(mock.patch.dict(os.environ, cls.server.variables()))
        cls.proxy = cls.server.proxy

    def setUp(self):
        super().setUp()
        self.proxy.reset()
        self.key = f"{self._testMethodName} é+&"
        self.url = f"{S3}/{self.key}"

    def tearDown(self):
        self.assertEqual(self.server.unfinished_uploads(), 0)
        self.assertEqual([key for key in self.server.keys(self.key) if ".dtensor-" in key], [])

    def assert_holds(self, name, folder):
        self.assertTrue(self.server.files(f"{self.key}/{name}") == files_of(folder), name)

    def large_model(self, seed=0):
        """Its tensors end at odd places within parts, and one spans three."""
        shapes = {"a": (1301, 1031), "b": (7, 3), "c": (2503, 2011), "d": (1, 1), "e": (1200, 901)}
        size = write_noise("large", shapes, seed)
        Path("large/tokenizer.json").write_text(" " * 100_000)
        return size

    def kill_at(self, words, is_due):
        return self.proxy.kill_at([jobs.DTENSOR, *words], is_due)

    def test_every_format_reads_as_from_a_disk(self):
        folders = [*(GOLDEN / "checkpoints").iterdir(), *(GOLDEN / "trainer_checkpoints").iterdir()]
        folders += [GOLDEN / "causal_lms/qwen3_moe", *(GOLDEN / "version_1").glob("*/")]
        read = 0
        for number, folder in enumerate(filter(Path.is_dir, folders)):
            url = self.server.put_folder(f"{self.key}/{folder.name}", folder)
            on_disk = self.dtensor("reshard", folder, f"disk{number}", "--no-sync", status=None)
            self.dtensor(
                "reshard", url + "/", f"s3{number}", "--no-sync", status=on_disk.returncode
            )
            self.assertTrue(files_of(f"s3{number}") == files_of(f"disk{number}"), folder.name)
            read += on_disk.returncode == 0
        self.assertGreaterEqual(read, 8)

    def test_a_compressed_checkpoint_needs_no_disk(self):
        url = self.server.put_folder(f"{self.key}/zstd", GOLDEN / "trainer_files/zstd")
        with mock.patch.dict(os.environ, TMPDIR="/no/such/folder"):
            self.dtensor("reshard", url, f"{self.url}/plain", "--format", "dcp")
            for each in (url, f"{self.url}/plain"):
                self.dtensor("diff", each, GOLDEN / "trainer_files/zstd.pt")
            self.refuses(["reshard", url, "small", "--memory", "40MiB"], "needs 66 MiB")
        self.assertFalse(Path("small").exists())

    def test_compressed_chunks_that_are_read_in_part_make_room_for_the_next(self):
        url = self.server.put_folder(f"{self.key}/zstd", GOLDEN / "trainer_files/zstd_large")
        cycles = (array.array("i", range(n, n + 251)).tobytes() * 8400 for n in range(6))
        data = b"".join(cycle[: 8 * MIB] for cycle in cycles)
        write_integers("plain", {f"w{n}": (2048, 1024) for n in range(6)}, lambda _: data)
        trim = ["--transform", [{"trim": "w*", "size": 5}]]
        for name, words in {"trimmed": trim, "ranks": ["--to", "a=3:S(1)"]}.items():
            self.dtensor("reshard", "plain", name, "--no-sync", *words)
            texts = [json.dumps(word) if isinstance(word, list) else word for word in words]
            process = jobs.start(
                [jobs.DTENSOR, "reshard", url, f"{self.url}/{name}", "--memory", "120MiB", *texts]
            )
            held = []
            self.proxy.fault = lambda *_, pid=process.pid, held=held: held.append(
                bytes_in_memory_files(pid)
            )
            ran = jobs.finish(process)
            self.assertEqual(ran.returncode, 0, ran.stderr)
            self.dtensor("diff", f"{self.url}/{name}", name)
            # Two of the six tensors, and their frames.
            self.assertIn(max(held), range(4 * MIB, 17 * MIB))

    def test_every_format_is_written_as_to_a_disk(self):
        self.large_model()
        Path("large/notes").mkdir()
        Path("large/notes/empty.txt").touch()
        fused = {"mesh": "a=2", "placements": [{"shard": 1, "split": "zigzag"}]}
        for name, words in {
            "hf": ["--max-file-size", "21MB"],
            "dcp": ["--format", "dcp"],
            "cut dcp": ["--format", "dcp", "--to", "a=2:S(1)", "--memory", "31MiB"],
            "ranks": ["--to", "a=2,b=2:S(0),R"],
            "fused": ["--to", fused],
        }.items():
            self.dtensor("reshard", "large", name, "--no-sync", *words)
            self.dtensor("reshard", "large", f"{self.url}/{name}", *words)
            self.assert_holds(name, name)
        self.dtensor("reshard", f"{self.url}/cut dcp", f"{self.url}/again", "--to", fused)
        self.assert_holds("again", "fused")
        self.dtensor("reshard", f"{self.url}/ranks", f"{self.url}/one.safetensors")
        self.dtensor("diff", f"{self.url}/one.safetensors", "large")
        self.dtensor("diff", f"{self.url}/hf/model-*.safetensors", f"{self.url}/dcp")
        self.dtensor("verify", f"{self.url}/again")
        self.dtensor("plan", "--tensors", f"{self.url}/one.safetensors", "--to", "a=2:S(0)")
        self.refuses(["reshard", "large", f"{self.url}/small", "--memory", "8MiB"], "needs 30 MiB")

    def test_a_listing_of_many_pages(self):
        write_noise("tiny", {"w": (4, 4)})
        url = self.server.put_folder(self.key, Path("tiny"))
        for number in range(1005):
            self.server.put(f"{self.key}/log-{number:04}.txt", b"")
        self.dtensor("reshard", url, "out", "--no-sync")
        self.assertEqual(len(list(Path("out").glob("log-*"))), 1005)
        self.assertTrue(any("continuation-token" in request for request in self.proxy.requests))

    def test_a_text_file_that_takes_several_requests(self):
        write_noise("tiny", {"v": (4, 4), "w": (4, 4)})
        self.dtensor("reshard", "tiny", "split", "--max-file-size", "64B", "--no-sync")
        index = Path("split/model.safetensors.index.json")
        index.write_text(" " * 9 * MIB + index.read_text())
        self.dtensor("diff", self.server.put_folder(self.key, Path("split")), "tiny")

    def test_faults_are_retried(self):
        self.large_model()
        self.dtensor("reshard", "large", "ranks", "--to", "a=3:S(0)", "--no-sync")
        faults = itertools.cycle([503, "cut", 429, "drop", 500, "cut", 502])
        seen = set()

        def every_first_try(method, target):
            is_new = (method, target) not in seen
            seen.add((method, target))
            return next(faults) if is_new else None

        self.proxy.fault = every_first_try
        self.dtensor("reshard", "large", f"{self.url}/ranks", "--to", "a=3:S(0)")
        self.assert_holds("ranks", "ranks")
        self.dtensor("diff", f"{self.url}/ranks", "large")

        self.proxy.fault = lambda _method, target: 503 if "partNumber=2" in target else None
        with mock.patch.dict(os.environ, AWS_MAX_ATTEMPTS="2"):
            self.refuses(
                ["reshard", "large", f"{self.url}/lost"], "failed 2 times", "throttling", status=1
            )
            self.proxy.fault = lambda _method, target: 500 if "prefix" in target else None
            self.refuses(["inspect", f"{self.url}/ranks"], "ListObjectsV2 failed", status=1)

    def test_errors_say_what_is_wrong_and_no_secret(self):
        write_noise("tiny", {"w": (4, 4)})
        url = self.server.put_folder(f"{self.key}/tiny", Path("tiny"))
        self.refuses(["inspect", "s3://absent/model"], "no bucket 'absent'")
        self.refuses(["inspect", f"{url}-other"], "no object or folder", "tiny-other")
        self.refuses(["inspect", "s3://"], "write s3://bucket/key")
        for misspelt in ("s3:/models/new", "S3://models/new"):
            self.refuses(["reshard", "tiny", misspelt], "is no URL")
        self.refuses(["reshard", "tiny", url], "exists", "--overwrite")
        self.refuses(["reshard", "tiny", self.url, "--overwrite"], "holds other folders")
        self.refuses(["reshard", url, f"{url}/inside"], "is in the source")
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        for variables, phrase in [
            (self.server.variables("reader"), "access is denied"),
            ({"AWS_SECRET_ACCESS_KEY": "wr0ng-s3cret"}, "access is denied"),
            ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no AWS credentials"),
            ({"AWS_ENDPOINT_URL": endpoint.replace("//", "//me:s3cret@")}, "no password"),
        ]:
            ran = jobs.run([jobs.DTENSOR, "reshard", "tiny", f"{self.url}/new"], variables)
            self.assertIn(phrase, ran.stderr)
            self.assertNotIn("s3cret", ran.stderr + ran.stdout)

    def test_settings_come_from_the_aws_files_too(self):
        write_noise("tiny", {"w": (4, 4)})
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        Path("config").write_text(
            "[profile lab]\r\nregion = eu-west-3\r\nendpoint_url = http://127.0.0.1:1\r\n"
            f"services = own\r\n[services own]\r\ns3 =\r\n  endpoint_url = {endpoint}/\r\n"
        )
        Path("keys").write_text(
            f"[lab]\naws_access_key_id=writer\naws_secret_access_key={KEYS['writer']}\n"
        )
        variables = dict.fromkeys(
            ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], ""
        )
        variables |= {
            "AWS_PROFILE": "lab",
            "AWS_CONFIG_FILE": "config",
            "AWS_SHARED_CREDENTIALS_FILE": "keys",
        }
        # A request for any other address would end at a closed port of this machine.
        variables |= dict.fromkeys(["https_proxy", "HTTPS_PROXY"], "http://127.0.0.1:1")
        with mock.patch.dict(os.environ, variables):
            self.dtensor("reshard", "tiny", self.url)
        self.dtensor("diff", "tiny", self.url)

    def test_an_object_that_changes_stops_the_run(self):
        self.large_model()
        url = self.server.put_folder(self.key, Path("large"))
        self.large_model(seed=1)
        reads = itertools.count()

        def replace_midway(method, target):
            if method == "GET" and "safetensors" in target and next(reads) == 4:
                self.server.put_folder(self.key, Path("large"))

        self.proxy.fault = replace_midway
        self.refuses(["reshard", url, "out", "--threads", "1"], "changed while")

    def test_a_kill_at_any_request_leaves_the_old_the_new_or_a_refusal(self):
        write_noise("old", {"w": (4, 6)})
        write_noise("new", {"w": (4, 6)}, seed=1)
        Path("new/config.json").write_text("{}")
        self.dtensor("reshard", "new", "expected", "--to", "a=2:S(0)")
        mine = ["notes.txt", "adapter_config.json", "adapter_model.safetensors"]
        for name in mine:
            Path("expected", name).write_text("{}")
        words = ["reshard", "new", f"{self.url}/out", "--to", "a=2:S(0)", "--overwrite"]
        states = set()
        for last in itertools.count():
            self.dtensor("reshard", "old", f"{self.url}/out", "--to", "a=3:S(1)", "--overwrite")
            for name in mine:
                self.server.put(f"{self.key}/out/{name}", b"{}")
            changes = itertools.count()
            if not self.kill_at(
                words, lambda method, _, n=changes, at=last: method != "GET" and next(n) == at
            ):
                break
            ran = {
                each: self.dtensor("diff", each, f"{self.url}/out", status=None)
                for each in ("old", "new")
            }
            whole = [each for each in ran if ran[each].returncode == 0]
            self.assertTrue(whole or "is unfinished" in ran["old"].stderr, ran["old"].stderr)
            states.add("".join(whole))
            self.dtensor(*words)
            self.assert_holds("out", "expected")
            self.assertEqual(self.server.unfinished_uploads(), 0)
        self.assertEqual(states, {"old", "", "new"})

    def test_a_run_that_begins_while_another_commits_gives_a_whole_checkpoint(self):
        for seed, name in enumerate(("old", "first", "second")):
            write_noise(name, {"w": (4, 6)}, seed)
        words = [self.url, "--to", "a=2:S(0)", "--overwrite"]
        has_begun, has_ended = threading.Event(), threading.Event()
        for last in range(4):
            self.dtensor("reshard", "old", *words)
            changes, later = itertools.count(), []
            has_begun.clear()
            has_ended.clear()

            def begin_second(method, target, changes=changes, later=later, last=last):
                # Once its parts are up, the changes are the journal's and the commit's.
                is_committing = (
                    sum("partNumber" in each for each in self.proxy.requests) >= 2
                    and "partNumber" not in target
                )
                if not later and is_committing and method != "GET" and next(changes) == last:
                    later.append(None)
                    later.append(jobs.start([jobs.DTENSOR, "reshard", "second", *words]))
                    has_begun.wait(30)
                elif later and "partNumber" in target and not has_begun.is_set():
                    has_begun.set()
                    has_ended.wait(30)

            self.proxy.reset()
            self.proxy.fault = begin_second
            self.dtensor("reshard", "first", *words, "--threads", "1", status=None)
            has_ended.set()
            self.assertEqual(jobs.finish(later[1]).returncode, 0)
            self.proxy.reset()
            self.dtensor("diff", "second", self.url)

    def test_a_finished_run_is_not_taken_for_what_is_there_now(self):
        write_noise("ours", {"w": (4, 6)})
        write_noise("theirs", {"w": (4, 6)}, seed=1)
        words = ["reshard", "ours", self.url, "--overwrite"]
        self.kill_at(words, lambda method, target: method == "DELETE" and target.endswith("/job"))
        self.dtensor("reshard", "theirs", "other")
        self.server.put_folder(self.key, Path("other"))
        self.dtensor(*words)
        self.dtensor("diff", "ours", self.url)

    def kill_upload_late(self, words):
        """Once the journal has at least four parts."""
        parts, began = itertools.count(1), []

        def is_due(_method, target):
            if "partNumber" in target and "tokenizer" not in target:
                time.sleep(0.25)
                began.append(next(parts))
            return len(began) >= 9

        self.assertTrue(self.kill_at(words, is_due))

    def test_an_upload_resumes_unless_the_source_or_the_options_differ(self):
        size = write_noise("large", {"a": (3001, 4001), "b": (5, 1), "c": (2503, 4003)})
        for name, layout in {"dcp": ["--format", "dcp"], "ranks": ["--to", "a=2:S(1)"]}.items():
            words = ["reshard", "large", f"{self.url}/{name}", *layout, "--threads", "3"]
            self.dtensor("reshard", "large", name, *layout, "--no-sync")
            self.kill_upload_late(words)
            self.assertEqual(self.server.keys(f"{self.key}/{name}"), [])
            self.dtensor(*words[:-2])
            self.assertLess(self.proxy.sent, size - 16 * MIB)
            self.assert_holds(name, name)

        words = ["reshard", "large", f"{self.url}/changed", "--threads", "3"]
        self.kill_upload_late([*words, "--format", "dcp"])
        self.kill_upload_late(words)
        write_noise("large", {"a": (3001, 4001), "b": (5, 1), "c": (2503, 4003)}, seed=1)
        self.dtensor(*words)
        self.dtensor("diff", "large", f"{self.url}/changed")

    def test_a_download_resumes(self):
        size = self.large_model()
        self.dtensor("reshard", "large", f"{self.url}/dcp", "--format", "dcp")
        self.dtensor("reshard", "large", "expected", "--to", "a=3:S(1)")
        words = ["reshard", f"{self.url}/dcp", "out", "--to", "a=3:S(1)"]
        self.proxy.reset()
        self.proxy.delay = 0.03
        self.kill_at([*words, "--threads", "1"], lambda *_: self.proxy.fetched > 0.8 * size)
        self.assertFalse(Path("out").exists())
        # Credentials that expire cost none of the work, in the companions or later.
        for name in ("tokenizer", "distcp"):
            self.proxy.fault = lambda method, target, name=name: (
                403
                if name in target and Path(".out.dtensor-partial/new").exists() and method == "GET"
                else None
            )
            self.dtensor(*words, status=1)
        self.proxy.reset()
        self.dtensor(*words)
        self.assertLess(self.proxy.fetched, size / 2)
        self.assertTrue(files_of("out") == files_of("expected"))
        self.assertEqual(list(Path().glob(".*")), [])

    def test_a_training_run_saves_and_resumes_there(self):
        Path("text").write_text("to and fro, " * 200)

        def train(ranks, *words):
            ran = jobs.run(
                [*jobs.launch(ranks), TRAIN, "text", "--steps", "2" if ranks == 4 else "4", *words]
            )
            self.assertEqual(ran.returncode, 0, ran.stderr)
            return [line for line in ran.stdout.splitlines() if "loss" in line]

        for place in ("run", self.url):
            train(4, "--mesh", "fsdp=2,tp=2", "--save", place)
        self.dtensor("diff", "run", self.url)
        losses = [
            [line.split()[:4] for line in train(2, "--resume", place)]
            for place in ("run", self.url)
        ]
        self.assertTrue(losses[0])
        self.assertEqual(*losses)

    def test_ranks_share_a_reshard(self):
        self.large_model()
        self.dtensor("reshard", "large", "expected", "--to", "a=3:S(0)", "--no-sync")
        for source, destination in ("large", f"{self.url}/ranks"), (f"{self.url}/ranks", "back"):
            self.dtensor(
                "launch",
                "-n",
                2,
                "--",
                jobs.DTENSOR,
                "reshard",
                source,
                destination,
                "--to",
                "a=3:S(0)",
            )
        self.assert_holds("ranks", "expected")
        self.assertTrue(files_of("back") == files_of("expected"))
