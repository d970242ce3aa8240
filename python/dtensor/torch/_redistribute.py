"""Moves PyTorch's DTensors by dtensor's plans."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Replicate, Shard

from dtensor._arguments import Size
from dtensor._errors import InvalidInputError
from dtensor.torch import _private, _worlds
from dtensor.torch._layouts import is_plain_partial
from dtensor.torch._moves import batch_for
from dtensor.torch._state import flatten, rebuilt


def with_one_reduction(tensor: DTensor) -> DTensor:
    """Leaves to PyTorch the Partials that have code of their own, and those of mixed kinds."""
    partials = [each for each in tensor.placements if each.is_partial()]
    if all(is_plain_partial(each) and each == partials[0] for each in partials):
        return tensor
    return tensor.redistribute(
        placements=[Replicate() if each.is_partial() else each for each in tensor.placements]
    )


def _moved(tensor: DTensor, target: _private.Spec, memory: int) -> DTensor:
    source, local = _private.spec_of(tensor), _private.local_of(tensor)
    batch = batch_for(((source, target),), [local], memory)
    if source.mesh != target.mesh:
        batch.check_agreement()
    return _private.wrap(local.detach() if batch.is_identity else batch.run([local])[0], target)


class _Redistribute(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, target: _private.Spec, memory: int) -> DTensor:
        ctx.source, ctx.memory = _private.spec_of(tensor), memory
        return _moved(tensor, target, memory)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None, None]:
        gradient = with_one_reduction(gradient)
        source, own = ctx.source, _private.spec_of(gradient)
        # Each addend needs the whole gradient, unless that is in addends along the same axis too.
        kept = own.placements if own.mesh == source.mesh else [None] * source.mesh.ndim
        placements = tuple(
            Replicate() if each.is_partial() and each != other else each
            for each, other in zip(source.placements, kept, strict=True)
        )
        target = (
            _private.with_meta(source, own)
            if placements == source.placements
            else _private.moved_spec(own, source.mesh, placements)
        )
        return _Redistribute.apply(gradient, target, ctx.memory), None, None


def _check_mesh(tensor: DTensor, mesh: DeviceMesh) -> None:
    if mesh.device_type != tensor.device_mesh.device_type:
        raise InvalidInputError(
            f"the tensor is on a {tensor.device_mesh.device_type} mesh, and the target is a"
            f" {mesh.device_type} one; move its local tensors to that device first"
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def redistribute(
    tensor: DTensor,
    mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    memory: Size | None = None,
) -> DTensor:
    """Returns the same values in another layout, moving the fewest bytes. It is differentiable.

    `mesh` may differ from the tensor's, in its shape and in its ranks. Every rank of both then
    makes the call. `memory` is what a rank may use beside its source and its result.
    """
    if not isinstance(tensor, DTensor):
        raise TypeError(f"redistribute takes a DTensor, not a {type(tensor).__name__}")
    mesh = tensor.device_mesh if mesh is None else mesh
    _check_mesh(tensor, mesh)
    if placements is None or len(placements) != mesh.ndim:
        raise InvalidInputError(f"give one placement for each of the mesh's {mesh.ndim} dims")
    placements = [
        Shard(each.dim + tensor.ndim)
        if type(each) is Shard and -tensor.ndim <= each.dim < 0
        else each
        for each in placements
    ]
    tensor = with_one_reduction(tensor)
    target = _private.moved_spec(_private.spec_of(tensor), mesh, placements)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Redistribute.apply(tensor, target, _worlds.budget(memory))
    return _moved(tensor, target, _worlds.budget(memory))


def redistribute_state(
    state: Mapping[str, Any], *, like: Mapping[str, Any], memory: Size | None = None
) -> dict[str, Any]:
    """Moves the DTensors of `state` as one batch, to the layouts of those in `like`.

    Both may be nested. Whatever is not a DTensor in `state` stays as it is. A DTensor whose
    counterpart is a plain tensor becomes whole on its own mesh. No gradient flows.
    """
    sources, targets = flatten(state), flatten(like)
    names = sorted(name for name, entry in sources.items() if isinstance(entry.value, DTensor))
    for name, entry in targets.items():
        if isinstance(entry.value, DTensor) and not (
            name in sources and isinstance(sources[name].value, DTensor)
        ):
            raise InvalidInputError(
                f"{name!r} is a DTensor in `like`,"
                " but not in the state; wrap it with DTensor.from_local"
            )
    specs, locals_ = [], []
    for name in names:
        tensor = with_one_reduction(sources[name].value.detach())
        model = targets[name].value if name in targets else None
        if not isinstance(model, torch.Tensor) or model.shape != tensor.shape:
            raise InvalidInputError(f"`like` has no tensor {name!r} of shape {list(tensor.shape)}")
        source = _private.spec_of(tensor)
        if isinstance(model, DTensor):
            _check_mesh(tensor, model.device_mesh)
            specs.append((source, _private.with_meta(_private.spec_of(model), source)))
        else:
            specs.append(
                (source, _private.moved_spec(source, source.mesh, [Replicate()] * source.mesh.ndim))
            )
        locals_.append(_private.local_of(tensor))
    if not names:
        return rebuilt(state, {})
    if len(devices := {str(local.device) for local in locals_}) > 1:
        raise InvalidInputError(
            f"the state is on {' and '.join(sorted(devices))};"
            " move each device's part in a call of its own"
        )
    batch = batch_for(tuple(specs), locals_, _worlds.budget(memory))
    batch.check_agreement(names)
    moved = {
        name: _private.wrap(local, target) if isinstance(targets[name].value, DTensor) else local
        for name, local, (_, target) in zip(names, batch.run(locals_), specs, strict=True)
    }
    return rebuilt(state, moved)
