"""What pip calls to build the package. There is no Bazel on PyPI, so ./dev does the work."""

import os
import re
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    # pip's isolation would hide the toolchain's own packages from its Python.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    was_built = (ROOT / "bazel-bin").exists()
    try:
        built = subprocess.run(
            ["bash", ROOT / "dev", "wheel", wheel_directory],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    finally:
        # pip's copy of a repository is about to go, and its build would stay in the cache.
        if not was_built and (ROOT / "bazel-bin").exists():
            subprocess.run(["bash", ROOT / "dev", "bazel", "clean", "--expunge"], env=environment)
    return Path(built.stdout.splitlines()[-1]).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    version = re.findall(r'"(.+)"', (ROOT / "version.h").read_text())[0]
    name = f"dtensor_cpp-{version}"
    files = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    metadata = Path(sdist_directory, "PKG-INFO")
    metadata.write_text(f"Metadata-Version: 2.4\nName: dtensor-cpp\nVersion: {version}\n")
    with tarfile.open(Path(sdist_directory, f"{name}.tar.gz"), "w:gz") as archive:
        archive.add(metadata, f"{name}/PKG-INFO")
        for file in files:
            archive.add(ROOT / file, f"{name}/{file}")
    metadata.unlink()
    return f"{name}.tar.gz"
