# For ./dev bench. JAX and PyTorch need different versions of Abseil, so it can't go in peers.yml.
name: dtensor-jax
channels:
  - conda-forge
dependencies:
  - jax=0.10.2
  - jaxlib=0.10.2=cpu*
