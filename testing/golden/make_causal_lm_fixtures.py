"""Makes causal_lms/ and causal_lms.safetensors with PyTorch and transformers.

Usage: ./dev peers python testing/golden/make_causal_lm_fixtures.py
"""

import copy
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Moe
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

FOLDER = Path(__file__).resolve().parent
Tensors = dict[str, torch.Tensor]

# Nothing divides evenly.
SIZES = {
    "vocab_size": 19,
    "hidden_size": 12,
    "intermediate_size": 11,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 4,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 30.0,
    "factor": 4.0,
    "low_freq_factor": 0.3,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 16,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {
        "rope_parameters": LLAMA3_ROPE,
        "attention_bias": True,
        "mlp_bias": True,
        "pad_token_id": 2,
    },
    "qwen3": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
        "router_aux_loss_coef": 0.3,
        "output_router_logits": True,
        "pad_token_id": 3,
        "tie_word_embeddings": True,
    },
}
LENGTH = 11
# Each row's padding at the front, and its sequences.
ROWS = [(0, [11]), (0, [4, 1, 5]), (3, [8]), (0, [2]), (0, [6, 5])]
MICROBATCHES = [range(0, 2), range(2, 4), range(4, 5)]


def batch() -> Tensors:
    tokens, targets = torch.randint(19, (2, len(ROWS), LENGTH))
    positions = torch.full_like(tokens, -1)
    lengths = torch.zeros(len(ROWS), 3, dtype=torch.long)
    for row, (first, sizes) in enumerate(ROWS):
        positions[row, first : first + sum(sizes)] = torch.cat([torch.arange(n) for n in sizes])
        lengths[row, : len(sizes)] = torch.tensor([first + sizes[0], *sizes[1:]])
    return {
        "tokens": tokens,
        "targets": targets.masked_fill(positions < 0, -100),
        "positions": positions,
        "padding_mask": positions >= 0,
        "sequence_lengths": lengths,
    }


def logits_and_loss(model: Any, data: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence goes through the model alone, so that no mask of ours is taken on trust."""
    logits = torch.zeros(len(ROWS), LENGTH, 19, dtype=model.dtype)
    balancing = torch.zeros(())
    options = {"output_router_logits": True} if model.config.model_type == "qwen3_moe" else {}
    for rows in MICROBATCHES:
        routers = []
        for row in rows:
            first, sizes = ROWS[row]
            for size in sizes:
                output = model(data["tokens"][row : row + 1, first : first + size], **options)
                logits[row, first : first + size] = output.logits[0]
                routers.append(output.router_logits if options else [])
                first += size
        layers = [torch.cat(layer) for layer in zip(*routers, strict=True)]
        if layers:
            balancing += 0.3 * load_balancing_loss_func(tuple(layers), 5, 2)
    return logits, F.cross_entropy(logits.mT, data["targets"]) + balancing / len(MICROBATCHES)


class StackedMuon:
    """PyTorch's takes only matrices, so it gets each expert apart."""

    def __init__(self, parameters: list[Any], **options: Any) -> None:
        self.stacks = [(p, list(p.data.view(-1, *p.shape[-2:]))) for p in parameters]
        self.muon = torch.optim.Muon([m for _, stack in self.stacks for m in stack], **options)

    def step(self) -> None:
        for parameter, stack in self.stacks:
            for matrix, gradient in zip(stack, parameter.grad.view(len(stack), -1), strict=True):
                matrix.grad = gradient.view_as(matrix)
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            self.muon.step()


def training_curve(model: Any, data: Tensors) -> torch.Tensor:
    named = dict(model.named_parameters())
    matrices = [named.pop(n) for n, p in list(named.items()) if "layers" in n and p.dim() > 1]
    muon = StackedMuon(matrices, lr=0.02, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(named.values(), lr=0.02)
    schedules = [transformers.get_cosine_schedule_with_warmup(o, 1, 5) for o in (muon.muon, adamw)]
    curve = []
    for _ in range(5):
        model.zero_grad()
        loss = logits_and_loss(model, data)[1]
        loss.backward()  # type: ignore[no-untyped-call,unused-ignore]
        curve.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()])
        for each in (muon, adamw, *schedules):
            each.step()
    return torch.tensor(curve)


