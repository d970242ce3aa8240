"""The project's C++ rules: one include prefix, one set of warnings, and the order of folders."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

_COPTS = [
    "-Wall",
    "-Wextra",
    "-Wshadow=local",
    "-Wno-missing-field-initializers",  # Options are given with designated initialisers.
    "-Wno-maybe-uninitialized",  # GCC reports every copy of an empty absl::InlinedVector.
    "-Werror",
]

# A folder may use only the folders before it.
_LAYERS = [
    "tensor",
    "mesh",
    "placement",
    "collectives",
    "redistribute",
    "dtensor",
    "checkpoint",
    "cli",
    "testing",
    "examples",
    "bench",
]

def later_layers():
    """Returns the visibility of this folder's libraries: itself, later folders and the root."""
    layer = native.package_name().split("/")[0]
    return ["//:__pkg__"] + [
        "//{}:__subpackages__".format(name)
        for name in _LAYERS[_LAYERS.index(layer):]
    ]

def dtensor_library(name, deps = [], **kwargs):
    """A library whose headers are included as "dtensor/FOLDER/FILE.h"."""
    cc_library(
        name = name,
        copts = _COPTS,
        include_prefix = ("dtensor/" + native.package_name()).rstrip("/"),
        strip_include_prefix = "/" + native.package_name(),
        linkstatic = True,
        deps = deps + ["@conda//:abseil"],
        **kwargs
    )

def dtensor_binary(name, copts = [], **kwargs):
    cc_binary(name = name, copts = _COPTS + copts, **kwargs)

def dtensor_test(name, deps = [], **kwargs):
    """A GoogleTest program. Its own code is barely optimised, which halves the time to build it."""
    cc_test(
        name = name,
        copts = _COPTS + ["-Og"],
        linkstatic = True,
        deps = deps + ["//testing:matchers"],
        **kwargs
    )

def python_test(name, src, data = []):
    """A unittest script, run by the environment's Python."""

    # buildifier: disable=native-sh-test
    native.sh_test(
        name = name,
        srcs = ["@conda//:python"],
        args = ["$(location {})".format(src)],
        data = data + [src],
    )
