# NVIDIA's disassembler, which `./dev test-kernels` creates where the CUDA toolkit has none.
name: dtensor-sass
channels:
  - conda-forge
dependencies:
  - cuda-cuobjdump=13.0.85
  - cuda-nvdisasm=13.0.85
