"""The backend's collectives, sends and receives, held to gloo's and to dense arithmetic."""

import functools
import itertools
import os
import time
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import dtensor.torch
from testing.torch_ranks import failure_of, on_ranks

Op = dist.ReduceOp
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
ARITHMETIC = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


def values(rank, *shape, dtype=torch.float32):
    """Small enough that every reduction is exact."""
    return torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def every_collective(group, dtype, length, is_async):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    root = dist.get_global_rank(group, size - 1)
    own = functools.partial(values, rank, dtype=dtype)
    empty = functools.partial(torch.zeros, dtype=dtype)
    results, works = [], []

    def call(function, result, *arguments, **options):
        results.append(result)
        works.append(function(*arguments, **options, group=group, async_op=is_async))

    call(dist.all_reduce, x := own(length), x)
    call(dist.broadcast, x := own(length, 2), x, root)
    call(dist.all_gather, out := [empty(length) for _ in range(size)], out, own(length))
    call(dist.all_gather_into_tensor, out := empty(size * length), out, own(length))
    call(dist.reduce_scatter_tensor, out := empty(length), out, own(size * length))
    call(dist.all_to_all_single, out := empty(size * length), out, own(size * length))
    sent, received = (
        [(rank + 2 * to) % 3 for to in range(size)],
        [(of + 2 * rank) % 3 for of in range(size)],
    )
    call(
        dist.all_to_all_single,
        out := empty(sum(received), length),
        out,
        own(sum(sent), length),
        received,
        sent,
    )
    is_root = rank == size - 1
    call(dist.reduce, (x := own(length), None)[not is_root], x, root)
    call(
        dist.gather,
        out := [empty(length) for _ in range(size)] if is_root else None,
        own(length),
        out,
        root,
    )
    call(
        dist.scatter, out := empty(length), out, list(own(size, length)) if is_root else None, root
    )
    call(dist.barrier, None)
    for work in reversed(works) if is_async else ():
        work.wait()
    return results


