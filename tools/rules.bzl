"""The project's C++ rules: one include prefix, one set of warnings, and the order of folders."""

load("@dtensor_mpi//:launcher.bzl", "MPIRUN")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":precompiled_header.bzl", "CODE_COPTS")

_COPTS = [
    "-Wall",
    "-Wextra",
    "-Wshadow=local",
    "-Wno-missing-field-initializers",  # Options are given with designated initialisers.
    "-Wno-maybe-uninitialized",  # GCC reports every copy of an empty absl::InlinedVector.
]

# A dependent workspace may have a compiler with other warnings. It doesn't search its own root for
# our files, and joined sources are named from there.
_PLACE_COPTS = ["-iquote."] if Label("//:WORKSPACE").workspace_root else ["-Werror"]

def _precompiled(is_test):
    """Returns the flags and the deps of a source. A test's own code is barely optimised."""
    name = "test_headers" if is_test else "library_headers"
    header = Label("//tools:" + name)
    path = "/".join([part for part in ["$(BINDIR)", header.workspace_root, "tools", name] if part])
    return CODE_COPTS + _COPTS + _PLACE_COPTS + ["-include", path + ".h"] + (["-Og"] if is_test else []), [header]

# A folder may use only the folders before it. Those not listed use the root's public targets.
_LAYERS = [
    "base",
    "tensor",
    "mesh",
    "placement",
    "collectives",
    "redistribute",
    "models",
    "dtensor",
    "checkpoint",
    "sync",
    "nn",
    "testing",
    "bench",
]

def later_layers():
    """Returns the visibility of this folder's libraries: itself, later folders and the root."""
    layer = native.package_name().split("/")[0]
    return ["//:__pkg__"] + [
        "//{}:__subpackages__".format(name)
        for name in _LAYERS[_LAYERS.index(layer):]
    ]

def dtensor_library(name, srcs = [], deps = [], copts = [], can_join = True, is_test = False, **kwargs):
    """A library whose headers are included as "dtensor/FOLDER/FILE.h".

    Args:
      name: the target's name.
      srcs: its sources. They are compiled as one file, since headers take most of the time, so no
        two may define the same private name.
      deps: what it uses, besides Abseil.
      copts: flags besides the project's.
      can_join: False if a source must be compiled alone.
      is_test: whether it holds test cases or their helpers.
      **kwargs: as for cc_library.
    """
    if can_join and len(srcs) > 1:
        joined = name + "_joined.cc"
        native.genrule(
            name = name + "_joined",
            srcs = srcs,
            outs = [joined],
            cmd = "printf '#include \"%s\"  // NOLINT(bugprone-suspicious-include)\\n' $(SRCS) > $@",
            tags = kwargs.get("tags"),
            testonly = kwargs.get("testonly"),
        )

        kwargs["textual_hdrs"] = srcs
        copts = copts + ["-Wno-subobject-linkage"]
        srcs = [joined]
    common_copts, common_deps = _precompiled(is_test) if srcs else ([], [])
    cc_library(
        name = name,
        srcs = srcs,
        copts = common_copts + copts,
        include_prefix = ("dtensor/" + native.package_name()).rstrip("/"),
        strip_include_prefix = "/" + native.package_name(),
        linkstatic = True,
        deps = deps + common_deps + ["@dtensor_conda//:abseil"],
        **kwargs
    )

def dtensor_binary(name, deps = [], copts = [], is_test = False, **kwargs):
    common_copts, common_deps = _precompiled(is_test)
    cc_binary(name = name, copts = common_copts + copts, deps = deps + common_deps, **kwargs)

def dtensor_test(name, deps = [], **kwargs):
    """A GoogleTest program."""
    copts, common_deps = _precompiled(is_test = True)
    cc_test(
        name = name,
        copts = copts,
        linkstatic = True,
        deps = deps + common_deps + ["//testing:matchers"],
        **kwargs
    )

def dtensor_suite(name, deps = [], **kwargs):
    """Test cases that are compiled once, and linked with each backend's harness."""
    dtensor_library(
        name = name,
        testonly = True,
        is_test = True,
        visibility = ["//:__subpackages__"],
        deps = deps + ["//testing:matchers"],
        alwayslink = True,
        **kwargs
    )

def gpu_test(name, deps):
    """Runs suites on real GPUs under --config=gpu. Otherwise Bazel builds it, and skips it.

    Args:
      name: the test's name. NAME_program is its program, and NAME_on_fakes the same on the fakes.
      deps: the suites.
    """
    for suffix, gpus in [("_program", "//collectives/internal/nccl:on_gpus"), ("_on_fakes", "//testing/gpu:fakes")]:
        dtensor_binary(
            name = name + suffix,
            testonly = True,
            is_test = True,
            visibility = ["//:__subpackages__"],
            deps = deps + [gpus, "//testing/backends:nccl_on_gpus"],
        )

    # buildifier: disable=native-sh-test
    native.sh_test(
        name = name,
        timeout = "eternal",
        srcs = [name + "_program"],
        data = [name + "_program"],
        # The sandbox hides the GPUs, and two tests would compete for them.
        tags = ["exclusive", "gpu", "local"],
        target_compatible_with = select({"//tools:has_gpus": [], "//conditions:default": ["//tools:missing"]}),
    )

def mpi_test(name, ranks, deps, srcs = [], **kwargs):
    """A GoogleTest program that runs under mpirun."""
    dtensor_binary(
        name = name + "_program",
        testonly = True,
        srcs = srcs,
        is_test = True,
        tags = ["manual"],
        deps = deps + ["//testing/backends:mpi"],
    )

    # buildifier: disable=native-sh-test
    native.sh_test(
        name = name,
        srcs = ["//testing/backends:mpirun.sh"],
        args = [MPIRUN, str(ranks), "$(location {}_program)".format(name)],
        data = [name + "_program"],
        tags = ["mpi"],
        **kwargs
    )

def python_test(name, src, data = [], env = {}, **kwargs):
    """A unittest script, run by the environment's Python."""

    # buildifier: disable=native-sh-test
    native.sh_test(
        name = name,
        srcs = ["@dtensor_conda//:python"],
        args = ["$(location //testing:run_unittest.py)", "$(location {})".format(src)],
        data = data + [src, "//testing:jobs.py", "//testing:run_unittest.py"],
        env = env | {"MPIRUN": MPIRUN, "PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": "."},
        **kwargs
    )
