workspace(name = "dtensor")

# Bazel's built-in packages load these three, and would download them.
local_repository(
    name = "rules_cc",
    path = "third_party/stubs/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "third_party/stubs/rules_python",
)

local_repository(
    name = "bazel_skylib",
    path = "third_party/stubs/bazel_skylib",
)

load("//third_party:conda.bzl", "conda_packages")

conda_packages(name = "conda")

load("//third_party:cuda.bzl", "cuda")

cuda(name = "cuda")

load("//third_party:mpi.bzl", "mpi")

mpi(name = "mpi")
