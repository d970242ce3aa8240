"""Creates a conda-forge environment with py-rattler, on machines that have no conda installer.

Usage: create_environment.py CACHE PREFIX SPEC...
"""

from __future__ import annotations

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def create(cache: Path, prefix: Path, specs: list[str]) -> None:
    records = await solve(
        ["conda-forge"],
        specs,
        gateway=Gateway(cache_dir=cache / "repodata"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(
        records,
        target_prefix=prefix,
        cache_dir=cache / "rattler-packages",
        show_progress=sys.stderr.isatty(),
    )


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
    # rattler's worker threads can still be running, and must not meet a finalising interpreter.
    os._exit(0)
