"""Saving and loading, with torch.distributed.checkpoint and torch.save at the other end."""

import fractions
import os
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor, init_device_mesh

import dtensor
from dtensor.torch import load, save
from testing.torch_mlp import step, trainer
from testing.torch_ranks import failure_of, on_ranks


def sharded(seed, kind):
    if kind == "fsdp":
        return trainer(seed, dp=init_device_mesh("cpu", (4,)))
    if kind == "whole":
        return trainer(seed)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return trainer(seed, dp=mesh["dp"] if kind == "both" else None, tp=mesh["tp"])


class Checkpoints(unittest.TestCase):
    def test_training_resumes_on_another_mesh_whoever_saved_or_loads(self):
        def their_save(state, path):
            dcp.save(state, checkpoint_id=path)

        def their_load(state, path):
            dcp.load(state, checkpoint_id=path)

        def body(rank):
            cases = [
                ("both", save, "fsdp", their_load),
                ("fsdp", their_save, "both", load),
                ("tp", save, "whole", load),
                ("whole", save, "tp", load),
            ]
            for at, (first, saver, second, loader) in enumerate(cases):
                before, after = sharded(0, first), sharded(1, second)
                step(*before)
                saver(
                    dict(zip(("model", "optim"), get_state_dict(*before), strict=True)), f"step{at}"
                )
                loader(
                    state := dict(zip(("model", "optim"), get_state_dict(*after), strict=True)),
                    f"step{at}",
                )
                set_state_dict(
                    *after, model_state_dict=state["model"], optim_state_dict=state["optim"]
                )
                torch.testing.assert_close(step(*after), step(*before))

        for backend in ("dtensor", "gloo"):
            on_ranks(4, body, backend)

    def test_a_new_optimiser_gets_its_state_from_any_format(self):
        def body(rank):
            before = trainer(0)
            step(*before)
            save({"model": before[0], "optim": before[1]}, "ours")
            if rank == 0:
                torch.save(
                    {"model": before[0].state_dict(), "optim": before[1].state_dict()}, "theirs.pt"
                )
            dist.barrier()
            expected = step(*before)
            for path in ("ours", "theirs.pt"):
                after = sharded(1, "fsdp")
                load({"model": after[0], "optim": after[1]}, path)
                torch.testing.assert_close(step(*after), expected)

        on_ranks(4, body)

    def test_pytorch_reads_back_every_kind_of_entry(self):
        def state():
            tensors = [
                torch.arange(6).to(dtype)
                for dtype in (torch.uint32, torch.complex64, torch.bool, torch.float8_e4m3fnuz)
            ]
            return {
                "step": 7,
                "nested": {"list": [1, "é", None], "tensors": tensors},
                "empty": torch.zeros(0, 3),
                "t": torch.arange(6.0).view(2, 3).t(),
            }

        def body(rank):
            addends = DTensor.from_local(torch.ones(3), init_device_mesh("cpu", (2,)), [Partial()])
            own = {f"stage{rank}": {"w": torch.full([2], rank), "name": str(rank)}, "sum": addends}
            save(state() | own, "saved")
            dcp_to_torch_save("saved", f"{rank}.pt")
            theirs = torch.load(f"{rank}.pt")
            assert all(repr(theirs[key]) == repr(value) for key, value in state().items()), theirs
            assert (
                theirs["stage1"]["name"],
                theirs["stage1"]["w"].tolist(),
                theirs["sum"].tolist(),
            ) == ("1", [1, 1], [2] * 3)
            blank = state() | {"step": 0}
            blank["nested"] = {
                "list": [],
                "tensors": [torch.zeros_like(each) for each in blank["nested"]["tensors"]],
            }
            load(blank, "saved")
            assert repr(blank) == repr(state())

        on_ranks(2, body)

    def test_a_model_loads_through_a_transform_with_ties_and_another_dtype(self):
        def body(rank):
            whole = torch.randn(7, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
            if rank == 0:
                torch.save(
                    {"a": whole[:3].clone(), "b": whole[3:].clone(), "unused": whole}, "model.pt"
                )
                dtensor.reshard("model.pt", "cut", to="tp=3:S(0)")
                dtensor.reshard("model.pt", "hf")
            dist.barrier()
            for path in ("model.pt", "cut", "hf"):
                tied = distribute_tensor(
                    torch.zeros(7, 4), init_device_mesh("cpu", (2,)), [Shard(1)]
                )
                load(
                    {"head": tied.detach(), "ab": tied},
                    path,
                    transform={"fuse": ["a", "b"], "into": "ab"},
                )
                assert tied.full_tensor().equal(whole.float())

        on_ranks(2, body)

    def test_copies_that_differ_are_the_first_ranks_if_asked(self):
        def body(rank):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]

            def state(value):
                plain = {f"t{at}": torch.full([3], value) for at in range(4)}
                return plain | {
                    "cut": DTensor.from_local(torch.tensor([value]), mesh, [Shard(0)]),
                    "n": value,
                }

            save(state(rank), "saved", first_replica=True)
            load(loaded := state(9), "saved")
            assert loaded.pop("cut").full_tensor().tolist() == [0, 1] and loaded.pop("n") == 0
            assert not any(each.any() for each in loaded.values())

        on_ranks(4, body)

    def test_a_background_save_holds_the_values_of_its_call(self):
        def body(rank):
            w = DTensor.from_local(
                torch.full([1 << 20], 1.0 + rank), init_device_mesh("cpu", (2,)), [Shard(0)]
            )
            futures = []
            for at in range(2):
                futures.append(save({"w": w}, f"step{at}", background=True))
                w += 2
                dist.barrier()
            for at, future in enumerate(futures):
                future.result()
                assert torch.from_dlpack(dtensor.open(f"step{at}")["w"][:: 1 << 20]).tolist() == [
                    1 + 2 * at,
                    2 + 2 * at,
                ]
            with self.assertLogs("dtensor"):
                assert "overwrite" in failure_of(save({"w": w}, "step0", background=True).result)

        on_ranks(2, body)

    def test_a_failure_on_one_rank_is_raised_on_all_and_the_job_goes_on(self):
        def body(rank):
            good = {"model": {"w": torch.ones(4)}, "code": fractions.Fraction(1, 3)}
            step(*(trained := trainer(0)))
            save(good | {"optim": trained[1]}, "saved")
            for words, call in {
                "overwrite": lambda: save(good, "saved"),
                "different shapes": lambda: save({"w": torch.ones(1 + rank)}, "other"),
                "to_empty": lambda: save(
                    {"w": torch.ones(1, device="meta" if rank else "cpu")}, "other"
                ),
                "different values for 'w'": lambda: save(
                    {"w": torch.tensor([rank, 1 - rank])}, "other"
                ),
                "different values for 'epoch'": lambda: save({"epoch": rank}, "other"),
                "pickled whole": lambda: save({"a": {"model": nn.Linear(2, 2)}}, "other"),
                "would lose its state": lambda: load(
                    {"optim": trainer(0)[1].state_dict()}, "saved"
                ),
                "it has 'model.w'": lambda: load({"w": torch.ones(4)} if rank else {}, "saved"),
                "f32[4] in the checkpoint": lambda: load(
                    {"model.w": torch.ones(4 + rank)}, "saved"
                ),
                "but i32 here": lambda: load(
                    {"model.w": torch.ones(4, dtype=torch.int32)}, "saved"
                ),
                "weights_only=False": lambda: load({"code": None}, "saved"),
            }.items():
                assert words in (failure := failure_of(call)), failure
            assert not os.path.exists("other")
            load(state := {"code": None}, "saved", weights_only=False)
            assert state["code"] == good["code"]

        on_ranks(2, body)

    def test_one_process_needs_no_group_and_damage_is_found(self):
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "saved"
        save({"w": torch.arange(100.0)}, path)
        load(state := {"w": torch.zeros(100)}, path)
        self.assertTrue(state["w"].equal(torch.arange(100.0)))
        (file,) = path.glob("*.distcp")
        file.write_bytes(file.read_bytes().replace(state["w"][50:52].numpy().tobytes(), bytes(8)))
        self.assertRaises(dtensor.DamagedCheckpointError, load, state, path)
