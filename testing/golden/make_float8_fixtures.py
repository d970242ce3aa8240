"""Makes float8.safetensors with PyTorch and torchao.

Usage:
  ./dev peers python -m pip install --no-deps --target /tmp/ao torchao==0.18.0
  PYTHONPATH=/tmp/ao ./dev peers python testing/golden/make_float8_fixtures.py
"""

import dataclasses
import itertools
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import torchao
from safetensors.torch import save_file
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, float8_training_tensor
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

Tensors = dict[str, torch.Tensor]
DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# No value that the f32 models cast is this near a rounding boundary, relative to its size.
MARGIN = 2.0**-17


def neighbours(values: torch.Tensor, steps: int) -> torch.Tensor:
    bits = values.float().view(torch.int32)[:, None] + torch.arange(-steps, steps + 1).int()
    return bits.flatten().view(torch.float32)


def casts(dtype: torch.dtype) -> Tensors:
    every_bf16 = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    codes, counts = (
        to_fp8_saturated(every_bf16.float(), dtype)
        .view(torch.uint8)
        .unique_consecutive(return_counts=True)
    )
    widened = torch.arange(256).byte().view(dtype).float()
    steps = widened[:128][widened[:128].isfinite()]
    steps = torch.cat([steps, 2 * steps[-1:] - steps[-2:-1]])
    near = neighbours(torch.cat([steps[1:], (steps[:-1] + steps[1:]) / 2]), 1)
    near = torch.cat([near, -near])
    return {
        "bf16_codes": codes,
        "bf16_counts": counts.int(),
        "widened": widened,
        "boundaries": near,
        "boundary_codes": to_fp8_saturated(near, dtype).view(torch.uint8),
    }


def scales(dtype: torch.dtype) -> Tensors:
    powers = torch.finfo(dtype).max / 2.0 ** torch.tensor([-20, -1, 0, 1, 2, 8, 9, 30])
    special = torch.tensor([0, 1e-42, 1e-13, 1e-12, 3e38, torch.inf, torch.nan])
    amaxes = torch.cat([neighbours(powers, 8), special, torch.exp(torch.randn(100) * 10)])
    return {
        "amaxes": amaxes,
        "scales": amax_to_scale(amaxes, dtype),
        "power_of_two_scales": amax_to_scale(amaxes, dtype, round_scales_to_power_of_2=True),
    }


class Mlp(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, width: int = 12, hidden: int = 22) -> None:
        super().__init__()
        self.gate_proj = torch.nn.Linear(width, hidden, bias=False)
        self.up_proj = torch.nn.Linear(width, hidden, bias=False)
        self.down_proj = torch.nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def run_mlp(given: Tensors, recipe: str, dtype: torch.dtype) -> Tensors:
    model = Mlp()
    model.load_state_dict({name: given[name] for name in model.state_dict()})
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    convert_to_float8_training(model.to(dtype), config=config)
    x = given["x"].to(dtype).clone().requires_grad_()
    y = model(x)
    y.backward(given["y_gradient"].to(dtype))
    return {"y": y, "gradient.x": x.grad} | {
        f"gradient.{name}": weight.grad for name, weight in model.named_parameters()
    }


def cast_with_margin(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    low, high = (to_fp8_saturated(x * (1 + side), dtype).float() for side in (-MARGIN, MARGIN))
    if not torch.equal(low, high):
        raise ArithmeticError
    return to_fp8_saturated(x, dtype)


def mlps() -> Tensors:
    """Of the first seed that keeps the margin, so that f32 errors change no float8 value."""
    for seed in itertools.count():
        torch.manual_seed(seed)
        given = {"x": torch.randn(2, 5, 12), "y_gradient": torch.randn(2, 5, 12)}
        given |= Mlp().state_dict()
        try:
            with mock.patch.object(float8_training_tensor, "to_fp8_saturated", cast_with_margin):
                runs = {r: run_mlp(given, r, torch.float32) for r in ("tensorwise", "rowwise")}
        except ArithmeticError:
            continue
        runs["bf16"] = run_mlp(given, "tensorwise", torch.bfloat16)
        break
    return given | {f"{run}.{key}": x for run, found in runs.items() for key, x in found.items()}


def main() -> None:
    torch.manual_seed(0)
    tensors = {
        f"{name}.{key}": x
        for name, dtype in DTYPES.items()
        for key, x in (casts(dtype) | scales(dtype)).items()
    }
    save_file(
        {key: x.detach().contiguous().clone() for key, x in (tensors | mlps()).items()},
        Path(__file__).with_name("float8.safetensors"),
        {"torch": str(torch.__version__), "torchao": torchao.__version__},
    )


if __name__ == "__main__":
    main()
