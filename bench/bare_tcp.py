"""The limit of a link: plain sockets that carry a plan's bytes between hosts, and nothing else."""

import itertools
import socket
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from testing.hosts import ADDRESSES, socket_on

# Bytes from one rank to another.
Step = Mapping[tuple[int, int], int]
# Sent again and again, so that it stays in the cache.
BLOCK = memoryview(bytes(1 << 20))


def send(connection: socket.socket, size: int) -> None:
    for done in range(0, size, len(BLOCK)):
        connection.sendall(BLOCK[: size - done])


def receive(connection: socket.socket, size: int) -> None:
    buffer = bytearray(min(size, len(BLOCK)))
    while size > 0:
        size -= connection.recv_into(buffer, min(size, len(buffer)), socket.MSG_WAITALL)


class BareTcp:
    """One connection for each two ranks on different hosts, as UCX and MPI have."""

    def __init__(self, ranks: int, ranks_per_host: int) -> None:
        self._ends: dict[tuple[int, int], socket.socket] = {}
        self._threads = ThreadPoolExecutor(2 * ranks * ranks)
        for first, second in itertools.combinations(range(ranks), 2):
            here, there = first // ranks_per_host, second // ranks_per_host
            if here == there:
                continue
            with socket_on(there) as listener:
                listener.bind((ADDRESSES[there], 0))
                listener.listen()
                self._ends[first, second] = socket_on(here)
                self._ends[first, second].connect(listener.getsockname())
                self._ends[second, first] = listener.accept()[0]
        for end in self._ends.values():
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        for end in self._ends.values():
            end.close()

    def least_microseconds(self, steps: Sequence[Step], repeats: int) -> float:
        """The faster of each step's flows all at once, and with one peer at a time."""
        pairwise = [
            {pair: size for pair, size in step.items() if pair[0] ^ pair[1] == distance}
            for step in steps
            for distance in sorted({source ^ target for source, target in step})
        ]
        return min(self.microseconds(order, repeats) for order in (steps, pairwise))

    def microseconds(self, steps: Sequence[Step], repeats: int) -> float:
        """The median, after one run to warm up."""
        times = []
        for _ in range(1 + repeats):
            start = time.perf_counter()
            for step in steps:
                flows = [
                    self._threads.submit(move, self._ends[end], size)
                    for pair, size in step.items()
                    for move, end in ((receive, pair[::-1]), (send, pair))
                ]
                for flow in flows:
                    flow.result()
            times.append((time.perf_counter() - start) * 1e6)
        return statistics.median(times[1:])
