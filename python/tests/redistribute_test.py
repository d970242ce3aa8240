"""Seeded sweeps of layout pairs, held to dense tensors and to PyTorch's own cuts and gathers."""

import itertools
import math
import random
import unittest
from unittest import mock

import torch
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor
import dtensor.torch
from dtensor.torch import _messages, redistribute, redistribute_state
from testing.torch_ranks import device, failure_of, needs_gpu, on_ranks

BACKENDS = ("dtensor", "gloo")
S0, S1, R, P = Shard(0), Shard(1), Replicate(), Partial()


def counting(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) % 23).view(shape).to(dtype)


def cut(whole, mesh, placements):
    """With unequal addends, whose reduction is exact."""
    local = distribute_tensor(
        whole, mesh, [R if each.is_partial() else each for each in placements], src_data_rank=None
    ).to_local()
    for axis, placement in enumerate(placements if mesh.get_coordinate() is not None else ()):
        at, size = mesh.get_local_rank(axis), mesh.size(axis)
        if placement in (P, Partial("avg")):
            share = local * size if placement != P else local
            local = share - (size - 1) if at == 0 else torch.ones_like(local)
        elif placement.is_partial():
            local = local - (at + 1) % size
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def check(result, whole, mesh, placements, case=None):
    assert (result.device_mesh, result.placements, result.shape) == (
        mesh,
        tuple(placements),
        whole.shape,
    ), case
    if mesh.get_coordinate() is None:
        assert result.to_local().numel() == 0, case
    elif any(each.is_partial() for each in placements):
        # NCCL's average rounds each addend's share, where a sum is exact.
        axes = [axis for axis, each in enumerate(placements) if each == Partial("avg")]
        summed = [P if axis in axes else each for axis, each in enumerate(placements)]
        total = DTensor.from_local(
            result.to_local(), mesh, summed, shape=whole.shape, stride=whole.stride()
        )
        assert total.full_tensor().equal(whole * math.prod(map(mesh.size, axes))), case
    else:
        assert result.to_local().equal(cut(whole, mesh, placements).to_local()), case


def calling_as_on_nccl():
    """Has gloo carry the calls that NCCL would get, which has no tags."""
    made = _messages.Wire.__init__

    def as_nccl(wire, group, ranks, backend, device, tag):
        made(wire, group, ranks, "nccl", device, 0)

    return mock.patch.object(_messages.Wire, "__init__", as_nccl)


