"""Uses dtensor from outside the checkout, in each way of docs/install.md, with that page's files.

It runs Bazel, so it can't be a Bazel test: use ./dev test-install.
"""

import os
import re
import shlex
import shutil
import subprocess
import tarfile
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLCHAIN = os.environ["CONDA_PREFIX"]
RESULT = "[[3, 4, 5],\n [9, 10, 11],\n [15, 16, 17],\n [21, 22, 23]]"
MOVE = ["run", "--shape", "64x48", "--from", "a=2,b=2:P,S(1)", "--to", "c=3:S(0)", "--json"]
ON_UCX = ["--backend", "ucx", "--ranks-per-host", "2"]
UCX_ON_LOOPBACK = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
BAZELS_OWN_MODULES = [
    "apple_support",
    "buildozer",
    "platforms",
    "protobuf",
    "rules_cc",
    "rules_java",
    "rules_license",
    "rules_proto",
    "rules_python",
    "zlib",
]
HOST_PLATFORM = 'use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")'
PLANNING_PROGRAM = (
    '#include "dtensor/redistribute/plan.h"\n'
    "int main() {\n"
    "  using namespace dtensor;\n"
    '  const auto rows = Layout::Parse("a=2:S(0)"), whole = Layout::Parse("a=2:R");\n'
    "  return Plan::Create({8}, DType::kF32, *rows, *whole)->world_size() == 2 ? 0 : 1;\n"
    "}\n"
)


def run(*command, cwd=None, env=None):
    ran = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, f"{command}\n{ran.stdout}{ran.stderr}"
    return ran.stdout


def documented(name):
    """The block of the manual whose first line names this file."""
    return re.search(rf"```\w+\n# {name}\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.S)[
        1
    ]


