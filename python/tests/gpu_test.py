"""CUDA tensors, held to what PyTorch alone does with them on NCCL."""

import unittest
import uuid

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import dtensor.torch
from dtensor.sync import Publisher, Subscriber
from testing.torch_mlp import step, trainer, whole
from testing.torch_ranks import failure_of, needs_gpu, on_ranks


def fill_late(tensor, value):
    """Whatever doesn't follow the current stream reads the old values."""
    torch.cuda._sleep(200_000_000)
    tensor.fill_(value)


@needs_gpu
class OnGpus(unittest.TestCase):
    def test_accelerated_training_gives_pytorchs_bits(self):
        def body(rank):
            mesh = DeviceMesh("cuda", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
            plain, fast = (trainer(0, dp=mesh["dp"], tp=mesh["tp"]) for _ in range(2))
            for _ in range(3):
                expected = step(*plain)
                with dtensor.torch.accelerate():
                    torch.testing.assert_close(step(*fast), expected, rtol=0, atol=0)

        on_ranks(4, body, "nccl")

    def test_training_resumes_on_another_mesh_whoever_saved_or_loads(self):
        def body(rank):
            mesh = DeviceMesh("cuda", [0, 1])
            for path, save, load in [
                ("ours", dtensor.torch.save, lambda state, at: dcp.load(state, checkpoint_id=at)),
                ("theirs", lambda state, at: dcp.save(state, checkpoint_id=at), dtensor.torch.load),
            ]:
                before, after = trainer(0, dp=mesh), trainer(1, tp=mesh)
                step(*before)
                save(dict(zip("mo", get_state_dict(*before), strict=True)), path)
                load(state := dict(zip("mo", get_state_dict(*after), strict=True)), path)
                set_state_dict(*after, model_state_dict=state["m"], optim_state_dict=state["o"])
                torch.testing.assert_close(step(*after), step(*before))

        on_ranks(2, body, "nccl")

    def test_a_new_fused_optimiser_gets_its_state(self):
        def body(rank):
            def fused(seed):
                model, _ = trainer(seed)
                return model, torch.optim.AdamW(model.parameters(), fused=True)

            before, after = fused(0), fused(1)
            step(*before)
            dtensor.torch.save(dict(zip("mo", before, strict=True)), "saved")
            dtensor.torch.load(dict(zip("mo", after, strict=True)), "saved")
            torch.testing.assert_close(step(*after), step(*before), rtol=0, atol=0)

        on_ranks(1, body, "nccl")

    def test_every_call_follows_the_current_stream(self):
        name = uuid.uuid4().hex

        def body(rank):
            mesh = DeviceMesh("cuda", [0, 1])
            with torch.cuda.stream(torch.cuda.Stream()):
                x = DTensor.from_local(torch.zeros(256, 256), mesh, [Shard(0)])
                for value in (1, 2):
                    fill_late(x, value)
                    assert dtensor.torch.redistribute(x, mesh, [Shard(1)]).to_local().min() == value
                fill_late(x, 3)
                saving = dtensor.torch.save({"x": x}, "saved", background=True)
                x.zero_()
                saving.result()
                fill_late(x, 0)
                dtensor.torch.load({"x": x}, "saved")
                assert x.to_local().min() == 3
                y = DTensor.from_local(torch.zeros(512, 128), mesh, [Shard(1)])
                with Publisher(name, {"x": x}) as publisher, Subscriber(name, {"x": y}) as server:
                    fill_late(x, 4)
                    publisher.publish(1)
                    fill_late(y, 0)
                    server.pull(timeout=60)
                    assert y.to_local().min() == 4
                    dist.barrier()

        on_ranks(2, body, "nccl")

    def test_a_trainer_reaches_a_server_with_another_layout_and_dtype(self):
        name = uuid.uuid4().hex

        def body(rank):
            group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]
            mesh = DeviceMesh("cuda", [0, 1])
            seen = []
            if rank == 2:
                into = trainer(1)[0].bfloat16().state_dict()
                with Subscriber(name, into, group=group) as subscriber:
                    for _ in range(3):
                        subscriber.pull(timeout=60)
                        seen.append(whole(into.values()))
                        dist.barrier()
                return seen
            model, optimizer = trainer(0, dp=mesh)
            with Publisher(name, model.state_dict(), group=group) as publisher:
                for number in range(3):
                    seen.append([each.bfloat16() for each in step(model, optimizer)])
                    publisher.publish(number)
                    dist.barrier()
            return seen

        trained, _, served = on_ranks(3, body, "nccl")
        torch.testing.assert_close(served, trained, rtol=0, atol=0)

    def test_the_cpu_backend_refuses_them(self):
        def body(rank):
            tensor = torch.ones(2).cuda()
            assert "takes CPU tensors" in failure_of(lambda: dist.all_reduce(tensor))

        on_ranks(2, body)
