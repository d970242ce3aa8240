"""Each of PyTorch's private names that the package uses."""

import unittest
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import (
    DTensor,
    Replicate,
    Shard,
    _dispatch,
    _redistribute,
    init_device_mesh,
)
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor.torch
from dtensor.torch import _private
from testing.torch_ranks import on_ranks


class PrivateNames(unittest.TestCase):
    def test_groups_stores_and_specs(self):
        def body(rank):
            assert isinstance(_private.innermost_store(_private.default_store()), dist.FileStore)
            assert _private.timeout_of(dist.group.WORLD) == timedelta(seconds=77)
            waited = _private.arrived(functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD))
            assert type(waited) is torch.Tensor and waited.item() == 1

            mesh = init_device_mesh("cpu", (1, 1))
            x = DTensor.from_local(torch.ones(2, 3), mesh, [Shard(1), Shard(0)])
            spec = _private.spec_of(x)
            assert _private.shard_order(spec) == [1, 0]
            moved = _private.moved_spec(spec, mesh, [Replicate(), _StridedShard(0, split_factor=2)])
            assert _private.strides_mean_order(moved)
            assert [_private.split_factor(each) for each in moved.placements] == [None, 2]
            y = _private.wrap(
                _private.local_of(x).half(), _private.with_meta(moved, _private.spec_of(x.half()))
            )
            assert (y.shape, y.dtype, y.placements) == ((2, 3), torch.half, moved.placements)

        on_ranks(1, body, "gloo", timeout=77)

    def test_tracing_is_noticed(self):
        self.assertFalse(_private.is_transformed())
        self.assertFalse(_private.is_dispatch_watched() or _private.checks_collectives())
        with FakeTensorMode():
            self.assertTrue(_private.is_transformed() and _private.is_dispatch_watched())

    @unittest.skipUnless(_private.HAS_PYTHON_BACKENDS, "this PyTorch doesn't dispatch to us")
    def test_the_profiler_sees_a_short_call(self):
        def body(rank):
            with torch.autograd.profiler.profile() as profile:
                dist.all_reduce(torch.ones(1))
            assert _private.timeout_of(dist.group.WORLD) == timedelta(seconds=60)
            return [event.name for event in profile.function_events]

        self.assertIn("c10d::allreduce_", on_ranks(1, body)[0])

    def test_accelerate_refuses_a_pytorch_whose_names_have_changed(self):
        def renamed(tensor, source, target): ...

        def extended(local_tensor, current_spec, target_spec, *, in_place=False): ...

        original = _redistribute.redistribute_local_tensor
        modules = _private.hook_users()
        for changed in (renamed, extended, None):
            _private.replace_hook(modules, changed)
            self.addCleanup(_private.replace_hook, modules, original)
            self.assertRaisesRegex(
                dtensor.Error, "private names have changed", dtensor.torch.accelerate
            )
        _private.replace_hook(modules, original)
        with mock.patch.object(_dispatch, "redistribute_local_tensor", renamed):
            self.assertRaisesRegex(dtensor.Error, "different functions", dtensor.torch.accelerate)
