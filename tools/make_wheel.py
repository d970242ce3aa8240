"""Builds the Python wheel, for ./dev wheel.

PyTorch brings its own Abseil and the system's libstdc++ into the process, where their symbols come
first. So the libraries that the wheel carries get names of their own, and so do their symbols.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tools.install import (
    ROOT,
    S3_CLIENT,
    TOOLCHAIN,
    UCX_PLUGINS,
    VERSION,
    add_licences,
    copy,
    loaded_by,
    output_of,
    write,
)

TOOLS = Path(os.environ["DTENSOR_WHEEL_TOOLS"]) / "bin"
NAME = "dtensor_cpp"
TAG = "cp312-abi3-manylinux_2_28_x86_64"
# A process must have one unwinder, so this is the system's, but for Highway's newer arithmetic.
LIBGCC = TOOLCHAIN / "lib/libgcc_s.so.1"
# By their places in the package.
BINARIES = {
    "_native.abi3.so": "python/bindings:_native.abi3.so",
    "_bin/dtensor": "cli:dtensor_for_cpus",
}


def own_name(library: str) -> str:
    return library.replace(".so", "-dtensor.so", 1)


def add_binaries(package: Path, scratch: Path) -> set[Path]:
    """Returns the libraries that it took from the toolchain."""
    sources = {
        package / place: ROOT / "bazel-bin" / target.replace(":", "/")
        for place, target in BINARIES.items()
    }
    linked = {each for binary in sources.values() for each in loaded_by(binary) if each != LIBGCC}
    # These are loaded when they are needed, and keep their symbols to themselves.
    lazy = {
        each
        for first in (TOOLCHAIN / "lib/libucp.so.0", S3_CLIENT)
        for each in {first, *loaded_by(first)}
    }
    libraries = linked | lazy | {LIBGCC}
    sources |= {package / "_lib" / own_name(each.name): each for each in libraries}
    # UCX finds its plug-ins, and their functions, by name.
    sources |= {package / "_lib/ucx" / each.name: each for each in UCX_PLUGINS}
    defined = output_of("nm", "-Dj", "--defined-only", "--without-symbol-versions", *linked).split()
    versions = re.compile(r"(GLIBCXX|CXXABI)_|.*:$")
    write(
        scratch / "symbols",
        "".join(f"{name} dt_{name}\n" for name in sorted(set(defined)) if not versions.match(name)),
    )

    for path, source in sources.items():
        copy(source, path)
        path.chmod(0o755)
        output_of("strip", "--strip-unneeded", path)
        edits = [
            [
                "--force-rpath",
                "--set-rpath",
                "$ORIGIN/" + os.path.relpath(package / "_lib", path.parent),
            ]
        ]
        for needed in output_of(TOOLS / "patchelf", "--print-needed", path).split():
            if TOOLCHAIN / "lib" / needed in (
                libraries if "libhwy" in path.name else linked | lazy
            ):
                edits[0] += ["--replace-needed", needed, own_name(needed)]
        if source in libraries:
            edits.append(["--set-soname", path.name])
        if source not in lazy and source not in UCX_PLUGINS:
            edits.append(["--rename-dynamic-symbols", str(scratch / "symbols")])
        for edit in edits:
            output_of(TOOLS / "patchelf", *edit, path)
    return libraries


def add_metadata(folder: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    fields = [
        ("Metadata-Version", "2.4"),
        ("Name", project["name"]),
        ("Version", VERSION),
        ("Summary", project["description"]),
        ("License-Expression", project["license"]),
        ("License-File", "LICENSE"),
        ("Requires-Python", project["requires-python"]),
        ("Description-Content-Type", "text/markdown"),
    ]
    head = "".join(f"{name}: {value}\n" for name, value in fields)
    write(folder / "METADATA", f"{head}\n{(ROOT / project['readme']).read_text()}")
    write(
        folder / "WHEEL",
        f"Wheel-Version: 1.0\nGenerator: dtensor\nRoot-Is-Purelib: false\nTag: {TAG}\n",
    )
    groups = {"console_scripts": project["scripts"]} | project["entry-points"]
    write(
        folder / "entry_points.txt",
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
            for group, entries in groups.items()
        ),
    )
    copy(ROOT / "LICENSE", folder / "licenses/LICENSE")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel")
    parser.add_argument("folder", metavar="DIR", nargs="?", type=Path, default=ROOT / "dist")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        [ROOT / "dev", "bazel", "build", *(f"//{target}" for target in BINARIES.values())],
        check=True,
    )
    with tempfile.TemporaryDirectory() as scratch:
        staged = Path(scratch, "wheel")
        shutil.copytree(
            ROOT / "python/dtensor",
            staged / "dtensor",
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        about = staged / f"{NAME}-{VERSION}.dist-info"
        add_metadata(about)
        libraries = add_binaries(staged / "dtensor", Path(scratch))
        compiled_in = {
            TOOLCHAIN / "include" / name for name in ("CLI/CLI.hpp", "nlohmann/json.hpp")
        }
        add_licences(about / "licenses", libraries | compiled_in)
        nanobind = TOOLS.parent / "lib/python3.12/site-packages"
        copy(next(nanobind.glob("nanobind-*/**/LICENSE")), about / "licenses/nanobind/LICENSE")
        output_of(TOOLS / "python", "-I", "-m", "wheel", "pack", staged, "--dest-dir", folder)
    print(folder / f"{NAME}-{VERSION}-{TAG}.whl")


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"dev: {error}")
