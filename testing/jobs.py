"""Starts jobs for the tests that use the built programs from outside."""

import functools
import os
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

DTENSOR = str(Path(os.environ.get("DTENSOR", "cli/dtensor")).absolute())
SCRATCH = os.environ.get("TEST_TMPDIR", tempfile.gettempdir())
# Open MPI's settings, which other MPIs ignore. It stays off the network.
MPI_ENVIRONMENT = {
    "HOME": SCRATCH,
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # Sandboxes number processes alike and share /dev/shm, so two jobs would map the same files.
    "OMPI_MCA_btl_sm_backing_directory": SCRATCH,
    "PRTE_MCA_prte_tmpdir_base": SCRATCH,
    # MPI keeps memory until the process ends.
    "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":detect_leaks=0",
    # Open MPI's patches of mmap and munmap would overwrite AddressSanitizer's.
    "OMPI_MCA_memory": "^patcher",
}
# UCX stays on the loopback interface, and leaves mmap alone too.
UCX_ENVIRONMENT = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "UCX_MEM_EVENTS": "no"}


def mpirun(ranks: int) -> list[str]:
    return [os.environ["MPIRUN"], "-n", str(ranks)]


def launch(ranks: int, *options: str) -> list[str]:
    return [DTENSOR, "launch", "-n", str(ranks), *options, "--"]


def start(command: Sequence[str], variables: Mapping[str, str] = {}) -> subprocess.Popen[str]:
    """No real GPU is visible to it, so that it acts alike on every machine."""
    return subprocess.Popen(
        command,
        env={
            **os.environ,
            **MPI_ENVIRONMENT,
            **UCX_ENVIRONMENT,
            "CUDA_VISIBLE_DEVICES": "",
            **variables,
        },
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process: subprocess.Popen[str], text: str = "") -> subprocess.CompletedProcess[str]:
    with process:
        try:
            out, err = process.communicate(text, timeout=120)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(
    command: Sequence[str], variables: Mapping[str, str] = {}
) -> subprocess.CompletedProcess[str]:
    return finish(start(command, variables))


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


@functools.cache
def free_port() -> str:
    """For rank 0 of a job on several pretended hosts."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun_variables(rank: int, size: int, per_host: int, port: int) -> dict[str, str]:
    """What torchrun gives a worker. NCCL_HOSTID keeps the pretended hosts' GPUs apart."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(rank % per_host),
        "LOCAL_WORLD_SIZE": str(per_host),
        "MASTER_ADDR": "127.0.0.1",
        "DTENSOR_LISTEN": "127.0.0.1",
        "DTENSOR_PORT": free_port(),
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": f"test-{os.getpid()}-{MPI_ENVIRONMENT['HOME']}",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "NCCL_HOSTID": str(rank // per_host),
    }