class Collectives(unittest.TestCase):
    def test_all_give_gloos_results_in_groups_and_in_the_background(self):
        def body(rank):
            groups = [dist.group.WORLD, dist.new_group([0, 2]), dist.new_group([1])]
            cases = [(dtype, 5, False) for dtype in INTEGERS + FLOATS]
            cases += itertools.product([torch.float32], (1, 7, 70_001), (False, True))
            return [
                every_collective(group, *case)
                for group in groups
                if dist.get_rank(group) >= 0
                for case in cases
            ]

        torch.testing.assert_close(on_ranks(3, body), on_ranks(3, body, "gloo"), rtol=0, atol=0)

    def test_every_reduction_of_every_dtype_is_the_dense_one(self):
        def body(rank):
            cases = [
                *itertools.product(
                    INTEGERS + FLOATS + [torch.bool, torch.int16], ARITHMETIC.items()
                )
            ]
            cases += itertools.product([*INTEGERS, torch.bool], BITWISE.items())
            cases += [(dtype, ("AVG", torch.add)) for dtype in FLOATS + [torch.complex128]]
            for (dtype, (name, combine)), is_async in itertools.product(cases, (False, True)):
                expected = functools.reduce(
                    combine, [values(each, 4, 3, dtype=dtype) for each in range(4)]
                )
                expected = expected / 4 if name == "AVG" else expected
                options = {"op": getattr(Op, name), "async_op": is_async}
                whole, part, at_root = (
                    values(rank, 4, 3, dtype=dtype),
                    torch.zeros(3, dtype=dtype),
                    values(rank, 4, 3, dtype=dtype),
                )
                works = [
                    dist.reduce_scatter_tensor(part, whole.clone().view(-1), **options),
                    dist.reduce(at_root, 1, **options),
                    dist.all_reduce(whole, **options),
                ]
                for work in works if is_async else ():
                    work.get_future().wait()
                assert whole.equal(expected) and part.equal(expected[rank]), (dtype, name)
                assert at_root.equal(expected if rank == 1 else values(rank, 4, 3, dtype=dtype))

        on_ranks(4, body)

    def test_tensors_may_be_uneven_empty_strided_aliased_or_of_any_dtype(self):
        def body(rank):
            parts = [torch.zeros(size, 2) for size in range(3)]
            dist.all_gather(parts, values(rank, rank, 2))
            assert all(part.equal(values(each, each, 2)) for each, part in enumerate(parts))
            dist.reduce_scatter(part := torch.zeros(rank), [torch.ones(size) for size in range(3)])
            assert part.tolist() == [3] * rank
            parts = [torch.zeros(each + rank) for each in range(3)]
            dist.all_to_all(
                parts, [torch.full([each + rank], 10.0 * rank + each) for each in range(3)]
            )
            assert [part.tolist() for part in parts] == [
                [10 * each + rank] * (each + rank) for each in range(3)
            ]
            dist.all_reduce(torch.zeros(0))

            whole = values(rank, 6, 4)
            dist.all_reduce(whole[:, 1::2] if rank else whole.t()[1::2].t(), async_op=True).wait()
            assert whole[:, 1::2].equal(sum(values(each, 6, 4) for each in range(3))[:, 1::2])
            assert whole[:, ::2].equal(values(rank, 6, 4)[:, ::2])
            whole = torch.full([3, 50_000], float(rank))
            dist.all_gather_into_tensor(whole.view(-1), whole[rank])
            assert whole.equal(torch.arange(3.0)[:, None].expand_as(whole))
            dist.all_reduce(weight := torch.nn.Parameter(torch.ones(2)))
            assert weight.tolist() == [3, 3]
            for dtype in (
                torch.uint16,
                torch.uint64,
                torch.float8_e4m3fn,
                torch.float8_e4m3fnuz,
                torch.complex128,
            ):
                dist.broadcast(x := values(rank, 5, dtype=dtype), 2)
                assert x.view(torch.uint8).equal(values(2, 5, dtype=dtype).view(torch.uint8))

        on_ranks(3, body)

    def test_sparse_objects_coalesced_and_functional_calls_give_gloos_results(self):
        def body(rank):
            dist.all_reduce(sparse := (values(rank, 6, 3) * (values(rank, 6, 1) > 2)).to_sparse(1))
            dist.all_gather_object(objects := [None] * 2, {"rank": "x" * rank})
            dist.all_reduce_coalesced(several := [values(rank, 3), values(rank, 2, 2)])
            dist.group.WORLD.monitored_barrier(timedelta(seconds=30))
            x, group = values(rank, 4, 2), dist.group.WORLD
            made = [
                functional.all_reduce(x, "max", group),
                functional.all_gather_tensor(x, 1, group),
                functional.reduce_scatter_tensor(x, "sum", 0, group),
                functional.all_to_all_single(x, None, None, group),
                functional.broadcast(x, 1, group),
            ]
            return objects, [each.tolist() for each in (sparse.to_dense(), *several, *made)]

        self.assertEqual(on_ranks(2, body), on_ranks(2, body, "gloo"))

    def test_groups_go_on_apart_and_a_dropped_work_still_runs(self):
        def body(rank):
            groups = [dist.new_group(), dist.new_group()]
            tensors = [torch.ones(3), torch.full([9], 2.0)]
            for at in (rank, 1 - rank):
                dist.all_reduce(tensors[at], group=groups[at], async_op=True)
            for group in groups:
                dist.barrier(group)
            work = dist.all_reduce(tensors[0], async_op=True)
            while not work.is_completed():
                pass
            return [each[0].item() for each in tensors]

        self.assertEqual(on_ranks(2, body), [[4, 4]] * 2)

    def test_a_callback_may_wait_for_other_futures(self):
        def body(rank):
            def total():
                return dist.all_reduce(torch.ones(1), async_op=True).get_future()

            time.sleep(0.1 * rank)
            nested = total().then(lambda _: total().wait()[0].item()).wait()
            time.sleep(0.1 * rank)
            first, second = total(), total()
            return nested, first.then(lambda _: second.wait()[0].item()).wait()

        self.assertEqual(on_ranks(2, body), [(2, 2)] * 2)

    def test_it_works_in_pytorchs_debug_mode_and_under_inference_mode(self):
        def body(rank):
            dist.set_debug_level(dist.DebugLevel.DETAIL)
            group = dist.new_group()
            with torch.inference_mode():
                bits = torch.tensor([1 + rank])
                dist.all_reduce(bits, Op.BXOR, async_op=True).get_future().wait()
            dist.all_reduce(total := torch.ones(1), group=group)
            return bits.item(), total.item()

        self.assertEqual(on_ranks(2, body), [(3, 2)] * 2)

    def test_tensors_in_shared_memory_are_like_others_and_outlive_the_group(self):
        def body(rank):
            own = dtensor.torch.empty([300, 1000], torch.bfloat16).copy_(values(rank, 300, 1000))
            if (child := os.fork()) == 0:
                del own
                os._exit(0)
            os.waitpid(child, 0)
            gathered = [torch.empty_like(own) for _ in range(2)]
            dist.all_gather(gathered, own)
            dist.all_reduce(own)
            assert dtensor.torch.empty([0, 3]).shape == (0, 3)
            if dist.get_backend() == "dtensor":
                dist.destroy_process_group()
            return [each.float().tolist() for each in (*gathered, own)]

        first, second = values(0, 300, 1000), values(1, 300, 1000)
        expected = [each.tolist() for each in (first, second, first + second)]
        for backend in ("dtensor", "gloo"):
            self.assertTrue(on_ranks(2, body, backend) == [expected] * 2)

    def test_the_short_all_reduce_is_pytorchs(self):
        def body(rank):
            pair = dist.new_group([0, 2])
            tensors = [values(rank, 3, 2), values(rank, 3, 2).t(), values(rank, 3)]
            for tensor, group in zip(tensors, [None, dist.group.WORLD, pair], strict=True):
                dtensor.torch.all_reduce(tensor, group=group)
            return [each.tolist() for each in tensors]

        self.assertEqual(on_ranks(3, body), on_ranks(3, body, "gloo"))

    def test_bad_arguments_are_refused_and_the_group_goes_on(self):
        def body(rank):
            failures = [
                failure_of(lambda: dist.all_reduce(torch.ones(2, dtype=torch.int32), Op.AVG)),
                failure_of(lambda: dist.all_reduce(torch.ones(2), Op.BXOR)),
                failure_of(lambda: dist.all_reduce(torch.ones(2, dtype=torch.uint32))),
                failure_of(lambda: dist.all_gather_into_tensor(torch.ones(5), torch.ones(2))),
                failure_of(
                    lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4), [1, 1], [2, 2])
                ),
            ]
            dist.barrier()
            return failures

        for failure, words in zip(
            on_ranks(2, body)[0],
            ["avg", "BXOR", "uint32", "not 2 times", "split sizes"],
            strict=True,
        ):
            self.assertIn(words, failure)


