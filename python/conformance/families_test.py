"""Holds the preset auto to what transformers gives each rank, and to the outputs of blocks."""

import copy
import re
import subprocess
import sys
import tempfile
import unittest
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers.core_model_loading import revert_weight_conversion

import dtensor
from testing import families
from testing.torch_ranks import on_ranks

TYPES = families.model_types()
TOKENS = torch.tensor([[5, 17, 3, 42, 8, 61, 29]])
BLOCK = r"layers\.\d+\.(self_attn(\.\d)?|attention|mlps\.\d|mlp|feed_forward|experts)$"
# What docs/families.md says that dtensor cuts otherwise than transformers does.
VOCABULARY = r"(embed_tokens|embed_in|embed_out|lm_head)\.\w+$"
OTHERWISE = r"experts?\.|\.(qkv_proj|gate_up_proj|sinks)|self_attn(\.\d)?\.(q|k|v|o|q_b|kv_b)_proj"
HALVED = ["num_heads", "num_attention_heads", "num_key_value_heads", "expert_dim"]
torch.set_grad_enabled(False)


def randomised(model_type):
    torch.manual_seed(0)
    model = families.build(model_type).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    for module in model.modules():
        if hasattr(module, "mrope_section") and hasattr(module, "inv_freq"):
            module.mrope_section = [len(module.inv_freq), 0, 0]
    model.set_attn_implementation("eager")
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")
    return model


def cut(source, layout, **options):
    result = tempfile.mkdtemp(dir=source.parent)
    with warnings.catch_warnings(action="ignore"):
        dtensor.reshard(source, result, to=layout, sync=False, **options)
    return Path(result), [load_file(path) for path in sorted(Path(result).glob("rank-*"))]


def first(output):
    return output[0] if isinstance(output, tuple) else output


def run_block(block, inputs, tensors, is_first):
    """With one rank's tensors. A bias that all ranks have is added by the first alone."""
    block = copy.deepcopy(block)
    for name, whole in list(block.named_parameters()):
        module = block.get_submodule(name.rpartition(".")[0])
        own = tensors[name]
        if not is_first and re.search(r"(o_proj|dense|down_proj|fc2|c_proj|_to_h).bias$", name):
            own = torch.zeros_like(whole)
        setattr(module, name.rpartition(".")[2], torch.nn.Parameter(own))
    is_cut = any(tensors[name].shape != each.shape for name, each in inputs[2].items())
    owners = {id(each): each for one in block.modules() for each in (one, vars(one).get("config"))}
    for owner in owners.values() if is_cut else []:
        for key in HALVED:
            if isinstance(getattr(owner, "__dict__", {}).get(key), int):
                vars(owner)[key] //= 2
    return first(block(*inputs[0], **inputs[1]))


