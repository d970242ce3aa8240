"""Everything that touches PyTorch's private names. tests/private_names_test.py tries each."""

import dataclasses
import functools
import importlib
import inspect
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any, TypeAlias, cast

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.distributed import distributed_c10d

from dtensor._errors import Error

# A DTensorSpec: a mesh, placements, a shape and a dtype.
Spec: TypeAlias = Any

Work: Any = _distributed_c10d.Work
Backend: Any = _distributed_c10d.Backend
# Where this is false, as in 2.11, a backend written in Python must be a whole ProcessGroup.
HAS_PYTHON_BACKENDS = "rank" in (Backend.__init__.__doc__ or "")

_HOOK = "redistribute_local_tensor"
_HOOK_USERS = ["_redistribute", "_dispatch", "_api"]
_HOOK_ARGUMENTS = ["local_tensor", "current_spec", "target_spec"]
_HOOK_OPTIONS = {"async_op", "is_backward", "is_explicit", "use_graph_based_transform"}
_SPEC_FIELDS = {
    "mesh",
    "placements",
    "tensor_meta",
    "shard_order",
    "use_strided_shard_as_shard_order",
}


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"torch.distributed.tensor.{name}")


def default_store() -> Any:
    return distributed_c10d._get_default_store()


def innermost_store(store: Any) -> Any:
    return store._underlying_non_prefix_store if isinstance(store, dist.PrefixStore) else store


def timeout_of(group: Any) -> timedelta:
    for device in group._device_types:
        try:
            return cast(timedelta, group._get_backend(device).options._timeout)
        except (AttributeError, RuntimeError):
            continue
    return cast(timedelta, dist.default_pg_timeout)


def arrived(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a functional collective's result, or any other tensor itself."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def is_transformed() -> bool:
    """Whether operations are being recorded or rewritten, as by torch.compile and vmap."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
    )


_TRACING_MODES = [
    getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")
]


def is_dispatch_watched() -> bool:
    """By a dispatch mode, such as CommDebugMode, by the profiler, or by torch.func."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch.autograd._profiler_enabled()
        or torch._C._are_functorch_transforms_active()
    )


def checks_collectives() -> bool:
    is_detailed = dist.get_debug_level() == dist.DebugLevel.DETAIL
    return bool(is_detailed or os.environ.get("TORCH_DIST_NAN_CHECK") == "1")


def spec_of(tensor: Any) -> Spec:
    return tensor._spec


def local_of(tensor: Any) -> torch.Tensor:
    """Outside autograd."""
    return arrived(tensor._local_tensor)


def moved_spec(spec: Spec, mesh: Any, placements: Sequence[Any]) -> Spec:
    return type(spec)(mesh, tuple(placements), tensor_meta=spec.tensor_meta)


def with_meta(spec: Spec, other: Spec) -> Spec:
    """The layout of `spec`, with the shape, strides and dtype of `other`."""
    return spec.shallow_copy_with_tensor_meta(other.tensor_meta)


def wrap(local: torch.Tensor, spec: Spec) -> Any:
    return _module("_api").DTensor(local, spec, requires_grad=False)


def split_factor(placement: Any) -> int | None:
    """Of a strided shard, and None for any other placement."""
    is_strided = type(placement) is _module("placement_types")._StridedShard
    return int(placement.split_factor) if is_strided else None


def strides_mean_order(spec: Spec) -> bool:
    return getattr(spec, "use_strided_shard_as_shard_order", True) is not False


def shard_order(spec: Spec) -> list[int]:
    """The mesh dims that shard, in the order that they cut, as far as the spec records it."""
    return [axis for entry in spec.shard_order or () for axis in entry.mesh_dims]


def hook_users() -> list[ModuleType]:
    """The modules that make all redistributions through one function, which each has imported."""
    try:
        modules = [_module(name) for name in _HOOK_USERS]
        functions = {getattr(module, _HOOK) for module in modules}
        names = list(inspect.signature(getattr(modules[0], _HOOK)).parameters)
        fields = {field.name for field in dataclasses.fields(_module("_dtensor_spec").DTensorSpec)}
    except (ImportError, AttributeError, TypeError) as error:
        change = str(error)
    else:
        if len(functions) > 1:
            change = f"its modules have different functions called {_HOOK}"
        elif names[:3] != _HOOK_ARGUMENTS or not set(names[3:]) <= _HOOK_OPTIONS:
            change = f"{_HOOK} takes {', '.join(names)}"
        elif not fields <= _SPEC_FIELDS:
            change = f"DTensorSpec has {', '.join(sorted(fields - _SPEC_FIELDS))}"
        else:
            return modules
    raise Error(
        f"can't accelerate PyTorch {torch.__version__}, whose private names have changed: {change};"
        " call dtensor.torch.redistribute instead"
    )


def replace_hook(modules: Sequence[ModuleType], function: Callable[..., Any]) -> None:
    for module in modules:
        setattr(module, _HOOK, function)


def hook_in(modules: Sequence[ModuleType]) -> Any:
    return getattr(modules[0], _HOOK)
