"""Plans and checkpoints for sharded tensors. `dtensor.torch` has the parts for PyTorch."""

from dtensor._arrays import Array
from dtensor._checkpoints import Checkpoint, StoredTensor, diff, open, reshard
from dtensor._errors import DamagedCheckpointError, DeadlineError, Error, InvalidInputError
from dtensor._native import VERSION as __version__
from dtensor._plans import Layout, Plan, layout, plan

__all__ = [
    "Array",
    "Checkpoint",
    "DamagedCheckpointError",
    "DeadlineError",
    "Error",
    "InvalidInputError",
    "Layout",
    "Plan",
    "StoredTensor",
    "__version__",
    "diff",
    "layout",
    "open",
    "plan",
    "reshard",
]
