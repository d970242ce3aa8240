# What the wheel is built with, besides the toolchain. `./dev wheel` creates it.
name: dtensor-wheel
channels:
  - conda-forge
dependencies:
  - python=3.12
  - nanobind=2.12.0
  - patchelf=0.19.2
  - wheel