def model_fixtures(kind: str, data: Tensors) -> Tensors:
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    config._experts_implementation = "eager"
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call,unused-ignore]
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.3)
    model.save_pretrained(FOLDER / "causal_lms" / kind)
    (FOLDER / "causal_lms" / kind / "generation_config.json").unlink()
    # In f64, so that the rounding that tests see is ours alone.
    exact = copy.deepcopy(model).double()
    logits, loss = logits_and_loss(exact, data)
    loss.backward()  # type: ignore[no-untyped-call,unused-ignore]
    tensors = {"logits": logits.float(), "loss": loss.float()}
    tensors |= {f"gradient.{name}": p.grad.float() for name, p in exact.named_parameters()}
    return tensors | {"losses_and_norms": training_curve(model, data)}


def layer_fixtures() -> Tensors:
    """A layer with shared experts and unscaled weights, and the loss over several layers."""
    config = transformers.AutoConfig.for_model(
        "deepseek_v2",
        hidden_size=6,
        num_attention_heads=1,
        moe_intermediate_size=5,
        n_routed_experts=7,
        n_shared_experts=2,
        num_experts_per_tok=3,
    )
    config._experts_implementation = "eager"
    layer = DeepseekV2Moe(config)
    for parameter in layer.parameters():
        parameter.data.normal_(0, 0.5)
    x, gradient = torch.randn(3, 5, 6, requires_grad=True), torch.randn(3, 5, 6)
    y = layer(x)
    y.backward(gradient)
    tensors = {"x": x, "y": y, "gradient.y": gradient, "gradient.x": x.grad}
    tensors |= {f"gradient.{name}": p.grad for name, p in layer.named_parameters()}
    logits, mask = torch.randn(2, 3, 5, 7, requires_grad=True), torch.rand(3, 5) < 0.7
    loss = load_balancing_loss_func(tuple(logits.flatten(1, 2)), 7, 3, mask)
    loss.backward()
    balancing = {"routers": logits, "gradient.routers": logits.grad, "mask": mask, "loss": loss}
    return tensors | dict(layer.named_parameters()) | balancing


def optimizer_fixtures() -> Tensors:
    tensors = {"gradients": torch.randn(3, 9, 4)}
    for name, options in {"muon": {}, "plain_muon": {"nesterov": False, "momentum": 0.5}}.items():
        weight = torch.ones(9, 4)
        muon = torch.optim.Muon([weight], lr=0.1, **options)
        for weight.grad in tensors["gradients"].clone():
            muon.step()
        tensors[name] = weight
    schedules: dict[str, dict[str, float]] = {
        "linear": {},
        "cosine_with_min_lr": {"min_lr": 0.5},
        "warmup_stable_decay": {"num_decay_steps": 4},
    }
    for name, options in schedules.items():
        sgd = torch.optim.SGD([torch.ones(1)], lr=2)
        schedule = transformers.get_scheduler(name, sgd, 3, 12, options)
        tensors[name] = torch.tensor([2 * schedule.lr_lambdas[0](step) for step in range(13)])
    return tensors


def main() -> None:
    torch.manual_seed(0)
    groups = {"batch": batch(), "layer": layer_fixtures(), "optimizers": optimizer_fixtures()}
    groups |= {kind: model_fixtures(kind, groups["batch"]) for kind in MODELS}
    tensors = {
        f"{group}.{name}": x.detach().contiguous().clone()
        for group, named in groups.items()
        for name, x in named.items()
    }
    save_file(tensors, FOLDER / "causal_lms.safetensors", {"torch": str(torch.__version__)})


if __name__ == "__main__":
    main()