class Families(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def check_blocks(self, model, ranks, differing):
        """Each block with a tensor that differs must add up to the whole block's output."""
        calls = {}

        def record(name):
            def hook(_, args, kwargs, output):
                calls.setdefault(name, (copy.deepcopy((args, kwargs)), first(output).clone()))

            return hook

        blocks = {
            name: block
            for name, block in model.named_modules()
            if re.search(BLOCK, name) and any(one.startswith(name + ".") for one in differing)
        }
        for name in differing:
            self.assertTrue(any(name.startswith(block + ".") for block in blocks), name)
        hooks = [b.register_forward_hook(record(n), with_kwargs=True) for n, b in blocks.items()]
        if blocks:
            model.get_decoder()(input_ids=TOKENS, use_cache=False)
        for hook in hooks:
            hook.remove()
        for name, block in blocks.items():
            (args, kwargs), whole = calls[name]
            shapes = dict(block.named_parameters())
            parts = [
                run_block(
                    block,
                    (args, kwargs, shapes),
                    {key: tensors[f"{name}.{key}"] for key in shapes},
                    rank == 0,
                )
                for rank, tensors in enumerate(ranks)
            ]
            torch.testing.assert_close(sum(parts), whole, atol=1e-3, rtol=1e-4, msg=name)

    def check(self, model_type):
        """Returns whether transformers could cut the model too."""
        model = randomised(model_type)
        memory, disk = self.folder / model_type / "memory", self.folder / model_type / "disk"
        model.save_pretrained(disk)
        model.save_pretrained(memory, save_original_format=False)
        _, ours = cut(memory, "tp=2:auto")

        def load(_):
            try:
                # It cuts HRM's fused files across their parts.
                folder = memory if model_type == "hrm_text" else disk
                loaded = type(model).from_pretrained(folder, tp_plan="auto", dtype=torch.float32)
            except (ValueError, KeyError, RuntimeError):
                return None
            return {name: each.numpy().copy() for name, each in loaded.state_dict().items()}

        has_no_plan = model_type in ("qwen3_vl", "qwen3_vl_text")
        theirs = [None, None] if has_no_plan else on_ranks(2, load, "gloo")
        whole = load_file(memory / "model.safetensors")
        differing = set()
        for name, tensor in whole.items():
            if re.search(VOCABULARY, name) and ours[0][name].shape != tensor.shape:
                self.assertTrue(torch.cat([own[name] for own in ours]).equal(tensor), name)
                continue
            for own, their in zip(ours, theirs, strict=True):
                if not own[name].equal(tensor if their is None else torch.tensor(their[name])):
                    differing.add(name)
        if theirs[0] is not None:
            self.assertEqual([name for name in differing if not re.search(OTHERWISE, name)], [])
        self.check_blocks(model, ours, differing)

        # On disk, a rank has what transformers would save of its tensors in memory.
        ranks, on_disk = cut(disk, "tp=2:auto")
        for own, saved in zip(ours, on_disk, strict=True):
            expected = revert_weight_conversion(model, dict(own))
            if model_type == "qwen3_vl_moe":  # It takes any other shape for a transposed one.
                expected = own
            self.assertEqual(saved.keys(), expected.keys())
            self.assertEqual([name for name in saved if not saved[name].equal(expected[name])], [])

        # The cuts commute with fusing, and bare files of every axis merge again.
        self.check_fusing(disk, on_disk)
        self.check_fusing(memory, ours)
        ranks, _ = cut(disk, "tp=2,ep=2,pp=2,fsdp=2:auto")
        (ranks / "manifest.json").unlink()
        merged = self.folder / model_type / "merged"
        with warnings.catch_warnings(action="ignore"):
            dtensor.reshard(ranks, merged, source_layout="tp=2,ep=2,pp=2,fsdp=2:auto", sync=False)
        subprocess.run(["dtensor", "diff", disk, merged], check=True, capture_output=True)
        return theirs[0] is not None

    def check_fusing(self, source, plain):
        for preset in ("fuse", "unfuse"):
            try:
                _, changed = cut(source, "tp=2:auto", transform=preset)
            except dtensor.InvalidInputError as error:
                self.assertIn("matches no tensor", str(error))
                continue
            for before, after in zip(plain, changed, strict=True):
                values = [
                    torch.cat([each.flatten() for name, each in one.items() if name not in other])
                    for one, other in [(before, after), (after, before)]
                ]
                self.assertTrue(values[0].sort().values.equal(values[1].sort().values), preset)

    def test_each_rank_has_what_transformers_gives_it_or_what_gives_the_blocks_output(self):
        compared = []
        for model_type in TYPES:
            with self.subTest(model_type):
                if self.check(model_type):
                    compared.append(model_type)
        print(f"{len(compared)} of {len(TYPES)} types were compared with transformers' own ranks")
        self.assertGreaterEqual(len(compared), 70)

    def test_the_preset_and_the_manuals_table_are_those_of_this_transformers(self):
        subprocess.run([sys.executable, "-m", "tools.derive_presets", "--check"], check=True)
