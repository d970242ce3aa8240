"""PyTorch's collectives on one native world, under the names that PyTorch calls."""

import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from dtensor import _native
from dtensor._errors import Error, InvalidInputError
from dtensor.torch import _private
from dtensor.torch._layouts import DTYPES
from dtensor.torch._short_calls import REDUCTIONS, ShortCalls, is_plain
from dtensor.torch._work import Work, backend_error, latest, seconds_in

Tensor: TypeAlias = Any
Options: TypeAlias = Any

_OPS = dist.ReduceOp.RedOpType
_BITWISE = {_OPS.BAND: torch.bitwise_and, _OPS.BOR: torch.bitwise_or, _OPS.BXOR: torch.bitwise_xor}
_INTEGERS = {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}


def reals(tensor: Tensor) -> int:
    """A complex element travels as two."""
    return 2 if tensor.is_complex() else 1


def usable(tensor: Tensor) -> Tensor:
    tensor = _private.arrived(tensor)
    if not tensor.is_cpu:
        raise InvalidInputError(
            f"the backend takes CPU tensors, and this one is on {tensor.device}; use"
            ' "cpu:dtensor,cuda:nccl", which needs PyTorch 2.14'
        )
    if tensor.layout is not torch.strided:
        raise InvalidInputError("only all_reduce takes a sparse tensor; make it dense")
    return tensor


