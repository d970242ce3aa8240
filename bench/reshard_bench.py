"""Times dtensor reshard beside cp and PyTorch's own tools, and prints a line of JSON for each run.

Usage: reshard_bench.py DTENSOR ROUNDS. It needs the peers, and 20 GiB in the temporary folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

QUARTER = (4096, 2048)
NAMES = [f"layer.{n}.weight" for n in range(16)]  # 2 GiB of f32.
RESULT = "result"


def save_with_pytorch(rank: int) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(rank)
    state = {
        name: DTensor.from_local(torch.rand(QUARTER), mesh, [Shard(0), Shard(1)]) for name in NAMES
    }
    dcp.save(state, checkpoint_id="dcp")
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("sharded", save_distributed=True))
    dist.destroy_process_group()


def merge_with_pytorch(tool: str) -> None:
    """Prints its own time, so that starting Python doesn't count against it."""
    from torch.distributed.checkpoint._consolidate_hf_safetensors import (
        consolidate_safetensors_files,
    )
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    os.mkdir(RESULT)
    start = time.perf_counter()
    if tool == "dcp":
        dcp_to_torch_save("dcp", f"{RESULT}/model.pt")
    else:
        files = {name: 1 + index % 2 for index, name in enumerate(NAMES)}
        consolidate_safetensors_files("sharded", RESULT, files, num_threads=2)
    print(json.dumps({"own_seconds": time.perf_counter() - start}))


def measure(group: str, name: str, command: Sequence[str], then_sync: bool = False) -> None:
    shutil.rmtree(RESULT, ignore_errors=True)
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    out = process.stdout.read() if process.stdout else b""
    _, status, usage = os.wait4(process.pid, 0)
    end = time.perf_counter()
    if status != 0:
        sys.exit(f"{' '.join(command)} failed")
    seconds = json.loads(out)["own_seconds"] if b"own_seconds" in out else end - start
    if then_sync:
        os.sync()
        seconds += time.perf_counter() - end
    row = {"group": group, "name": name, "seconds": seconds, "peak_mib": usage.ru_maxrss / 1024}
    print(json.dumps(row), flush=True)


def compare(dtensor: str, rounds: int) -> None:
    itself = [sys.executable, os.path.abspath(__file__)]
    savers = [
        subprocess.Popen(
            [*itself, "save", str(rank)], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        )
        for rank in range(4)
    ]
    if any([saver.wait() for saver in savers]):
        sys.exit("PyTorch could not save the checkpoint")
    ours = {
        "dcp to 4x2 ranks": ["dcp", "--to", "a=4,b=2:S(0),S(1)"],
        "dcp to hf": ["dcp"],
        "sharded safetensors to hf": ["sharded"],
    }
    for turn in range(rounds):
        for group, is_synced in [("2 GiB, not synced", False), ("2 GiB, synced", True)]:
            measure(group, "cp -r", ["cp", "-r", "--reflink=never", "dcp", RESULT], is_synced)
            for name, (source, *options) in ours.items():
                sync = [] if is_synced else ["--no-sync"]
                measure(
                    group, f"dtensor: {name}", [dtensor, "reshard", source, RESULT, *options, *sync]
                )
                if turn == 0:
                    subprocess.run(
                        [dtensor, "diff", "dcp", RESULT], check=True, capture_output=True
                    )
            for tool, name in [
                ("dcp", "dcp_to_torch_save"),
                ("sharded", "consolidate_safetensors_files"),
            ]:
                measure(group, f"PyTorch: {name}", [*itself, "merge", tool], is_synced)


def reshard_extremes(dtensor: str, rounds: int) -> None:
    """Many files, and one very large tensor."""
    many = "1,024 files, not synced"
    subprocess.run(
        [dtensor, "reshard", "dcp", "many", "--to", "a=32,b=32:S(0),S(1)"],
        check=True,
        capture_output=True,
    )
    for _ in range(rounds):
        measure(many, "cp -r", ["cp", "-r", "--reflink=never", "many", RESULT])
        for layout in ("a=8:S(1)", "a=1024:S(1)"):
            command = [dtensor, "reshard", "many", RESULT, "--to", layout, "--no-sync"]
            measure(
                many, f"dtensor: to {layout}, 256 open files", ["prlimit", "--nofile=256", *command]
            )
    for folder in ("many", "sharded"):
        shutil.rmtree(folder)

    grow = [{"fuse": NAMES, "into": "w"}, {"pad": "w", "dim": 1, "multiple": 16384}]
    subprocess.run(
        [dtensor, "reshard", "dcp", "large", "--to", "a=8:S(0)", "--transform", json.dumps(grow)],
        check=True,
        capture_output=True,
    )
    shutil.rmtree("dcp")
    large = "one 8 GiB tensor, not synced"
    measure(large, "cp -r", ["cp", "-r", "--reflink=never", "large", RESULT])
    for layout in ("a=3:S(0)", "a=1024:S(1)"):
        measure(
            large,
            f"dtensor: to {layout}",
            [dtensor, "reshard", "large", RESULT, "--to", layout, "--no-sync"],
        )


def main() -> None:
    if sys.argv[1] == "save":
        save_with_pytorch(int(sys.argv[2]))
    elif sys.argv[1] == "merge":
        merge_with_pytorch(sys.argv[2])
    else:
        dtensor, rounds = os.path.abspath(sys.argv[1]), int(sys.argv[2])
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            compare(dtensor, rounds)
            reshard_extremes(dtensor, rounds)


if __name__ == "__main__":
    main()
