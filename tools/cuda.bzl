"""Rules for the targets that need the CUDA toolkit."""

load("@dtensor_cuda//:toolkit.bzl", "HOST_COMPILER", "NVCC")

# Most of the time goes on each virtual architecture, and no kernel needs one after 90. The driver
# compiles the last for GPUs newer than any listed.
_TARGETS = [("80", "sm_80"), ("90", "sm_90"), ("90", "sm_100"), ("90", "compute_90")]

# For target_compatible_with: Bazel skips these targets where there is no toolkit.
NEEDS_CUDA = [] if NVCC else ["//tools:missing"]

def if_cuda(values):
    return values if NVCC else []

def cuda_object(name, src, hdrs):
    """Compiles `src` with nvcc into NAME.o.

    Args:
      name: the target's name.
      src: a .cu file.
      hdrs: every header of the project that it includes.
    """
    flags = ["-gencode arch=compute_{},code={}".format(*target) for target in _TARGETS]

    # As a tool, it is compiled once for the plain and the sanitizer builds.
    native.genrule(
        name = name,
        outs = [name + ".o"],
        cmd = "cp $(location {}_compiled) $@".format(name),
        tools = [name + "_compiled"],
        target_compatible_with = NEEDS_CUDA,
    )
    native.genrule(
        name = name + "_compiled",
        srcs = [src] + hdrs,
        outs = [name + "_compiled.o"],
        tags = ["manual"],
        cmd = " ".join([
            "mkdir $@.includes && ln -s $$PWD/{} $@.includes/dtensor &&".format(Label("//:WORKSPACE").workspace_root),
            "{} -ccbin {} -I $@.includes".format(NVCC, HOST_COMPILER),
            "-std=c++20 -O3 -Xcompiler -fPIC,-fvisibility=hidden --threads 2 -Werror all-warnings",
        ] + flags + ["-c $(location {}) -o $@ && rm -r $@.includes".format(src)]),
        target_compatible_with = NEEDS_CUDA,
    )
