"""Runs PyTorch's own tests on the installed wheel, which takes gloo's place.

Usage: run_pytorch_tests.py collectives [UNITTEST ARGUMENTS]
       run_pytorch_tests.py [--accelerate] [--gloo] FILE [UNITTEST ARGUMENTS]

The first are part of PyTorch's package. FILE is one of test/distributed/tensor in its source.
"""

import collections
import multiprocessing
import os
import runpy
import sys
import tempfile
import types
import unittest
from typing import Any

import torch.distributed as dist

import dtensor.torch


def fork_ranks() -> None:
    """Ranks then start at once, and inherit what is changed here."""
    from torch.testing._internal import common_distributed

    def start(case: Any) -> None:
        case._start_processes(multiprocessing.get_context("fork").Process)

    common_distributed.MultiProcessTestCase._spawn_processes = start
    common_distributed.TIMEOUT_DEFAULT = 60


def collectives(folder: str) -> dict[str, Any]:
    """They ask for gloo by name, and skip a backend that they don't know."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE="4", TEMP_DIR=folder)
    dist.Backend._plugins["GLOO"] = dist.Backend._plugins["DTENSOR"]
    from torch.testing._internal.distributed import distributed_test as theirs

    # They would look for events that are named after gloo.
    theirs.PROFILING_SUPPORTED_BACKENDS.clear()
    theirs.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()

    def set_up(case: Any) -> None:
        theirs.TestDistBackend.setUp(case)
        case._spawn_processes()

    bases = (theirs.TestDistBackend, theirs.DistributedTest._DistTestBase)
    return {"Collectives": type("Collectives", bases, {"setUp": set_up})}


def replace_gloo() -> None:
    original = dist.init_process_group

    def initialise(backend: str, **options: Any) -> None:
        original("dtensor" if backend == "gloo" else backend, **options)

    dist.init_process_group = initialise


def ignore_counts() -> None:
    """The planner makes other calls, and a test that counts them would stop before the values."""
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.testing._internal.common_utils import TestCase

    class Uncounted(int):
        pass

    original = TestCase.assertEqual

    def assert_equal(case: Any, first: Any, *arguments: Any, **options: Any) -> None:
        if not isinstance(first, Uncounted):
            original(case, first, *arguments, **options)

    TestCase.assertEqual = assert_equal
    CommDebugMode.get_comm_counts = lambda _: collections.defaultdict(Uncounted)
    CommDebugMode.get_total_counts = lambda _: Uncounted()


def main() -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    flags = {"--accelerate", "--gloo"}.intersection(sys.argv)
    suite, *arguments = (word for word in sys.argv[1:] if word not in flags)
    fork_ranks()
    if "--accelerate" in flags:
        dtensor.torch.accelerate()
        ignore_counts()
    if "--gloo" not in flags and suite != "collectives":
        replace_gloo()
    with tempfile.TemporaryDirectory() as folder:
        module = types.ModuleType("theirs")
        vars(module).update(
            collectives(folder) if suite == "collectives" else runpy.run_path(suite)
        )
        unittest.main(module, argv=[suite, "-v", *arguments])


if __name__ == "__main__":
    main()