class Outside(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.project = self.folder / "project"
        self.project.mkdir()
        shutil.copy(ROOT / "examples/two_ranks.cc", self.project / "main.cc")

    def assert_needs_no_toolchain(self, program):
        self.assertNotIn(TOOLCHAIN, run("ldd", program))

    def test_an_install_serves_cmake_and_pkg_config_after_a_move(self):
        others = self.folder / "first/include/absl/status/status.h"
        others.parent.mkdir(parents=True)
        others.write_text("#error another Abseil")
        (self.folder / "first").chmod(0o700)
        run(ROOT / "dev", "install", "first", cwd=self.folder)
        self.assertTrue(others.exists())
        self.assertEqual((self.folder / "first").stat().st_mode & 0o777, 0o700)
        prefix = (self.folder / "first").rename(self.folder / "moved é")
        self.assertIn('"verified": true', run(prefix / "bin/dtensor", *MOVE, env={}))
        self.assertNotIn("nccl", run("ldd", prefix / "bin/dtensor"))
        self.assertIn("reshard", (prefix / "share/bash-completion/completions/dtensor").read_text())

        (self.project / "CMakeLists.txt").write_text(
            documented("CMakeLists.txt")
            + "add_executable(shared main.cc)\ntarget_link_libraries(shared dtensor::shared)\n"
        )
        run("cmake", "-GNinja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=self.project)
        run("cmake", "--build", "build", cwd=self.project)
        for program in ("main", "shared"):
            self.assertIn(RESULT, run(self.project / "build" / program, env={}))

        prefix = prefix.rename(self.folder / "plain")
        search = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
        (self.project / "plan.cc").write_text(PLANNING_PROGRAM)
        for source, package, printed in [
            ("main", "dtensor", RESULT),
            ("plan", "dtensor_planner", ""),
        ]:
            flags = shlex.split(run("pkg-config", "--cflags", "--libs", package, env=search))
            run(os.environ["CXX"], f"{source}.cc", *flags, "-o", source, cwd=self.project)
            self.assertIn(printed, run(self.project / source, env={}))

        manual = prefix / "share/doc/dtensor"
        for page in manual.glob("**/*.md"):
            for link in re.findall(r"\]\(([./]*examples/[^)]+)\)", page.read_text()):
                self.assertTrue((page.parent / link).exists(), link)
        flags = shlex.split(run("pkg-config", "--cflags", "dtensor", env=search))
        # A copy of the system's would hide that CLI11 is missing.
        self.assertTrue((manual / "examples/CLI/CLI.hpp").exists())
        for example in ("train.cc", "gpt2.cc"):
            run(os.environ["CXX"], "-fsyntax-only", manual / "examples" / example, *flags)

    def test_a_package_runs_anywhere(self):
        run(ROOT / "dev", "package", "packed.tar.gz", cwd=self.folder)
        with tarfile.open(self.folder / "packed.tar.gz") as archive:
            archive.extractall(self.folder / "any where", filter="data")
        (command,) = self.folder.glob("any where/dtensor-*/bin/dtensor")
        self.assert_needs_no_toolchain(command)
        needs = run("objdump", "-T", command, *command.parent.parent.glob("lib/**/*.so*"))
        self.assertLessEqual(max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))), 28)
        self.assertNotIn("nccl", run("ldd", command))
        self.assertIn('"verified": true', run(command, *MOVE, env={}))
        self.assertIn('"verified": true', run(command, *MOVE, *ON_UCX, env=UCX_ON_LOOPBACK))
        self.assertEqual(run(command, "--version").split(), command.parts[-3].split("-"))

    def test_the_shared_library_has_all_of_the_public_api_and_no_more(self):
        prefix = self.folder / "prefix"
        run(ROOT / "dev", "install", prefix)
        headers = [
            path for path in (prefix / "include/dtensor").rglob("*.h") if "absl" not in path.parts
        ]
        text = "".join(path.read_text() for path in headers)
        included = set(re.findall(r'#include "dtensor/(.+)"', text))
        self.assertEqual(
            included | {"dtensor.h"},
            {str(path.relative_to(prefix / "include/dtensor")) for path in headers},
        )

        # A name of ours is exported only if a public header declares it, and not just ahead.
        code = re.sub(r"//.*|^(class|struct) \w+;", "", text, flags=re.M)
        declared = set(
            re.findall(r"(?:class|struct|namespace) (?:\[\[nodiscard]] )?(\w+)|(\w+)[(\[]", code)
        )
        exported = run("nm", "-DCj", "--defined-only", prefix / "lib/libdtensor.so").splitlines()
        names = {re.search(r"dtensor::(?:nn::|autograd::)?(\w+)", line)[1] for line in exported}
        self.assertEqual(names - {"".join(pair) for pair in declared} - {"operator"}, set())

        # Every operator is, though a friend's declaration alone would leave it hidden.
        defined = run("nm", "-C", "--defined-only", prefix / "lib/libdtensor.a")
        self.assertLessEqual(set(re.findall(r" T (dtensor::operator.*)", defined)), set(exported))

        # The command and the examples need nothing else.
        search = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
        flags = shlex.split(run("pkg-config", "--cflags", "--libs", "dtensor_shared", env=search))
        built = ROOT / "bazel-bin"
        run(ROOT / "dev", "bazel", "build", "//examples:train", "//examples:gpt2")
        for name, objects in {
            "train": [built / "examples/_objs/train_main/train.o"],
            "gpt2": [built / "examples/_objs/gpt2_main/gpt2.o"],
            "command": [
                built / "cli/_objs/main/main.o",
                built / "cli/_objs/commands/commands_joined.o",
                built / "cli/_objs/pictures/pictures_joined.o",
            ],
        }.items():
            run(os.environ["CXX"], *objects, *flags, "-o", self.folder / name)
        self.assertIn(
            '"verified": true', run(self.folder / "command", *MOVE, *ON_UCX, env=UCX_ON_LOOPBACK)
        )

        # And the archive can go into someone else's shared library.
        run(
            os.environ["CXX"],
            "-shared",
            "-fuse-ld=lld",
            "-Wl,--whole-archive",
            prefix / "lib/libdtensor.a",
            "-Wl,--no-whole-archive",
            "-o",
            self.folder / "theirs.so",
        )

    def depend_by_git_url(self, name):
        """Writes the manual's files, with `name` among them. Returns the command for Bazel."""
        origin = self.folder / "origin"
        shutil.copytree(ROOT, origin, ignore=shutil.ignore_patterns(".git", "bazel-*", "*.tar.gz"))
        git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "-m", "All"]):
            run(*git, *words)
        commit = run(*git, "rev-parse", "HEAD").strip()
        text = documented(name).replace("URL", origin.as_uri()).replace("COMMIT", commit)
        (self.project / name).write_text(text)
        (self.project / "plan.cc").write_text(PLANNING_PROGRAM)
        (self.project / "nosy.cc").write_text('#include "dtensor/placement/internal/tiling.h"\n')
        (self.project / "BUILD.bazel").write_text(
            documented("BUILD.bazel")
            + 'cc_binary(name = "plan", srcs = ["plan.cc"], deps = ["@dtensor//:planner"])\n'
            + 'cc_library(name = "nosy", srcs = ["nosy.cc"], deps = ["@dtensor//:planner"])\n'
        )
        # Clang, not optimised, and with no CUDA: it is quickest, and nothing else tries it.
        flags = "build --compilation_mode=fastbuild --repo_env=DTENSOR_CUDA=off\n"
        flags += "build --repo_env=CC=clang-22 --linkopt=--driver-mode=g++\n"
        flags += "build --copt=-fpch-instantiate-templates --copt=-Xclang=-fno-validate-pch\n"
        # The toolchain may be under /tmp, which the sandbox would hide.
        flags += "build --noincompatible_sandbox_hermetic_tmp\n"
        (self.project / ".bazelrc").write_text(documented(".bazelrc") + flags)
        bazel = [ROOT / "dev", "env", "bazel", f"--output_base={self.folder}/output"]
        self.addCleanup(run, *bazel, "shutdown", cwd=self.project)
        return bazel

    def test_a_module_depends_on_it(self):
        bazel = self.depend_by_git_url("MODULE.bazel")
        flags = [f"--registry={self.folder.as_uri()}", "--experimental_repository_disable_download"]
        flags.append("--noenable_workspace")  # As in later Bazels.
        # Stand-ins for the modules that Bazel itself would download.
        (platforms,) = Path(TOOLCHAIN).glob("share/bazel/install/*/platforms")
        for name in BAZELS_OWN_MODULES:
            module = self.folder / "modules" / name
            source = platforms if name == "platforms" else ROOT / "third_party/stubs" / name
            shutil.copytree(source, module) if source.exists() else module.mkdir(parents=True)
            extension = HOST_PLATFORM if name == "platforms" else ""
            (module / "MODULE.bazel").write_text(f'module(name = "{name}")\n{extension}')
            flags.append(f"--override_module={name}={module}")
        self.assertIn(RESULT, run(*bazel, "run", *flags, "//:main", cwd=self.project))
        with self.assertRaisesRegex(AssertionError, "internal/tiling.h"):
            run(*bazel, "build", *flags, "//:nosy", cwd=self.project)

    def test_a_workspace_depends_on_it(self):
        bazel = self.depend_by_git_url("WORKSPACE")
        run(*bazel, "run", "--noenable_bzlmod", "//:plan", cwd=self.project)
        # The test above compiles the rest.
        run(*bazel, "build", "--noenable_bzlmod", "--nobuild", "//:main", cwd=self.project)
