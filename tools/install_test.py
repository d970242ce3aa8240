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
        self.assertIn("reshard", (prefix / "share/bash-completion/completions/dtensor").read_text())

        (self.project / "CMakeLists.txt").write_text(documented("CMakeLists.txt"))
        run("cmake", "-GNinja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=self.project)
        run("cmake", "--build", "build", cwd=self.project)
        self.assertIn(RESULT, run(self.project / "build/main", env={}))

        prefix = prefix.rename(self.folder / "plain")
        search = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
        (self.project / "plan.cc").write_text(
            '#include "dtensor/redistribute/plan.h"\n'
            "int main() {\n"
            "  using namespace dtensor;\n"
            '  const auto rows = Layout::Parse("a=2:S(0)"), whole = Layout::Parse("a=2:R");\n'
            "  return Plan::Create({8}, DType::kF32, *rows, *whole)->world_size() == 2 ? 0 : 1;\n"
            "}\n"
        )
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
        needs = run("objdump", "-T", command, *command.parent.parent.glob("lib/dtensor/*"))
        self.assertLessEqual(max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))), 28)
        self.assertNotIn("nccl", run("ldd", command))
        self.assertIn('"verified": true', run(command, *MOVE, env={}))
        self.assertEqual(run(command, "--version").split(), command.parts[-3].split("-"))

    def test_another_workspace_depends_on_it_by_git_url(self):
        origin = self.folder / "origin"
        shutil.copytree(ROOT, origin, ignore=shutil.ignore_patterns(".git", "bazel-*", "*.tar.gz"))
        git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "-m", "All"]):
            run(*git, *words)
        workspace = documented("WORKSPACE").replace("URL", origin.as_uri())
        commit = run(*git, "rev-parse", "HEAD").strip()
        (self.project / "WORKSPACE").write_text(workspace.replace("COMMIT", commit))
        for name in ("BUILD.bazel", ".bazelrc"):
            (self.project / name).write_text(documented(name))
        bazel = [ROOT / "dev", "env", "bazel", "--batch", f"--output_base={self.folder}/output"]
        # Not optimised, and with no CUDA, which is quicker and is a build that nothing else tries.
        flags = ["--compilation_mode=fastbuild", "--repo_env=DTENSOR_CUDA=off"]
        self.assertIn(RESULT, run(*bazel, "run", *flags, "//:main", cwd=self.project))
