"""dtensor inside PyTorch. Importing this registers the backend "dtensor"."""

from dtensor.torch import _backend
from dtensor.torch._accelerate import Acceleration, accelerate
from dtensor.torch._backend import all_reduce, empty
from dtensor.torch._load import load
from dtensor.torch._redistribute import redistribute, redistribute_state
from dtensor.torch._save import save

__all__ = [
    "Acceleration",
    "accelerate",
    "all_reduce",
    "empty",
    "load",
    "redistribute",
    "redistribute_state",
    "save",
]

_backend.register()