class Batch:
    """The native calls of one collective, which take contiguous tensors, and what follows them."""

    def __init__(self, world: _native.World, in_background: bool) -> None:
        self.world = world
        self.in_background = in_background
        self.calls: list[_native.Call] = []
        self.kept: list[Tensor] = []
        self.last_steps: list[Callable[[], object]] = []

    def read(self, tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            tensor = usable(tensor).detach().resolve_conj().resolve_neg().contiguous()
        self.kept.append(tensor)
        return tensor

    def written(self, tensor: Tensor) -> Tensor:
        packed = self.read(tensor)
        if packed is not tensor and packed.data_ptr() != (target := usable(tensor)).data_ptr():
            self.last_steps.append(lambda: target.detach().copy_(packed))
        return packed

    def call(self, method: Callable[..., _native.Call | None], *arguments: object) -> None:
        if (call := method(*arguments, self.in_background)) is not None:
            self.calls.append(call)

    def finish(self) -> None:
        # Later steps make what earlier ones copy out.
        for step in reversed(self.last_steps):
            step()


def _reduction(op: Any, tensor: Tensor) -> str | None:
    """None for a bitwise one."""
    name = REDUCTIONS.get(op)
    if name is not None and (
        tensor.dtype in DTYPES or (tensor.is_complex() and name in ("sum", "avg"))
    ):
        return name
    if op in _BITWISE and tensor.dtype in _INTEGERS:
        return None
    raise InvalidInputError(f"can't use ReduceOp.{op.name} on {tensor.dtype}")


def _op_of(options: Options) -> Any:
    op = _OPS.SUM if options is None else getattr(options, "reduceOp", options)
    return getattr(op, "op", op)


def _only(tensors: Sequence[Any]) -> Any:
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise InvalidInputError(f"give one tensor on each rank, not {len(tensors)}")
    return tensors[0]


class Collectives(ShortCalls):
    """Every method starts its native calls on a Batch, and returns the Work for them."""

    _rank: int
    timeout: float

    def _run(
        self, options: Options, results: list[Tensor], start: Callable[[Batch], object]
    ) -> Work:
        limit = seconds_in(getattr(options, "timeout", None))
        batch = Batch(self._world, getattr(options, "asyncOp", True))
        try:
            if limit is None or batch.in_background:
                start(batch)
            else:
                self._world.set_timeout(limit)
                try:
                    start(batch)
                finally:
                    self._world.set_timeout(self.timeout)
        except Error as error:
            raise backend_error(error, self._pending.ranks) from None
        finally:
            finish = batch.finish if batch.last_steps else None
            work = Work(self._pending, results, batch.calls, batch.kept, finish)
            if batch.calls:
                self._pending.add(work)
        if not batch.in_background:
            work.wait()
        elif limit is not None:
            self._pending.limit(work, limit, self._world)
        elif finish is not None:
            self._pending.when_done(work, lambda: None)
        latest.work = work
        return work

    def _one_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self._size:
            raise InvalidInputError(
                f"the list has {len(tensors)} tensors, and the group {self._size} ranks"
            )
        return tensors

    def _root(self, options: Options) -> int:
        root: int = 0 if options is None else options.rootRank
        if not 0 <= root < self._size:
            raise InvalidInputError(f"the root, {root}, is outside the group of {self._size}")
        return root

    def _exchange(self, batch: Batch, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        batch.call(
            self._world.all_to_all,
            [None if each is None else batch.written(each) for each in self._one_each(outputs)],
            [None if each is None else batch.read(each) for each in self._one_each(inputs)],
        )

    def _reduce_bits(self, batch: Batch, output: Tensor, parts: Sequence[Tensor], op: Any) -> None:
        addends = output.new_empty(self._size, *output.shape).unbind()
        self._exchange(batch, addends, parts)
        batch.last_steps.append(
            lambda: output.detach().copy_(functools.reduce(_BITWISE[op], addends))
        )

    def _all_reduce(self, batch: Batch, tensor: Tensor, op: Any) -> None:
        if tensor.is_sparse:
            return self._all_reduce_sparse(tensor, op)
        tensor = batch.written(tensor)
        if (reduction := _reduction(op, tensor)) is None:
            return self._reduce_bits(batch, tensor, [tensor] * self._size, op)
        batch.call(self._world.all_reduce, tensor, reduction)

    def _all_reduce_sparse(self, tensor: Tensor, op: Any) -> None:
        """At once, since each step needs the last one's sizes."""
        if op != _OPS.SUM:
            raise InvalidInputError("a sparse tensor can only be summed")
        own = tensor.detach().coalesce()
        about = torch.tensor(
            [len(own.values()), hash((*own.shape, own.sparse_dim()))], device="cpu"
        )
        abouts = about.new_empty(self._size, 2)
        self._world.all_gather(abouts, about, False)
        if not abouts[:, 1].eq(about[1]).all():
            raise InvalidInputError("the ranks' sparse tensors differ in shape")
        joined = []
        for part in (own.indices().t().contiguous(), own.values().contiguous()):
            joined.append(part.new_empty(int(abouts[:, 0].sum()), *part.shape[1:]))
            self._world.all_to_all(
                list(joined[-1].split(abouts[:, 0].tolist())), [part] * self._size, False
            )
        total = torch.sparse_coo_tensor(joined[0].t(), joined[1], own.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    def _reduce_scatter(
        self, batch: Batch, output: Tensor, whole: Tensor, sizes: Sequence[int], op: Any
    ) -> None:
        output, whole = batch.written(output), batch.read(whole)
        if (reduction := _reduction(op, whole)) is None:
            return self._reduce_bits(batch, output, whole.view(-1).split(list(sizes)), op)
        if whole.is_complex():
            sizes = [2 * size for size in sizes]
        batch.call(self._world.reduce_scatter, output, whole, reduction, sizes)

    def _check_parts(self, whole: Tensor, part: Tensor) -> None:
        if whole.numel() != self._size * part.numel() or whole.dtype != part.dtype:
            raise InvalidInputError(
                f"{whole.dtype}{list(whole.shape)} is not"
                f" {self._size} times {part.dtype}{list(part.shape)}"
            )

    def allreduce(self, tensors: list[Tensor], opts: Options = None) -> Work:
        op = _op_of(opts)
        return self._short_allreduce(tensors, opts) or self._run(
            opts, tensors, lambda batch: self._all_reduce(batch, _only(tensors), op)
        )

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options = None) -> Work:
        def start(batch: Batch) -> None:
            for tensor in tensors:
                self._all_reduce(batch, tensor, _op_of(opts))

        return self._run(opts, tensors, start)

    def broadcast(self, tensors: list[Tensor], opts: Options = None) -> Work:
        def start(batch: Batch) -> None:
            root = self._root(opts)
            use = batch.read if root == self._rank else batch.written
            batch.call(self._world.broadcast, use(_only(tensors)), root)

        return self._run(opts, tensors, start)

    def reduce(self, tensors: list[Tensor], opts: Options = None) -> Work:
        def start(batch: Batch) -> None:
            tensor, root = _only(tensors), self._root(opts)
            sizes = [tensor.numel() * (rank == root) for rank in range(self._size)]
            output = tensor if root == self._rank else tensor.new_empty(0)
            self._reduce_scatter(batch, output, tensor, sizes, _op_of(opts))

        return self._run(opts, tensors, start)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        def start(batch: Batch) -> None:
            for output, part in zip(outputs, inputs, strict=True):
                self._check_parts(output, part)
                batch.call(self._world.all_gather, batch.written(output), batch.read(part))

        return self._run(opts, outputs, start)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self._short_all_gather(output, input, opts) or self.all_gather_single_coalesced(
            [output], [input], opts
        )

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        def start(batch: Batch) -> None:
            self._exchange(batch, _only(outputs), [batch.read(_only(inputs))] * self._size)

        return self._run(opts, [each for row in outputs for each in row], start)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        def start(batch: Batch) -> None:
            for at, part in enumerate(inputs):
                self._exchange(batch, [row[at] for row in outputs], [batch.read(part)] * self._size)

        return self._run(opts, [each for row in outputs for each in row], start)

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        def start(batch: Batch) -> None:
            root = self._root(opts)
            sent = [_only(inputs) if rank == root else None for rank in range(self._size)]
            self._exchange(
                batch, _only(outputs) if root == self._rank else [None] * self._size, sent
            )

        return self._run(opts, [each for row in outputs for each in row], start)

    def gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        def start(batch: Batch) -> None:
            root = self._root(opts)
            parts = [None] * self._size
            if root == self._rank:
                self._check_parts(output, input)
                parts = batch.written(output).view(self._size, input.numel()).unbind()
            self._exchange(
                batch, parts, [input if rank == root else None for rank in range(self._size)]
            )

        return self._run(opts, [output], start)

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options = None
    ) -> Work:
        def start(batch: Batch) -> None:
            root = self._root(opts)
            received = [_only(outputs) if rank == root else None for rank in range(self._size)]
            self._exchange(
                batch, received, _only(inputs) if root == self._rank else [None] * self._size
            )

        return self._run(opts, outputs, start)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        def start(batch: Batch) -> None:
            for output, whole in zip(outputs, inputs, strict=True):
                self._check_parts(whole, output)
                self._reduce_scatter(
                    batch, output, whole, [output.numel()] * self._size, _op_of(opts)
                )

        return self._run(opts, outputs, start)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self._short_reduce_scatter(
            output, input, opts
        ) or self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options = None
    ) -> Work:
        def start(batch: Batch) -> None:
            parts = [usable(part).detach().reshape(-1) for part in self._one_each(_only(inputs))]
            sizes = [len(part) for part in parts]
            self._reduce_scatter(batch, _only(outputs), torch.cat(parts), sizes, _op_of(opts))

        return self._run(opts, outputs, start)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None) -> Work:
        return self._run(opts, outputs, lambda batch: self._exchange(batch, outputs, inputs))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
        opts: Options = None,
    ) -> Work:
        def elements(tensor: Tensor, rows: Sequence[int]) -> list[int]:
            length, *others = tensor.shape or (1,)
            rows = rows or [length // self._size] * self._size
            if len(rows) != self._size or sum(rows) != length or min(rows) < 0:
                raise InvalidInputError(
                    f"the split sizes {list(rows)} don't share"
                    f" {length} rows among {self._size} ranks"
                )
            width = math.prod(others) * reals(tensor)
            return [count * width for count in rows]

        def start(batch: Batch) -> None:
            sizes = elements(output, output_sizes), elements(input, input_sizes)
            batch.call(
                self._world.all_to_all_single, batch.written(output), batch.read(input), *sizes
            )

        return self._short_all_to_all(output, input, output_sizes, input_sizes, opts) or self._run(
            opts, [output], start
        )

    def barrier(self, opts: Options = None) -> Work:
        return self._run(opts, [], lambda batch: batch.call(self._world.barrier))

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        options = dist.BarrierOptions()
        options.asyncOp = False
        if (limit := getattr(timeout, "timeout", timeout)) is not None:
            options.timeout = limit or timedelta(milliseconds=1)
        self.barrier(options)

    # Their names before 2.14.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
