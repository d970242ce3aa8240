"""A model's way from a disk through S3 and PyTorch's ranks, and back, with a kill in each step."""

import multiprocessing
import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import dtensor
from dtensor.torch import load, save
from testing.s3_server import BUCKET, S3Server
from testing.torch_ranks import on_ranks

S3 = f"s3://{BUCKET}"


class RoundTrip(unittest.TestCase):
    def model(self):
        return Path(__file__).parents[2] / "testing/golden/causal_lms/llama"

    def test_a_model_keeps_every_bit_through_s3_and_kills(self):
        model = self.model()
        weights = load_file(model / "model.safetensors")
        half = sum(each.nbytes for each in weights.values()) // 2
        server = S3Server(os.environ["WEED"])
        self.addCleanup(server.close)
        self.enterContext(mock.patch.dict(os.environ, server.variables()))
        back = Path(self.enterContext(tempfile.TemporaryDirectory()), "back")

        def has_sent_half(method, _target):
            return method != "GET" and server.proxy.sent > half

        def has_fetched_half(_method, _target):
            return server.proxy.fetched > half

        def reshard(is_due, *words):
            command = ["dtensor", "reshard", *map(str, words)]
            self.assertTrue(server.proxy.kill_at(command, is_due))
            self.assertEqual(os.spawnvp(os.P_WAIT, "dtensor", command), 0)
            server.proxy.reset()

        def load_and_save(_rank):
            mesh = init_device_mesh("cpu", (2,))
            state = {
                name: distribute_tensor(
                    torch.zeros_like(each),
                    mesh,
                    [Shard(1) if each.dim() > 1 else Replicate()],
                    src_data_rank=None,
                )
                for name, each in weights.items()
            }
            load(state, f"{S3}/tp3")
            assert all(torch.equal(state[name].full_tensor(), weights[name]) for name in weights)
            save(state, f"{S3}/saved")

        def kill_ranks():
            for rank in multiprocessing.active_children():
                rank.kill()

        reshard(has_sent_half, model, f"{S3}/dcp", "--format", "dcp")
        reshard(has_sent_half, f"{S3}/dcp", f"{S3}/tp3", "--to", "tp=3:auto")
        for is_due in (has_fetched_half, has_sent_half):
            with server.proxy.killing(is_due, kill_ranks) as due:
                on_ranks(2, load_and_save, may_die=True)
            self.assertTrue(due.is_set())
        on_ranks(2, load_and_save)
        server.proxy.reset()
        reshard(has_fetched_half, f"{S3}/saved", back)

        found = load_file(back / "model.safetensors")
        self.assertEqual(found.keys(), weights.keys())
        self.assertTrue(all(torch.equal(found[name], weights[name]) for name in weights))
        self.assertEqual(server.unfinished_uploads(), 0)
        dtensor.reshard(f"{S3}/tp3", back.with_name("again"))
        self.assertEqual(
            load_file(back.with_name("again") / "model.safetensors").keys(), weights.keys()
        )
