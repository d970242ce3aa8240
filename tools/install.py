"""Lays out the command, the libraries and the headers, for ./dev install and ./dev package.

Nothing in the result names its own place, so it can be moved. It carries the shared libraries that
it takes from the toolchain, in lib/dtensor.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLCHAIN = Path(os.environ["CONDA_PREFIX"])
COMPILER = os.environ["CXX"]
VERSION = re.findall(r'"(.+)"', (ROOT / "version.h").read_text())[0]
# What an install wrote, so that the next one can remove it, and nothing else.
RECORD = "share/doc/dtensor/installed.txt"
UCX_PLUGINS = [
    TOOLCHAIN / f"lib/ucx/libuct_{name}.so.0" for name in ("ib", "ib_efa", "ib_mlx5", "rdmacm")
]
S3_CLIENT = TOOLCHAIN / "lib/libaws-c-s3.so.1.0"
COMPLETIONS = {
    "bash": "bash-completion/completions/dtensor",
    "fish": "fish/vendor_completions.d/dtensor.fish",
}


def output_of(*command: str | Path) -> str:
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if ran.returncode != 0:
        sys.exit(f"{ran.stderr}dev: {command[0]} failed")
    return ran.stdout


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def loaded_by(binary: Path) -> set[Path]:
    """The toolchain's libraries that it needs, by their names at run time."""
    paths = re.findall(r"=> (.+) \(0x", output_of("ldd", binary))
    return {TOOLCHAIN / "lib" / Path(p).name for p in paths if Path(p).is_relative_to(TOOLCHAIN)}


@dataclass
class Linked:
    objects: list[str]
    # The toolchain's, and the flags for all others.
    libraries: list[Path]
    flags: list[str]

    @staticmethod
    def by(*targets: str) -> "Linked":
        query = ["cquery", " + ".join(targets), "--output=starlark"]
        words = output_of(ROOT / "dev", "bazel", *query, "--starlark:file=tools/link_inputs.cquery")
        linked = Linked([], [], ["-pthread"])
        for word in dict.fromkeys([*words.splitlines(), "-lstdc++"]):
            library = TOOLCHAIN / "lib" / f"lib{word.removeprefix('-l')}.so"
            if word.endswith(".o"):
                linked.objects.append(word)
            elif word.startswith("-l") and library.exists():
                soname = re.findall(r"SONAME +(\S+)", output_of("objdump", "-p", library))[0]
                linked.libraries.append(library.with_name(soname))
            elif word and str(TOOLCHAIN) not in word:
                linked.flags.append(word)
        return linked

    def arguments(self, prefix: str) -> list[str]:
        libraries = [f"{prefix}/lib/dtensor/{library.name}" for library in self.libraries]
        return ["-Wl,--gc-sections,--as-needed", *libraries, *self.flags]


def add_archive(prefix: Path, name: str, linked: Linked) -> None:
    """As one object, so that a program gets the backends, which nothing refers to."""
    whole = prefix / f"lib/{name}.o"
    output_of("ld.lld", "--relocatable", "--unique", "-o", whole, *linked.objects)
    output_of("ar", "rcs", prefix / f"lib/lib{name}.a", whole)
    whole.unlink()


def add_own_shared_library(prefix: Path, linked: Linked) -> None:
    """Its name has the whole version, since a program must be compiled again for each."""
    name = f"libdtensor.so.{VERSION}"
    flags = [
        "-soname",
        name,
        "-rpath",
        "$ORIGIN/dtensor",
        "--version-script=tools/exports.map",
        "--no-undefined",
    ]
    link = [COMPILER, "-shared", "-fuse-ld=lld", "-s", "-Wl," + ",".join(flags), *linked.objects]
    output_of(*link, "-o", prefix / "lib" / name, *linked.arguments(str(prefix)))
    (prefix / "lib/libdtensor.so").symlink_to(name)


def add_shared_libraries(prefix: Path, direct: Iterable[Path]) -> None:
    needed = {library for each in direct for library in loaded_by(each) | {each}}
    for library in needed:
        copy(library, prefix / "lib/dtensor" / library.name)
    add_licences(prefix / "share/doc/dtensor/third_party", needed)


def add_ucx(prefix: Path) -> None:
    """With the plug-ins for RDMA, which it looks for beside itself."""
    add_shared_libraries(prefix, [TOOLCHAIN / "lib/libucp.so.0"])
    for plugin in UCX_PLUGINS:
        copy(plugin, prefix / "lib/dtensor/ucx" / plugin.name)


