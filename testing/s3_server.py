"""SeaweedFS, a real S3 server, on loopback, behind a proxy that can delay and break requests."""

import contextlib
import json
import os
import re
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

BUCKET = "models"
KEYS = {"writer": "wr1ter-s3cret", "reader": "re4der-s3cret"}
# Given a request's method and target, it may return a status to reply with, "drop" to close the
# connection at once, or "cut" to close it in the middle of the reply, once the server has acted.
Fault = Callable[[str, str], int | str | None]


def relay(
    source: socket.socket, sink: socket.socket, most: int, count: Callable[[int], object]
) -> None:
    """Through the kernel, so that Python is not what a benchmark measures."""
    reader, writer = os.pipe()
    try:
        while most > 0 and (size := os.splice(source.fileno(), writer, min(most, 1 << 16))):
            most -= size
            count(size)
            while size > 0:
                size -= os.splice(reader, sink.fileno(), size)
    finally:
        os.close(reader)
        os.close(writer)


def read_head(connection: socket.socket) -> bytes:
    while b"\r\n\r\n" not in (head := connection.recv(1 << 14, socket.MSG_PEEK)) and head:
        time.sleep(0.001)
    return connection.recv(head.find(b"\r\n\r\n") + 4) if head else b""


def bytes_in_memory_files(process: int) -> int:
    """What a process keeps in files with no name, which its resident size leaves out."""
    total = 0
    with contextlib.suppress(OSError):
        for file in Path(f"/proc/{process}/fd").iterdir():
            with contextlib.suppress(OSError):
                total += 512 * file.stat().st_blocks if "memfd:" in str(file.readlink()) else 0
    return total


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.upstream = ("127.0.0.1", port)
        self.lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self.delay = 0.0
        self.fault: Fault = lambda _method, _target: None
        self.requests: list[str] = []
        self.sent = 0
        self.fetched = 0

    def count(self, sent: int = 0, fetched: int = 0) -> None:
        with self.lock:
            self.sent += sent
            self.fetched += fetched

    @contextlib.contextmanager
    def killing(
        self, is_due: Callable[[str, str], bool], kill: Callable[[], object]
    ) -> Iterator[threading.Event]:
        """Calls `kill` at the first request for which `is_due`, and drops all from then on."""
        due = threading.Event()

        def fault(method: str, target: str) -> str | None:
            if not due.is_set() and is_due(method, target):
                due.set()
                kill()
            return "drop" if due.is_set() else None

        self.fault = fault
        yield due
        self.reset()

    def kill_at(self, command: Sequence[str], is_due: Callable[[str, str], bool]) -> bool:
        """Runs the command, and says whether it was killed."""
        with self.killing(is_due, lambda: process.kill()) as due:  # noqa: PLW0108
            process = subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            process.wait()
        return due.is_set()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError), socket.create_connection(self.upstream) as server:
            for each in (request, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(
                target=self.relay_replies, args=(server, request), daemon=True
            )
            replies.start()
            try:
                while (head := read_head(request)) and self.relay_request(head, request, server):
                    pass
            finally:
                server.shutdown(socket.SHUT_RDWR)
                replies.join()

    def relay_replies(self, server: socket.socket, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            relay(server, client, 1 << 62, lambda size: self.count(fetched=size))
            client.shutdown(socket.SHUT_RDWR)

    def relay_request(self, head: bytes, client: socket.socket, server: socket.socket) -> bool:
        method, target, _ = head.decode().split(" ", 2)
        length = int((re.findall(rb"(?i)\r\ncontent-length: *(\d+)", head) or [0])[0])
        self.requests.append(f"{method} {target}")
        fault = self.fault(method, target)
        time.sleep(self.delay)
        if fault is None:
            server.sendall(head)
            relay(client, server, length, lambda size: self.count(sent=size))
            return True
        body = client.recv(length, socket.MSG_WAITALL) if length else b""
        if isinstance(fault, int):
            client.sendall(f"HTTP/1.1 {fault} No\r\nContent-Length: 0\r\n\r\n".encode())
            return True
        if fault == "cut":
            with socket.create_connection(self.upstream) as other:
                other.sendall(head + body)
                reply = other.recv(1 << 16)
            client.sendall(reply[: len(reply) // 2])
        return False


class S3Server:
    """Its own methods go around S3, to SeaweedFS's files, and so share nothing with our client."""

    def __init__(self, weed: str = "weed", parent: str | None = None) -> None:
        self.folder = tempfile.TemporaryDirectory(dir=parent)
        identities = [
            {
                "name": name,
                "credentials": [{"accessKey": name, "secretKey": KEYS[name]}],
                "actions": actions,
            }
            for name, actions in {
                "writer": ["Read", "Write", "List"],
                "reader": ["Read", "List"],
            }.items()
        ]
        Path(self.folder.name, "s3.json").write_text(json.dumps({"identities": identities}))
        with contextlib.ExitStack() as held:
            self.ports = {
                f"{service}.port{kind}": held.enter_context(
                    socket.create_server(("127.0.0.1", 0))
                ).getsockname()[1]
                for service in ("master", "volume", "filer", "s3")
                for kind in ("", ".grpc")
            }
        options = "ip=127.0.0.1 dir=. s3 s3.config=s3.json s3.port.iceberg=0 volume.max=64"
        options += " master.telemetry=false master.peers=none"
        options += " filer.localSocket=filer.sock s3.localSocket=s3.sock"
        flags = [*options.split(), *(f"{name}={port}" for name, port in self.ports.items())]
        with Path(self.folder.name, "log").open("w") as log:
            self.process = subprocess.Popen(
                [weed, "-logdir=.", "server", *(f"-{flag}" for flag in flags)],
                cwd=self.folder.name,
                stdout=log,
                stderr=log,
            )
        self.proxy = Proxy(self.ports["s3.port"])
        threading.Thread(target=self.proxy.serve_forever, daemon=True).start()
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                socket.create_connection(self.proxy.upstream).close()
                self.put("ready", b"ready" * 1000)
                return
            time.sleep(0.1)
        log = Path(self.folder.name, "log").read_text()
        self.close()
        raise RuntimeError(f"SeaweedFS didn't start:\n{log[-2000:]}")

    def close(self) -> None:
        self.proxy.shutdown()
        self.process.kill()
        self.process.wait()
        self.folder.cleanup()

    def variables(self, user: str = "writer") -> dict[str, str]:
        """With these a program reaches no other address, and reads none of the user's files."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.proxy.server_address[1]}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": KEYS[user],
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_ENDPOINT_URL_S3": "",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def ask(
        self, method: str, key: str, query: str = "", body: bytes | None = None, **headers: str
    ) -> bytes:
        path = urllib.parse.quote(f"/buckets/{BUCKET}/{key}")
        url = f"http://127.0.0.1:{self.ports['filer.port']}{path}?{query}"
        headers |= {"Accept": "application/json", "Content-Type": "application/octet-stream"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, body, headers, method=method)) as reply:
            return bytes(reply.read())

    def read(self, key: str, offset: int, most: int) -> bytes:
        return self.ask("GET", key, Range=f"bytes={offset}-{offset + most - 1}")

    def put(self, key: str, contents: bytes) -> None:
        self.ask("PUT", key, body=contents)

    def put_folder(self, key: str, folder: Path) -> str:
        for file in (file for file in folder.rglob("*") if file.is_file()):
            self.put(f"{key}/{file.relative_to(folder)}", file.read_bytes())
        return f"s3://{BUCKET}/{key}"

    def remove(self, key: str) -> None:
        self.ask("DELETE", key, "recursive=true")

    def keys(self, folder: str) -> list[str]:
        """Within the folder, at any depth."""
        try:
            entries = json.loads(self.ask("GET", f"{folder}/", "limit=100000"))["Entries"] or []
        except urllib.error.HTTPError:
            return []
        keys = []
        for entry in entries:
            name = entry["FullPath"].rpartition("/")[2]
            is_folder = entry["Mode"] >> 31
            keys += (
                [f"{name}/{inner}" for inner in self.keys(f"{folder}/{name}")]
                if is_folder
                else [name]
            )
        return sorted(keys)

    def files(self, folder: str) -> dict[str, bytes]:
        return {key: self.ask("GET", f"{folder}/{key}") for key in self.keys(folder)}

    def unfinished_uploads(self) -> int:
        try:
            return len(json.loads(self.ask("GET", ".uploads/"))["Entries"] or [])
        except urllib.error.HTTPError:
            return 0
