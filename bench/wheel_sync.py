"""Weight sync from fsdp=2 to a fused server, beside its peers: wheel_sync host | link | memory"""

import ctypes
import functools
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

from bench import peer
from bench.sync_models import MODELS, Part
from bench.torch_ranks import on_ranks, report_slowest
from dtensor.sync import Publisher, Subscriber
from testing.hosts import enter, linked_hosts

BUCKET = 64 << 20
LINK_BYTES_PER_US = 2000 / 8
TRAINERS = [0, 1]


class Jobs:
    """Both in one gloo world, which the peers need, and which times them."""

    def __init__(self, case: str, folder: Path, tp: int = 2) -> None:
        self.case, self.folder, self.model, self.tp = case, folder, MODELS[case], tp
        self.servers = list(range(2, dist.get_world_size()))
        self.trains = dist.get_rank() in TRAINERS
        self.group = [dist.new_group(TRAINERS), dist.new_group(self.servers)][not self.trains]
        self.receivers = dist.new_group([0, *self.servers])
        mesh = DeviceMesh("cpu", TRAINERS)
        self.pattern = (
            torch.arange(max(self.model.vocabulary, self.model.ffn) * self.model.hidden) % 16381
        ).short()
        self.names = itertools.count()
        self.parts: dict[str, Part] = {}
        if self.trains:
            self.tensors = {
                name: distribute_tensor(
                    self.whole(shape), mesh, [Shard(0)], src_data_rank=None
                ).clone()
                for name, shape, *_ in self.model.tensors()
            }
        else:
            self.tensors, self.parts = self.model.server((dist.get_rank() - 2) % tp, tp)
        self.locals = [each.to_local() if self.trains else each for each in self.tensors.values()]

    def whole(self, shape: tuple[int, ...]) -> torch.Tensor:
        return self.pattern[: torch.Size(shape).numel()].view(torch.bfloat16).view(shape)

    def time(
        self,
        work: str,
        contender: str,
        sync: Callable[[], object],
        repeats: int,
        warm_ups: int,
        changes: bool = False,
    ) -> None:
        times = []
        for _ in range(warm_ups + repeats):
            self.prepare(changes)
            dist.barrier()
            start = time.perf_counter()
            sync()
            times.append((time.perf_counter() - start) * 1e6)
            dist.barrier()
        for name, part in self.parts.items() if contender != "bare copies" else ():
            peer.expect(part.view.equal(part.of(self.whole(part.shape))), name)
        report_slowest(work, self.case, times[warm_ups:], None, contender)

    def prepare(self, changes: bool) -> None:
        if not changes:
            for local in [] if self.trains else self.locals:
                local.zero_()
            return
        # The same on every rank.
        count = len(self.pattern)
        self.pattern[torch.randint(count, [count // 50]).unique()] ^= 1
        for each in self.tensors.values() if self.trains else ():
            each.to_local().copy_(self.whole(each.shape).chunk(2)[dist.get_rank()])

    def ours(self, **options: Any) -> Callable[[], object]:
        name = f"{self.folder.name} {next(self.names)}"
        shared = {"group": self.group, "meet": options.pop("meet", None)}
        if self.trains:
            return functools.partial(Publisher(name, self.tensors, **shared).publish, 0)
        config = self.folder / f"{dist.get_rank()}.json"
        config.write_text(json.dumps(self.model.config()))
        layout = f"dp={len(self.servers) // self.tp},tp={self.tp}:llama"
        return Subscriber(
            name, self.tensors, layout=layout, transform="fuse", config=config, **shared, **options
        ).pull

    @functools.cached_property
    def bucket(self) -> torch.Tensor:
        return torch.zeros(BUCKET // 2 + len(self.pattern), dtype=torch.bfloat16)

    def gather_and_broadcast(self) -> None:
        tensors = list(self.model.tensors())
        filled, placed = 0, []
        for name, shape, *_ in tensors:
            count = torch.Size(shape).numel()
            placed.append((name, self.bucket[filled : filled + count].view(shape)))
            filled += count
            whole = self.tensors[name].full_tensor() if self.trains else None
            if dist.get_rank() == 0:
                placed[-1][1].copy_(whole)
            if 2 * filled < BUCKET and name != tensors[-1][0]:
                continue
            if dist.get_rank() != 1:
                dist.broadcast(self.bucket[:filled], 0, self.receivers)
            for each, values in [] if self.trains else placed:
                self.parts[each].view.copy_(self.parts[each].of(values))
            filled, placed = 0, []

    def through_files(self) -> None:
        path = self.folder / "saved"
        if self.trains:
            writer = dcp.FileSystemWriter(path, sync_files=False)
            dcp.save(self.tensors, storage_writer=writer, process_group=self.group)
        dist.barrier()
        for shape, offsets, view in self.parts.values():
            vars(view).update(
                global_shape=shape,
                global_offsets=(offsets,),
                local_offsets=((0,) * len(shape),),
                local_sizes=(tuple(view.shape),),
            )
        if not self.trains:
            views = {name: part.view for name, part in self.parts.items()}
            dcp.load(views, checkpoint_id=path, process_group=self.group)

    def bare_copies(self) -> Callable[[], None]:
        """Each rank copies its bytes once, in one piece: the trainer's first."""
        source, target = torch.ones(
            2, sum(each.nbytes for each in self.locals), dtype=torch.uint8
        ).numpy()

        def copy() -> None:
            if not self.trains:
                dist.barrier()
            target[:] = source
            if self.trains:
                dist.barrier()

        return copy


def on_one_host(case: str, folder: Path) -> None:
    jobs = Jobs(case, folder)
    jobs.time("one host", "dtensor", jobs.ours(), 5, 2)
    jobs.time("one host", "bare copies", jobs.bare_copies(), 5, 1)
    jobs.time("one host", "gather and broadcast", jobs.gather_and_broadcast, 2, 1)
    jobs.time("one host", "DCP in memory", jobs.through_files, 2, 1)


def private_mib() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_memory(place: str, meet: Path | None, folder: Path) -> None:
    """What a rank's private memory grows by, from before the link to its third version."""
    jobs = Jobs("2 GiB", folder)
    ctypes.CDLL(None).malloc_trim(0)
    before, samples, done = private_mib(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(private_mib())

    threading.Thread(target=watch).start()
    sync = jobs.ours(meet=meet)
    for _ in range(3):
        for local in jobs.locals if jobs.trains else ():
            local.view(-1)[::50].neg_()
        sync()
        dist.barrier()
    done.set()
    grown = torch.zeros(2)
    grown[0 if jobs.trains else 1] = max(samples) - before
    dist.all_reduce(grown, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps({"place": place, "mib": grown.tolist()}), flush=True)


def over_the_link(case: str, folder: Path) -> None:
    jobs = Jobs(case, folder)
    repeats = 3 if case == "SmolLM2" else 1
    jobs.time("2 Gbit/s", "dtensor", jobs.ours(meet=folder, changes=False), repeats, 1)
    if dist.get_rank() == 0:
        size = sum(each.numel() * 2 for each in jobs.tensors.values())
        peer.report("2 Gbit/s", case, "the link", [size / LINK_BYTES_PER_US])
    jobs.time("2 Gbit/s", "dtensor, 2% changed", jobs.ours(meet=folder), 3, 2, changes=True)


def to_replicas(folder: Path) -> None:
    jobs = Jobs("SmolLM2", folder, tp=1)
    contender = {1: "dtensor, one replica", 4: "dtensor, four replicas"}[len(jobs.servers)]
    jobs.time("replicas", contender, jobs.ours(meet=folder, changes=False), 3, 1)


def enter_host(rank: int) -> None:
    enter(rank not in TRAINERS)
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder = Path(name)
        if sys.argv[1] == "host":
            for case in MODELS:
                on_ranks(4, functools.partial(on_one_host, case, folder))
                shutil.rmtree(folder / "saved")
            return
        if sys.argv[1] == "memory":
            on_ranks(4, functools.partial(measure_memory, "one host", None, folder))
            with linked_hosts():
                return on_ranks(
                    4,
                    functools.partial(measure_memory, "two hosts", folder, folder),
                    before=enter_host,
                )
        with linked_hosts(rate="2gbit"):
            for case in MODELS:
                on_ranks(4, functools.partial(over_the_link, case, folder), before=enter_host)
            for replicas in (1, 4):
                on_ranks(2 + replicas, functools.partial(to_replicas, folder), before=enter_host)


if __name__ == "__main__":
    main()