def add_licences(folder: Path, needed: set[Path]) -> None:
    for record in (TOOLCHAIN / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        if not needed.intersection(TOOLCHAIN / file for file in package["files"]):
            continue
        licences = folder / package["name"]
        write(licences / "ABOUT", f"{package['name']} {package['version']}: {package['license']}\n")
        texts = Path(package.get("extracted_package_dir", "")) / "info/licenses"
        if texts.is_dir():
            shutil.copytree(texts, licences, dirs_exist_ok=True)


def add_headers(prefix: Path) -> None:
    """Every header of the library's folders that is not under an internal/."""
    umbrella = ROOT / "dtensor.h"
    folders = set(re.findall(r'#include "dtensor/(\w+)/', umbrella.read_text()))
    found = [path for folder in folders for path in (ROOT / folder).rglob("*.h")]
    for path in [umbrella, ROOT / "version.h", *found]:
        if "internal" not in path.relative_to(ROOT).parts:
            copy(path, prefix / "include/dtensor" / path.relative_to(ROOT))
    shutil.copytree(TOOLCHAIN / "include/absl", prefix / "include/dtensor/third_party/absl")


def filled(template: str, **values: str) -> str:
    text = (ROOT / "tools" / template).read_text()
    return re.sub(r"@(\w+)@", lambda match: (values | {"version": VERSION})[match[1]], text)


def add_command(prefix: Path, linked: Linked) -> None:
    command = prefix / "bin/dtensor"
    command.parent.mkdir()
    link = [COMPILER, "-fuse-ld=lld", "-s", "-o", str(command), "-Wl,-rpath,$ORIGIN/../lib/dtensor"]
    output_of(*link, *linked.objects, *linked.arguments(str(prefix)))
    for shell, path in COMPLETIONS.items():
        write(prefix / "share" / path, output_of(command, "completion", shell))


def lay_out(prefix: Path, with_cuda: bool) -> None:
    backends = "//:backends" if with_cuda else "//:cpu_backends"
    command = Linked.by("//cli:main", backends)
    archives = {
        "dtensor": Linked.by("//:portable", backends),
        "dtensor_planner": Linked.by("//:planner"),
    }
    add_shared_libraries(prefix, {*command.libraries, *archives["dtensor"].libraries})
    add_ucx(prefix)
    add_shared_libraries(prefix, [S3_CLIENT])
    add_command(prefix, command)
    add_headers(prefix)
    for name, linked in archives.items():
        add_archive(prefix, name, linked)
    add_own_shared_library(prefix, archives["dtensor"])
    # A program's inline code calls Abseil itself.
    abseil = [
        each for each in archives["dtensor"].libraries if re.match(r"lib(absl|stdc)", each.name)
    ]
    packages = {
        **{name: (f"lib{name}.a", linked) for name, linked in archives.items()},
        "dtensor_shared": ("libdtensor.so", Linked([], abseil, ["-pthread"])),
    }
    quoted = {}
    for name, (file, linked) in packages.items():
        libraries = " ".join(linked.arguments("${prefix}"))
        write(
            prefix / f"lib/pkgconfig/{name}.pc",
            filled("dtensor.pc.in", name=name, file=file, libraries=libraries),
        )
        quoted[name] = " ".join(f'"{word}"' for word in linked.arguments("${_dtensor_prefix}"))
    for name in ("dtensorConfig.cmake", "dtensorConfigVersion.cmake"):
        write(prefix / "lib/cmake/dtensor" / name, filled(f"{name}.in", **quoted))
    for path in [ROOT / "LICENSE", *ROOT.glob("*.md"), *(ROOT / "docs").glob("*.*")]:
        if path.suffix in ("", ".md", ".svg", ".json"):
            copy(path, prefix / "share/doc/dtensor" / path.relative_to(ROOT))
    for path in (ROOT / "examples").iterdir():
        if path.suffix in (".cc", ".h", ".json", ".py") and not path.stem.endswith("_test"):
            copy(path, prefix / "share/doc/dtensor/examples" / path.name)
    # train.cc reads its flags with it.
    shutil.copytree(TOOLCHAIN / "include/CLI", prefix / "share/doc/dtensor/examples/CLI")
    add_licences(prefix / "share/doc/dtensor/third_party", {TOOLCHAIN / "include/CLI/CLI.hpp"})


def install(staged: Path, prefix: Path) -> None:
    names = sorted(str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file())
    earlier = (prefix / RECORD).read_text().splitlines() if (prefix / RECORD).exists() else []
    # A file that is in use can be unlinked, but not written to.
    for name in {*earlier, *names}:
        (prefix / name).unlink(missing_ok=True)
    write(prefix / RECORD, "".join(f"{name}\n" for name in names))
    for name in names:
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(staged / name, prefix / name, follow_symlinks=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("install").add_argument("prefix", metavar="PREFIX", type=Path)
    package = actions.add_parser("package")
    package.add_argument("file", metavar="FILE", nargs="?", default=f"dtensor-{VERSION}.tar.gz")
    package.add_argument("--cuda", action="store_true", help="add the GPU backend")
    arguments = parser.parse_args()
    is_install = arguments.action == "install"
    own = ["include/dtensor", "share/doc/dtensor"]
    if is_install and any((arguments.prefix / folder).resolve() == ROOT for folder in own):
        parser.error("the install would overwrite the checkout; choose another PREFIX")

    subprocess.run([ROOT / "dev", "bazel", "build", "//cli:dtensor", "//examples:join"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        staged = Path(scratch, f"dtensor-{VERSION}")
        lay_out(staged, is_install or arguments.cuda)
        if is_install:
            install(staged, arguments.prefix)
        else:
            with tarfile.open(arguments.file, "w:gz", compresslevel=3) as archive:
                archive.add(staged, staged.name)
    print(arguments.prefix / "bin/dtensor" if is_install else arguments.file)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"dev: {error}")