class OnAnyBackend:
    def on_each_backend(self, ranks, body):
        for backend in self.backends:
            with self.subTest(backend):
                on_ranks(ranks, body, backend)

    def test_all_pairs_of_a_2x2_mesh_match_full_tensor(self):
        def body(rank):
            mesh = init_device_mesh(device(), (2, 2))
            layouts = list(itertools.product([S0, S1, R, P], repeat=2))
            for shape, source in itertools.product([(8, 4), (5, 1)], layouts):
                x = cut(counting(*shape), mesh, source)
                whole = x.full_tensor()
                for target in layouts:
                    check(
                        redistribute(x, mesh, target), whole, mesh, target, (shape, source, target)
                    )

        self.on_each_backend(4, body)

    def test_a_sweep_of_meshes_shapes_dtypes_and_budgets(self):
        def body(rank):
            grids = [
                [0, 1, 2, 3],
                [[0, 1], [2, 3]],
                [[0, 2], [1, 3]],
                [1, 2, 3],
                [0, 1],
                [2, 3],
                [[0], [3]],
                [2],
            ]
            meshes = [DeviceMesh(device(), grid) for grid in grids]
            seeded = random.Random(17)
            for case in range(250):
                shape = [
                    seeded.choice([0, 1, 3, 8, 13, 40][case % 5 > 0 :])
                    for _ in range(seeded.randint(0, 3))
                ]
                dtype = seeded.choice(
                    [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64]
                )
                kinds = (
                    [P]
                    if dtype.is_complex
                    else [P, Partial("max")] + [Partial("avg")] * (dtype == torch.float32)
                )
                options = [R, seeded.choice(kinds), *(Shard(dim) for dim in range(len(shape)))]
                source, target = seeded.choices(meshes, k=2)
                # PyTorch loses a scalar's shape outside its mesh.
                source = source if shape else meshes[case % 3]
                held, wanted = (
                    [seeded.choice(options) for _ in range(mesh.ndim)] for mesh in (source, target)
                )
                whole = counting(*shape, dtype=dtype)
                if dtype.is_complex:
                    wanted = [R if each.is_partial() else each for each in wanted]
                moved = redistribute(
                    cut(whole, source, held), target, wanted, memory=seeded.choice([None, "4KiB"])
                )
                check(
                    moved, whole, target, wanted, (case, shape, dtype, source, held, target, wanted)
                )

        self.on_each_backend(4, body)

    def test_rows_of_a_mesh_may_differ_in_their_shards_or_their_order(self):
        def with_uneven_shards(rank):
            grid = init_device_mesh(device(), (2, 2))
            for whole in (counting(7, 4), counting(8, 4)):
                with dtensor.torch.accelerate():
                    moved = cut(whole, grid, [S0, S0]).redistribute(grid, [S0, R], async_op=True)
                check(moved, whole, grid, [S0, R])

        def with_one_row_reversed(rank):
            snake, whole = DeviceMesh(device(), [[0, 1], [3, 2]]), counting(64, 64)
            with dtensor.torch.accelerate(memory="4KiB"):
                moved = cut(whole, snake, [R, P]).redistribute(snake, [R, S0], async_op=True)
            assert moved.to_local().equal(whole.chunk(2)[snake.get_coordinate()[1]])

        self.on_each_backend(4, with_uneven_shards)
        self.on_each_backend(4, with_one_row_reversed)

    def test_strided_shards_and_any_shard_order(self):
        def body(rank):
            grid, line = init_device_mesh(device(), (2, 2)), init_device_mesh(device(), (4,))
            strided = [
                (grid, [_StridedShard(0, split_factor=2), S0]),
                (grid, [S1, _StridedShard(0, split_factor=3)]),
                (line, [_StridedShard(0, split_factor=2)]),
            ]
            for (mesh, placements), rows, other in itertools.product(
                strided, (24, 13, 3), ([S0, S0], [S1, R], [R, R])
            ):
                whole = counting(rows, 3)
                check(
                    redistribute(cut(whole, mesh, placements), grid, other),
                    whole,
                    grid,
                    other,
                    (placements, rows),
                )
                check(
                    redistribute(cut(whole, grid, other), mesh, placements),
                    whole,
                    mesh,
                    placements,
                    (placements, rows),
                )

            whole = counting(7, 2)
            meta = cut(whole, grid, [S0, S0])._spec.tensor_meta
            spec = DTensorSpec(grid, (S0, S0), meta, shard_order=(ShardOrderEntry(0, (1, 0)),))
            backwards = DTensor(
                whole.chunk(2)[rank % 2].chunk(2)[rank // 2], spec, requires_grad=False
            )
            check(redistribute(backwards, grid, [S0, S0]), whole, grid, [S0, S0])

        self.on_each_backend(4, body)

    def test_other_partials_dtypes_and_strides(self):
        def body(rank):
            mesh = init_device_mesh(device(), (2,))
            whole = counting(6, 4)
            norm = torch.linalg.vector_norm(cut(whole, mesh, [S0]))
            torch.testing.assert_close(redistribute(norm, mesh, [R]).to_local(), whole.norm())
            check(
                redistribute(cut(whole, mesh, [S0]).t(), mesh, [Shard(-2)]), whole.t(), mesh, [S0]
            )
            for dtype in (torch.bool, torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2fnuz):
                rows = DTensor.from_local(whole.chunk(2)[rank].to(dtype), mesh, [S0])
                for target, expected in ((S1, whole.chunk(2, 1)[rank]), (R, whole)):
                    moved = redistribute(rows, mesh, [target]).to_local()
                    assert moved.dtype == dtype and moved.float().equal(expected.to(dtype).float())

        self.on_each_backend(2, body)

    def test_reductions_keep_nans_bools_and_the_range_of_narrow_types(self):
        def body(rank):
            mesh = DeviceMesh(device(), [0, 1, 2])
            nans = torch.where(torch.arange(96) % 3 == rank, torch.nan, 1.0)
            large = torch.tensor([6e4, 6e4, -6e4], dtype=torch.float16).roll(rank).repeat(32)
            for local, kind, expected in [
                (nans, "max", torch.nan),
                (nans, "min", torch.nan),
                (large, "sum", 6e4),
                (large.abs(), "avg", 6e4),
                (torch.full((96,), True), "sum", True),
                (torch.full((96,), -40, dtype=torch.int8), "sum", -120),
                (torch.full((96,), 80, dtype=torch.uint8), "sum", 240),
                (torch.full((96,), 10000, dtype=torch.int16), "sum", 30000),
            ]:
                for target in (R, S0):
                    addends = DTensor.from_local(local, mesh, [Partial(kind)])
                    result = redistribute(addends, mesh, [target]).to_local()
                    torch.testing.assert_close(
                        result, torch.full_like(result, expected), rtol=0, atol=0, equal_nan=True
                    )
                    assert result.dtype != torch.bool or result.view(torch.uint8).eq(1).all()

        self.on_each_backend(3, body)

    def test_gradients_are_the_dense_ones_within_and_between_meshes(self):
        def body(rank):
            grid, line = init_device_mesh(device(), (2, 2)), DeviceMesh(device(), [1, 2, 3])
            whole = counting(5, 6)
            for held, (mesh, wanted) in itertools.product(
                [[S0, S1], [P, S0], [R, R]], [(grid, [S1, R]), (line, [S0])]
            ):
                x = cut(whole, grid, held).detach().requires_grad_()
                y = redistribute(x, mesh, wanted)
                y.backward(cut(2 * whole, mesh, wanted))
                check(x.grad, 2 * whole, grid, [R if each == P else each for each in held])
            x = cut(whole, grid, [S0, S1]).requires_grad_()
            (first,) = torch.autograd.grad(
                redistribute(x, grid, [S1, R]).pow(3).sum(), x, create_graph=True
            )
            assert torch.autograd.grad(first.sum(), x)[0].full_tensor().equal(6 * whole)

        self.on_each_backend(4, body)

    def test_a_state_dict_moves_as_one_batch(self):
        def body(rank):
            grid, line = init_device_mesh(device(), (2, 2)), DeviceMesh(device(), [0, 1, 3])
            wholes = [
                counting(size, 5, dtype=[torch.float32, torch.int16, torch.bfloat16][size % 3])
                for size in range(12)
            ]
            state = {
                "step": 7,
                "layers": [
                    {"w": cut(whole, grid, [P if len(whole) % 3 == 0 else S1, S0])}
                    for whole in wholes
                ],
            }
            like = {"layers": [{"w": cut(whole, line, [S1])} for whole in wholes]}
            state["whole"], like["whole"] = cut(wholes[3], grid, [S0, S1]), torch.empty(3, 5)
            moved = redistribute_state(state, like=like)
            assert moved["step"] == 7 and moved["whole"].equal(wholes[3])
            for whole, layer in zip(wholes, moved["layers"], strict=True):
                check(layer["w"], whole, line, [S1])

        self.on_each_backend(4, body)

    def test_mistakes_are_named_on_every_rank(self):
        def body(rank):
            both, first = init_device_mesh(device(), (2,)), DeviceMesh(device(), [0])
            x = cut(counting(4, 4), both, [S0])
            unknown_shape = DTensor.from_local(torch.ones(4 * (1 - rank)), first, [S0])
            wrong_part = DTensor.from_local(torch.ones(3), both, [S0], shape=(4,), stride=(1,))
            for words, call in {
                "one placement for each": lambda: redistribute(x, both, [R, R]),
                "doesn't fit": lambda: redistribute(x, both, [Shard(2)]),
                "takes a DTensor": lambda: redistribute(torch.ones(2), both, [R]),
                "at least 1024": lambda: redistribute(x, both, [R], memory=5),
                "its placements give": lambda: redistribute(wrong_part, both, [R]),
                "rank 0 and rank 1 ask for different moves": lambda: redistribute(
                    unknown_shape, both, [R]
                ),
                "no tensor 'a'": lambda: redistribute_state({"a": x}, like={}),
                "different moves; give": lambda: redistribute_state(
                    {str(rank): x}, like={str(rank): x}
                ),
            }.items():
                assert words in (failure := failure_of(call)), failure

        self.on_each_backend(2, body)


class Redistribute(OnAnyBackend, unittest.TestCase):
    backends = BACKENDS

    def test_gloo_carries_the_fewest_bytes_within_the_budget(self):
        def body(rank):
            mesh = init_device_mesh("cpu", (2, 2))
            x = cut(counting(128, 128), mesh, [S0, S1])
            rounds = []
            start = _messages.Wire.start

            def counted(wire, sends, receives):
                rounds.append(sum(message.nbytes for _, message in receives))
                return start(wire, sends, receives)

            with mock.patch.object(_messages.Wire, "start", counted):
                redistribute(x, mesh, [S1, S0], memory=8192)
            return rounds

        # Ranks 1 and 2 swap their quarters, and the others have theirs.
        rounds = on_ranks(4, body, "gloo")
        self.assertEqual([sum(each) for each in rounds], [0, 16384, 16384, 0])
        self.assertLessEqual(max(rounds[1]), 8192 // 2)

    def test_the_calls_that_it_would_make_on_nccl_work_on_gloo(self):
        def body(rank):
            run, kinds = _messages.Collective.run, set()

            def noted(collective, *tensors):
                kinds.add((collective._kind, collective.needs_buffer))
                run(collective, *tensors)

            with calling_as_on_nccl(), mock.patch.object(_messages.Collective, "run", noted):
                mesh, whole = init_device_mesh("cpu", (2, 2)), counting(8, 4)
                for source, target in itertools.product(
                    itertools.product([S0, S1, R, P], repeat=2),
                    itertools.product([S0, S1, R], repeat=2),
                ):
                    check(
                        redistribute(cut(whole, mesh, source), mesh, target),
                        whole,
                        mesh,
                        target,
                        (source, target),
                    )
            return kinds

        expected = {
            *itertools.product(["all_gather", "reduce_scatter"], [False, True]),
            ("all_reduce", False),
        }
        self.assertEqual(on_ranks(4, body, "gloo"), [expected] * 4)


class RedistributeAsOnNccl(OnAnyBackend, unittest.TestCase):
    def on_each_backend(self, ranks, body):
        with calling_as_on_nccl():
            on_ranks(ranks, body, "gloo")


@needs_gpu
class RedistributeOnGpus(OnAnyBackend, unittest.TestCase):
    backends = ("nccl",)


class Accelerate(unittest.TestCase):
    def test_explicit_and_implicit_moves_use_the_planner_until_undone(self):
        def body(rank):
            mesh, whole = init_device_mesh("cpu", (2, 2)), counting(6, 6)
            a, b = cut(whole, mesh, [S0, S1]), cut(whole, mesh, [S1, S0])
            run = dtensor.torch._moves.Batch.run
            with mock.patch.object(
                dtensor.torch._moves.Batch, "run", autospec=True, side_effect=run
            ) as spy:
                dtensor.torch.accelerate()
                acceleration = dtensor.torch.accelerate()
                check(a.redistribute(mesh, [S1, S0]), whole, mesh, [S1, S0])
                assert spy.call_count == 1
                total = a + b
                assert spy.call_count > 1
                acceleration.undo()
                spy.reset_mock()
                assert total.full_tensor().equal(2 * whole) and spy.call_count == 0

        for backend in BACKENDS:
            on_ranks(4, body, backend)

    def test_partials_that_stay_keep_their_own_addends(self):
        def body(rank):
            mesh = init_device_mesh("cpu", (2, 2))
            for held, wanted in [
                ([P, S0], [P, R]),
                ([P, P], [P, R]),
                ([P, P], [S1, P]),
                ([S0, P], [S1, P]),
            ]:
                x = cut(counting(6, 5), mesh, held)
                expected = x.redistribute(mesh, wanted).to_local()
                with dtensor.torch.accelerate():
                    assert x.redistribute(mesh, wanted).to_local().equal(expected), (held, wanted)

        on_ranks(4, body)
