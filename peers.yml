# What dtensor is compared with, in ./dev conformance and ./dev bench. `./dev peers` creates it.
name: dtensor-peers
channels:
  - conda-forge
dependencies:
  - pytorch-cpu=2.14.1
  - transformers=5.9.0
  - accelerate
  - safetensors
  - numpy
  - zstandard
  - pip
