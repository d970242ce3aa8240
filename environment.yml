# Everything that the build, the tests, the linters and the benchmarks need. `./dev` creates it.
name: dtensor
channels:
  - conda-forge
dependencies:
  - bazel=7.7.1
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - lld=22.1.0
  - libabseil=20260107.1
  - nlohmann_json=3.12
  - gtest=1.17
  - gmock=1.17
  - openmpi=5.0.11
  - ucx=1.22
  - libhwy=1.4
  - onednn-cpu-threadpool=3.13.4
  - xxhash=0.8.3
  - libdeflate=1.25
  - zstd=1.5.7
  - libsodium=1.0.22
  - aws-c-s3=1.0.0
  - seaweedfs=4.18
  - dlpack=1.3
  - cli11=2.7.2
  - cmake=4.4.4
  - ninja=1.13.2
  - pkg-config=0.29.2
  - git=2.56.0
  - python=3.11
  - jsonschema=4.26.0
  - buildifier=8.5.1
  - clang-tools=22.1.0
  - clang-22=22.1.0
  - shellcheck=0.11.0
  - ruff=0.16.9
  - mypy=2.3.0
