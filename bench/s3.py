"""Times reshards to and from S3 beside rclone, and prints rows of JSON.

Usage: s3.py times | bytes | memory
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.programs import BUILT, ROOT, Command, ours, python
from testing.s3_server import BUCKET, S3Server, bytes_in_memory_files

S3 = f"s3://{BUCKET}"
TENSORS, TENSOR_BYTES = 16, 1 << 27
# S3 takes no more than 5 GiB in one request.
LARGE_TENSORS, LARGE_URL = 41, f"{S3}/large.safetensors"
# With the default --memory, and each for 8 MiB.
REQUESTS_AT_ONCE = {"PUT": 16, "GET": 14}
REQUESTS = TENSORS * TENSOR_BYTES >> 23
# In a virtual machine, the page cache for a download may cost more than all the rest, or little.
TURNS = {"S3 to disk": 5, "disk to S3": 1}
BY_ROWS = "tp=4:S(0)"
# As many requests at once as we make, and no MD5, which would cost it a pass over the files.
RCLONE_OPTIONS = (
    "--transfers=16 --multi-thread-streams=16 --s3-upload-concurrency=16 --s3-chunk-size=8M"
    " --s3-disable-checksum --ignore-checksum --s3-no-check-bucket --config="
)


def write_model(folder: Path, tensors: int = TENSORS) -> None:
    entries = {
        f"layer.{n}.weight": {
            "dtype": "F32",
            "shape": [8192, 4096],
            "data_offsets": [n * TENSOR_BYTES, (n + 1) * TENSOR_BYTES],
        }
        for n in range(tensors)
    }
    header = json.dumps(entries).encode()
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _ in range(tensors):
            # In pieces, since a child's peak memory starts from this process's.
            file.writelines(os.urandom(1 << 20) for _ in range(TENSOR_BYTES >> 20))


def reshard(source: str, destination: str) -> list[str]:
    return [
        str(BUILT / "cli/dtensor"),
        "reshard",
        source,
        destination,
        "--to",
        BY_ROWS,
        "--no-sync",
    ]


def microseconds(command: Command) -> float:
    os.sync()
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - start) * 1e6


def report(work: str, case: str, contender: str, us: float) -> None:
    print(json.dumps({"work": work, "case": case, "contender": contender, "us": us}), flush=True)


def copy(source: str, destination: str) -> list[str]:
    rclone = subprocess.check_output(
        [ROOT / "dev", "peers", "--rclone", "which", "rclone"], text=True
    ).strip()
    remote = f":s3,provider=SeaweedFS,env_auth,endpoint='{os.environ['AWS_ENDPOINT_URL']}':{BUCKET}"
    paths = [path.replace(S3, remote) for path in (source, destination)]
    return [rclone, "copy", *paths, *RCLONE_OPTIONS.split()]


def measure_times(server: S3Server) -> None:
    def clear() -> None:
        shutil.rmtree("result", ignore_errors=True)
        server.remove("result")

    def is_nearly_done(method: str, _target: str) -> bool:
        """A request counts once it has ended, which its thread's next one shows."""
        begun = sum(
            each.startswith(method) and ".safetensors" in each for each in server.proxy.requests
        )
        return begun - REQUESTS_AT_ONCE.get(method, begun) >= 0.9 * REQUESTS

    def time_resuming(command: list[str]) -> float:
        delay = server.proxy.delay
        server.proxy.reset()
        server.proxy.delay = delay
        if not server.proxy.kill_at(command, is_nearly_done):
            sys.exit("bench: the run ended before it was killed")
        server.proxy.delay = delay
        return microseconds(command)

    works = {
        "S3 to disk": (reshard(f"{S3}/model", "result"), copy(f"{S3}/model", "result")),
        "disk to S3": (reshard("model", f"{S3}/result"), copy("model", f"{S3}/result")),
    }
    for work, (own, theirs) in works.items():
        for case, delay in {"no delay": 0, "30 ms": 0.03}.items():
            server.proxy.delay = delay
            turns = []
            for _ in range(TURNS[work]):
                times = []
                for measure, command in [
                    (microseconds, theirs),
                    (microseconds, own),
                    (time_resuming, own),
                ]:
                    times.append(measure(command))
                    clear()
                turns.append(times)
            peer, whole, resumed = map(statistics.median, zip(*turns, strict=True))
            report(work, case, "rclone", peer)
            report(work, case, "dtensor", whole)
            report("resuming at 90%", f"{work}, {case}", "dtensor", resumed)
            report("resuming at 90%", f"{work}, {case}", "dtensor, the whole", whole)


def measure_bytes(server: S3Server) -> None:
    for layout in (BY_ROWS, "tp=4:S(1)"):
        server.proxy.reset()
        us = microseconds(ours("load", f"{S3}/model", layout))
        share = server.proxy.fetched / (TENSORS * TENSOR_BYTES)
        print(
            json.dumps(
                {"layout": layout, "share": share, "requests": len(server.proxy.requests), "us": us}
            )
        )


def peak_mebibytes(command: Command) -> int:
    """Its resident memory, and its files in memory."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    in_files = 0
    while (ended := os.wait4(process.pid, os.WNOHANG))[0] == 0:
        in_files = max(in_files, bytes_in_memory_files(process.pid))
        time.sleep(0.01)
    if ended[1] != 0:
        sys.exit(f"bench: {command} failed")
    return (ended[2].ru_maxrss >> 10) + (in_files >> 20)


def measure_memory(server: S3Server) -> None:
    microseconds(python("torch_zstd", "model/model.safetensors", "zstd"))
    microseconds(copy("zstd", f"{S3}/zstd"))
    write_model(Path("large"), LARGE_TENSORS)
    command = BUILT / "cli/dtensor"
    cut = ["--to", BY_ROWS, "--no-sync"]
    for work, budgets, words in [
        ("2 GiB, S3 to disk", (64, 256), ["reshard", f"{S3}/model", "result", *cut]),
        ("2 GiB, S3 to S3", (64, 256), ["reshard", f"{S3}/model", f"{S3}/result", *cut]),
        ("as a zstd DCP, S3 to disk", (384,), ["reshard", f"{S3}/zstd", "result", *cut]),
        ("one object of 5.1 GiB, from disk", (64,), ["reshard", "large", LARGE_URL]),
        ("that object, compared with its source", (64,), ["diff", "large", LARGE_URL]),
        ("listing the tensors, with no buffers", (0,), ["inspect", LARGE_URL]),
    ]:
        for budget in budgets:
            memory = ["--memory", f"{budget}MiB"] if budget else []
            peak = peak_mebibytes([command, *words, *memory])
            print(json.dumps({"work": work, "budget": budget, "peak": peak}))
            shutil.rmtree("result", ignore_errors=True)
            server.remove("result")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_model(Path("model"))
        server = S3Server()
        try:
            os.environ.update(server.variables())
            microseconds([BUILT / "cli/dtensor", "reshard", "model", f"{S3}/model"])
            ways = {"times": measure_times, "bytes": measure_bytes, "memory": measure_memory}
            ways[sys.argv[1]](server)
        finally:
            server.close()


if __name__ == "__main__":
    main()
