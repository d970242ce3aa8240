"""The commands of weight sync."""

import json
import socket
import uuid
from pathlib import Path

from testing import jobs
from testing.checkpoint_files import CommandTest, counting, load
from testing.tiny_models import llama, write_model


class SyncTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.name = f"policy {uuid.uuid4()}"
        self.weights, self.config = llama(heads=8, kv_heads=8, hidden=16, ffn=24, vocab=24)
        write_model(self.weights | {"optimizer.step": counting([])}, self.config, "hf")

    def publish(self, *words, **variables):
        drop = json.dumps([{"drop": "optimizer.*"}])
        command = [jobs.DTENSOR, "publish", self.name, "hf", "--transform", drop, "--json", *words]
        process = jobs.start(command, variables)
        self.addCleanup(lambda: (process.kill(), process.communicate()))
        self.assertEqual(json.loads(process.stdout.readline())["tensors"], len(self.weights))
        return process

    def test_a_checkpoint_comes_back_with_its_config(self):
        for meet in ([], ["--meet", "a folder"]):
            publisher = self.publish("--step", "-7", *meet)
            pull = ["pull", self.name, "out", "--overwrite", *meet]
            self.assertEqual(json.loads(self.dtensor(*pull, "--json").stdout)["step"], -7)
            self.assertEqual(load(Path("out/model.safetensors")), self.weights)
            self.assertEqual(json.loads(Path("out/config.json").read_text()), self.config)
            cut = ["--to", "tp=2:llama", "--transform", "fuse", "--overwrite"]
            self.dtensor("pull", self.name, "pulled", *meet, *cut)
            self.dtensor("reshard", "out", "resharded", *cut)
            self.dtensor("diff", "pulled", "resharded")
            self.refuses(["pull", self.name, "out", *meet], "--overwrite")
            publisher.terminate()
            self.assertEqual(publisher.wait(), 0)
            self.refuses([*pull, "--timeout", "50ms"], "no version of", self.name, status=1)

    def test_a_port_takes_the_secret_and_strangers_hold_nobody_up(self):
        meet = ["--meet", f"tcp://127.0.0.1:{jobs.free_port()}"]
        secret = {"DTENSOR_SECRET": "what only these two jobs know"}
        self.publish(*meet, **secret)
        with socket.create_connection(("127.0.0.1", int(jobs.free_port()))) as stranger:
            stranger.sendall(b"GET /")
            pull = [jobs.DTENSOR, "pull", self.name, "out", *meet]
            refused = jobs.run(pull, {"DTENSOR_SECRET": "a guess that is long enough"})
            self.assertIn("another secret", refused.stderr)
            self.assertFalse(Path("out").exists())
            self.assertEqual(jobs.run(pull, secret).returncode, 0)

    def test_a_name_has_one_publisher_on_a_host(self):
        self.publish()
        self.refuses(["publish", self.name, "hf"], "another job publishes", status=1)
        self.refuses(["publish", "other", "nowhere"], "nowhere")

    def test_a_links_plan_counts_its_bytes(self):
        steps = [{"drop": "optimizer.*"}, {"cast": "*", "to": "bf16"}]
        plan = ["plan", "--sync", "--tensors", "hf", "--from", "fsdp=4:fsdp", "--transform", steps]
        plan += ["--transform", "fuse", "--to", "dp=3,tp=2:llama"]
        whole = 2 * sum(len(array.values) for array in self.weights.values())
        norms = 2 * sum(len(array.values) for array in self.weights.values() if not array.shape[1:])
        near = json.loads(self.dtensor(*plan, "--json").stdout)
        self.assertEqual(near["bytes_from_publisher"], 3 * (whole + norms))
        link = ["--ranks-per-host", 8, "--inter-host-bandwidth", "1KB/s"]
        far = json.loads(self.dtensor(*plan, *link, "--json").stdout)
        self.assertEqual(far["bytes_from_publisher"], whole)
        self.assertEqual(far["bytes_relayed"], near["bytes_held"] - whole)
        self.assertAlmostEqual(far["pull_seconds"], whole / 1000, 2)
        self.assertIn("from replicas", self.dtensor(*plan, *link).stdout)
        self.refuses([*plan, "--rank", 6], "no rank 6")