class PointToPoint(unittest.TestCase):
    def test_both_ends_may_send_first_beside_a_collective(self):
        def body(rank):
            after, before = (rank + 1) % 3, (rank - 1) % 3
            for length in (0, 1, 300_000):
                received = [torch.zeros(length), torch.zeros(length, 2)[:, 0]]
                operations = [
                    dist.P2POp(dist.isend, values(rank, length), peer) for peer in (after, before)
                ]
                operations += [
                    dist.P2POp(dist.irecv, *each)
                    for each in zip(received, (before, after), strict=True)
                ]
                works = dist.batch_isend_irecv(operations)
                dist.barrier()
                for work in works:
                    work.wait()
                assert received[0].equal(values(before, length)) and received[1].equal(
                    values(after, length)
                )

        on_ranks(3, body)

    def test_a_rank_may_end_right_after_its_transfer(self):
        def body(rank):
            for turn in range(40):
                group, x = dist.new_group(), torch.tensor([rank])
                dist.send(x, 1 - rank, group) if rank == turn % 2 else dist.recv(x, 1 - rank, group)
                dist.destroy_process_group(group)
                assert x.item() == turn % 2

        on_ranks(2, body)

    def test_tags_match_out_of_order_and_from_any_rank(self):
        def body(rank):
            if rank > 0:
                for work in [
                    dist.isend(torch.tensor([rank, tag, turn]), 0, tag=tag)
                    for turn in range(2)
                    for tag in range(3)
                ]:
                    work.wait()
                return dist.barrier()
            x = torch.zeros(3, dtype=torch.int64)
            for tag, sender, turn in itertools.product((2, 0), (2, 1), range(2)):
                dist.recv(x, sender, tag=tag)
                assert x.tolist() == [sender, tag, turn]
            seen = sorted((dist.recv(x, tag=1), *x.tolist()) for _ in range(4))
            assert seen == [(sender, sender, 1, turn) for sender in (1, 2) for turn in range(2)], (
                seen
            )
            dist.barrier()

        on_ranks(3, body)
