"""Unchanged PyTorch programs give gloo's results. A sum of two has one order, so exactly."""

import unittest

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor.torch
from testing.torch_mlp import mlp, tensor_parallel, whole
from testing.torch_ranks import on_ranks


def batch(seed):
    return torch.randn(4, 7, generator=torch.Generator().manual_seed(seed))


def train(model, seed):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(3):
        optimizer.zero_grad()
        model(batch(10 * step + seed)).square().mean().backward()
        optimizer.step()
    return whole(model.parameters())


class Programs(unittest.TestCase):
    def assert_as_on_gloo(self, body, ranks=2, accelerated=False):
        expected = on_ranks(ranks, body, "gloo")
        torch.testing.assert_close(on_ranks(ranks, body), expected, rtol=0, atol=0)
        for backend in ("gloo", "dtensor") if accelerated else ():
            with dtensor.torch.accelerate():
                torch.testing.assert_close(on_ranks(ranks, body, backend), expected, rtol=0, atol=0)

    def test_ddp(self):
        def body(rank):
            model = mlp()
            model[0].bias.data += rank
            model[0].unused = nn.Parameter(torch.ones(1))
            return train(
                nn.parallel.DistributedDataParallel(model, find_unused_parameters=True), rank
            )

        self.assert_as_on_gloo(body)

    def test_fsdp2_with_tensor_parallelism(self):
        def body(rank):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
            model = tensor_parallel(mlp(), mesh["tp"])
            for part in (model[0], model):
                fully_shard(part, mesh=mesh["dp"])
            return train(model, rank // 2)

        self.assert_as_on_gloo(body, 4, accelerated=True)

    def test_tensor_parallelism_with_a_cut_vocabulary(self):
        def body(rank):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9))
            plan = {
                "0": RowwiseParallel(
                    input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=False
                ),
                "1": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
            }
            parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
            model(torch.tensor([[0, 8, 3, 5]])).square().sum().backward()
            return whole(each.grad for each in model.parameters())

        self.assert_as_on_gloo(body, accelerated=True)

    def test_a_pipeline(self):
        def body(rank):
            stage = mlp()
            schedule = Schedule1F1B(
                PipelineStage(stage, rank, 3, torch.device("cpu")), 4, nn.MSELoss()
            )
            schedule.step(
                *([batch(0)] if rank == 0 else []), target=batch(1) if rank == 2 else None
            )
            return whole(each.grad for each in stage.parameters())

        self.assert_as_on_gloo(body, 3)

    def test_dcp_also_in_the_background(self):
        def body(rank):
            model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
            dcp.save(model.state_dict(), checkpoint_id="first")
            saving = dcp.async_save(
                model.state_dict(), checkpoint_id="second", process_group=dist.new_group()
            )
            trained = train(model, rank)
            saving.result()
            dcp.load(state := model.state_dict(), checkpoint_id="second")
            return trained, whole(state.values())

        self.assert_as_on_gloo(body)

    def test_torch_compile(self):
        def body(rank):
            model = tensor_parallel(mlp(), init_device_mesh("cpu", (2,)))
            return train(torch.compile(model, backend="aot_eager", fullgraph=True), 0)

        self.assert_as_on_gloo(body, accelerated=True)

    def test_it_can_be_named_for_cpus_and_started_again(self):
        def body(rank):
            for turn, backend in enumerate(["cpu:dtensor", "dtensor", "gloo"]):
                dist.destroy_process_group()
                dist.init_process_group(
                    backend, store=dist.FileStore(f"store{turn}", 2), rank=rank, world_size=2
                )
                rows = DTensor.from_local(
                    torch.tensor([rank + turn]), init_device_mesh("cpu", (2,)), [Shard(0)]
                )
                assert dtensor.torch.redistribute(
                    rows, None, [Replicate()]
                ).to_local().tolist() == [turn, turn + 1]
                dist.barrier()

        on_ranks(2, body)
