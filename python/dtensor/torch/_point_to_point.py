"""Sends and receives that, as gloo's, are matched by tag and never wait for other calls.

A world runs its calls in one order. So each direction between two ranks is a world of its own,
joined on first use, with a thread at each end. A header goes before each message. The receiving
thread reads only while a receive is waiting, and keeps a message that none of them matches.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dtensor import _native
from dtensor._errors import DeadlineError, Error
from dtensor.torch import _private, _worlds
from dtensor.torch._layouts import as_bytes
from dtensor.torch._work import future_of, latest, seconds_in

# The threads may wait for ever. It is the caller's wait that has a timeout.
_FOREVER = 1e9
_ARENA_BYTES = 1 << 30


class Transfer(_private.Work):  # type: ignore[misc]
    """A send or a receive. `peer` is None until a receive from any rank is matched."""

    def __init__(
        self, post: "PointToPoint", tensor: torch.Tensor, peer: int | None, tag: int, is_send: bool
    ) -> None:
        super().__init__()
        self.post, self.tensor, self.peer, self.tag, self.is_send = post, tensor, peer, tag, is_send
        self.packed = tensor.detach().resolve_conj().resolve_neg().contiguous()
        self.bytes = as_bytes(self.packed)
        self._done = threading.Event()
        self._error: Exception | None = None
        self._callbacks: list[Callable[[], None]] = []
        latest.work = self

    def end(self, error: Exception | None = None) -> None:
        if error is None and not self.is_send and self.packed.data_ptr() != self.tensor.data_ptr():
            self.tensor.detach().copy_(self.packed)
        self._error = error
        with self.post.changed:
            self._done.set()
        # A callback may wait for this channel's next transfer.
        for callback in self._callbacks:
            threading.Thread(target=callback, name="dtensor", daemon=True).start()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = seconds_in(timeout) or self.post.timeout
        if not self._done.wait(seconds):
            whom = "any rank" if self.peer is None else f"rank {self.post.ranks[self.peer]}"
            verb = "take its send" if self.is_send else "send to it"
            waiter = self.post.ranks[self.post.rank]
            self.post.cancel(
                self,
                DeadlineError(
                    f"rank {waiter} timed out after {seconds:g} s, waiting for {whom} to {verb}"
                ),
            )
            self._done.wait()
        if self._error is not None:
            raise dist.DistBackendError(f"dtensor: {self._error}")
        return True

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        return [self.tensor]

    def source_rank(self) -> int | None:
        return self.peer

    _source_rank = source_rank

    def get_future(self) -> Any:
        return future_of(self, self._when_done)

    def _when_done(self, callback: Callable[[], None]) -> None:
        with self.post.changed:
            if not self._done.is_set():
                return self._callbacks.append(callback)
        callback()


class _Channel:
    """This rank's end of one direction. The sender is the world's rank 0."""

    def __init__(self, post: "PointToPoint", peer: int, is_send: bool) -> None:
        self.post, self.peer, self.is_send = post, peer, is_send
        self.ends = (post.rank, peer) if is_send else (peer, post.rank)
        self.world: _native.World | None = None
        self.failure: Exception | None = None
        # The sends to make, or the one receive that is being filled.
        self.transfers: deque[Transfer] = deque()
        self.thread = threading.Thread(target=self._run, name="dtensor", daemon=True)

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        if self.world is not None:
            self.world.poison("it gave up waiting")

    def _check(self) -> None:
        if self.failure is not None or self.post.is_closed:
            raise Error("the process group has been destroyed")
        if self.post.has_gone(self.peer):
            raise Error(
                f"rank {int(self.is_send)} has died, or has finished without making this call"
            )

    def _run(self) -> None:
        try:
            store = dist.PrefixStore("from {} to {}".format(*self.ends), self.post.store)
            self.world = world = _worlds.join(
                store,
                int(not self.is_send),
                2,
                _FOREVER,
                check=self._check,
                arena_bytes=_ARENA_BYTES,
            )
            header = torch.zeros(2, dtype=torch.int64, device="cpu")
            while self._await_work():
                (self._send if self.is_send else self._receive)(world, header)
            # Not by poison, which would fail the last transfer at the other end.
            self.failure = self.failure or Error("the process group has been destroyed")
        except Error as error:
            ranks = [self.post.ranks[end] for end in self.ends]
            self.fail(_worlds.renumbered(error, ranks))
        except Exception as error:  # Of the store, or out of memory.
            self.fail(error)
        self.post.abandon(self)

    def _await_work(self) -> bool:
        def has_work() -> bool:
            return bool(self.transfers) if self.is_send else self.post.expects(self.peer)

        with self.post.changed:
            self.post.changed.wait_for(lambda: has_work() or self.post.is_closed or self.failure)
            return not self.post.is_closed and self.failure is None

    def _send(self, world: _native.World, header: torch.Tensor) -> None:
        transfer = self.transfers[0]
        header[0], header[1] = transfer.tag, len(transfer.bytes)
        world.send(header, 1)
        world.send(transfer.bytes, 1)
        self.transfers.popleft().end()

    def _receive(self, world: _native.World, header: torch.Tensor) -> None:
        world.receive(header, 0)
        tag, size = header.tolist()
        with self.post.changed:
            transfer = self.post.match(self.peer, tag, size)
            self.transfers.extend([transfer] if transfer is not None else [])
        if transfer is not None:
            world.receive(transfer.bytes, 0)
            return self.transfers.popleft().end()
        message = torch.empty(size, dtype=torch.uint8, device="cpu")
        world.receive(message, 0)
        self.post.deliver(self.peer, tag, message)


class PointToPoint:
    """One rank's sends and receives in one group."""

    def __init__(
        self,
        store: Any,
        rank: int,
        ranks: Sequence[int],
        timeout: float,
        has_gone: Callable[[int], bool],
    ) -> None:
        self.store, self.rank, self.ranks, self.timeout, self.has_gone = (
            store,
            rank,
            ranks,
            timeout,
            has_gone,
        )
        self.changed = threading.Condition()
        self.is_closed = False
        self._channels: dict[tuple[int, bool], _Channel] = {}
        self._unmatched: list[Transfer] = []
        self._early: list[tuple[int, int, torch.Tensor]] = []

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Transfer:
        transfer = Transfer(self, tensor, peer, tag, is_send=True)
        if peer == self.rank:
            self.deliver(peer, tag, transfer.bytes.clone())
            transfer.end()
            return transfer
        with self.changed:
            channel = self._channel(peer, is_send=True)
            if channel.failure is not None:
                transfer.end(channel.failure)
            else:
                channel.transfers.append(transfer)
            self.changed.notify_all()
        return transfer

    def receive(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Transfer:
        transfer = Transfer(self, tensor, peer, tag, is_send=False)
        with self.changed:
            self._unmatched.append(transfer)
            for at, (sender, sent_tag, message) in enumerate(self._early):
                if sent_tag == tag and peer in (None, sender):
                    del self._early[at]
                    self.deliver(sender, tag, message)
                    return transfer
            for sender in self._senders(transfer):
                self._channel(sender, is_send=False)
            self._end_hopeless()
            self.changed.notify_all()
        return transfer

    def expects(self, peer: int) -> bool:
        return any(transfer.peer in (None, peer) for transfer in self._unmatched)

    def match(self, peer: int, tag: int, size: int) -> Transfer | None:
        """Takes the oldest receive for this message. One of another size fails."""
        for transfer in self._unmatched:
            if transfer.tag == tag and transfer.peer in (None, peer):
                self._unmatched.remove(transfer)
                transfer.peer = peer
                if len(transfer.bytes) == size:
                    return transfer
                sender, receiver = self.ranks[peer], self.ranks[self.rank]
                error = RuntimeError(
                    f"rank {sender} sends {size} bytes with tag {tag},"
                    f" but rank {receiver} receives {len(transfer.bytes)}"
                )
                transfer.end(error)
                raise error
        return None

    def deliver(self, peer: int, tag: int, message: torch.Tensor) -> None:
        with self.changed:
            transfer = self.match(peer, tag, len(message))
            if transfer is None:
                return self._early.append((peer, tag, message))
        transfer.bytes.copy_(message)
        transfer.end()

    def cancel(self, transfer: Transfer, error: Exception) -> None:
        """Ends it soon. One that may have begun takes its channel with it."""
        with self.changed:
            if transfer in self._unmatched:
                self._unmatched.remove(transfer)
                return transfer.end(error)
            for channel in self._channels.values():
                if transfer in channel.transfers:
                    channel.fail(error)
            self.changed.notify_all()

    def abandon(self, channel: _Channel) -> None:
        with self.changed:
            while channel.transfers:
                channel.transfers.popleft().end(channel.failure)
            self._end_hopeless()

    def flush(self) -> None:
        """Gives the sends that nobody has waited for a moment to be taken."""
        deadline = time.monotonic() + _worlds.CLOSING_SECONDS
        channels = list(self._channels.values())
        while (
            any(each.is_send and each.transfers for each in channels)
            and time.monotonic() < deadline
        ):
            time.sleep(0.001)

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()
        # A thread that is joining may yet add its world.
        channels = list(self._channels.values())
        while True:
            have_ended = not any(channel.thread.is_alive() for channel in channels)
            _worlds.close([channel.world for channel in channels if channel.world is not None])
            if have_ended:
                return
            time.sleep(0.001)

    def _channel(self, peer: int, is_send: bool) -> _Channel:
        if (peer, is_send) not in self._channels:
            self._channels[peer, is_send] = _Channel(self, peer, is_send)
            self._channels[peer, is_send].thread.start()
        return self._channels[peer, is_send]

    def _senders(self, transfer: Transfer) -> list[int]:
        peers = range(len(self.ranks)) if transfer.peer is None else [transfer.peer]
        return [peer for peer in peers if peer != self.rank]

    def _end_hopeless(self) -> None:
        for transfer in list(self._unmatched):
            failures = [self._channels[peer, False].failure for peer in self._senders(transfer)]
            if failures and all(failures):
                self._unmatched.remove(transfer)
                transfer.end(failures[0])
