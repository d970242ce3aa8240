"""Checks the checkpoint commands and the examples against PyTorch and transformers.

Run it with ./dev conformance. It downloads two small models, about 800 MB.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from testing import jobs, tutorials
from testing.checkpoint_files import GOLDEN, CommandTest

MODELS = {"gpt2": "openai-community/gpt2", "llama": "HuggingFaceTB/SmolLM2-135M-Instruct"}
GPT2 = str(Path("bazel-bin/examples/gpt2").absolute())
FINETUNE = str(Path("bazel-bin/examples/finetune").absolute())
TUTORIAL = Path("docs/tutorial_checkpoints.md").absolute()
TOKENS = torch.tensor([[5, 17, 3, 42, 8, 61, 29]])
torch.set_grad_enabled(False)


def download(preset):
    files = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"]
    return Path(snapshot_download(MODELS[preset], allow_patterns=files))


def load_folder(folder):
    return {
        name: t
        for file in Path(folder).glob("*.safetensors")
        for name, t in load_file(file).items()
    }


def load_ranks(folder, prefix):
    return [
        {
            name.removeprefix(prefix): t.float()
            for name, t in load_file(file).items()
            if name.startswith(prefix)
        }
        for file in sorted(Path(folder).glob("rank-*"))
    ]


def load_model(folder):
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not info["missing_keys"], info
    return model.eval()


def attend(q, k, v, head_dim, rotate=lambda heads: heads):
    q, k, v = (x.unflatten(-1, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


def turns(length, head_dim, theta):
    angles = torch.outer(torch.arange(length), theta ** -(torch.arange(0, head_dim, 2) / head_dim))
    return torch.polar(torch.ones_like(angles), angles)


def rotate_halves(x, theta):
    turned = torch.complex(*x.chunk(2, -1)) * turns(*x.shape[-2:], theta)
    return torch.cat([turned.real, turned.imag], -1)


def rotate_pairs(x, theta):
    turned = torch.complex(x[..., 0::2], x[..., 1::2]) * turns(*x.shape[-2:], theta)
    return torch.view_as_real(turned).flatten(-2)


def gpt2_block(x, ranks):
    """Each rank computes from its own file alone, and their outputs are summed."""

    def norm(name):
        return F.layer_norm(x, x.shape[-1:], ranks[-1][f"{name}.weight"], ranks[-1][f"{name}.bias"])

    def first(w, name, normed):
        return normed @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = (
        x
        + ranks[-1]["attn.c_proj.bias"]
        + sum(
            attend(*first(w, "attn.c_attn", norm("ln_1")).chunk(3, -1), 64)
            @ w["attn.c_proj.weight"]
            for w in ranks
        )
    )
    return (
        x
        + ranks[-1]["mlp.c_proj.bias"]
        + sum(
            F.gelu(first(w, "mlp.c_fc", norm("ln_2")), approximate="tanh") @ w["mlp.c_proj.weight"]
            for w in ranks
        )
    )


def llama_block(x, ranks, config):
    def norm(name):
        return F.rms_norm(x, x.shape[-1:], ranks[-1][f"{name}.weight"], config["rms_norm_eps"])

    def attention(w, normed):
        width = w["self_attn.o_proj.weight"].shape[1]
        if width == 0:
            return 0
        if "self_attn.qkv_proj.weight" in w:
            fused = normed @ w["self_attn.qkv_proj.weight"].T
            q, k, v = fused[..., :width], *fused[..., width:].chunk(2, -1)
        else:
            q, k, v = (normed @ w[f"self_attn.{name}_proj.weight"].T for name in "qkv")
        mixed = attend(q, k, v, 64, lambda heads: rotate_halves(heads, config["rope_theta"]))
        return mixed @ w["self_attn.o_proj.weight"].T

    def mlp(w, normed):
        if "mlp.gate_up_proj.weight" in w:
            gate, up = (normed @ w["mlp.gate_up_proj.weight"].T).chunk(2, -1)
        else:
            gate, up = (normed @ w[f"mlp.{name}_proj.weight"].T for name in ("gate", "up"))
        return (F.silu(gate) * up) @ w["mlp.down_proj.weight"].T

    x = x + sum(attention(w, norm("input_layernorm")) for w in ranks)
    return x + sum(mlp(w, norm("post_attention_layernorm")) for w in ranks)


def meta_logits(w, params):
    """Meta's Llama, whose rotary pairs are interleaved."""

    def norm(name):
        return F.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], params["norm_eps"])

    x = w["tok_embeddings.weight"][TOKENS]
    for layer in (f"layers.{n}." for n in range(params["n_layers"])):
        q, k, v = (
            norm(layer + "attention_norm") @ w[f"{layer}attention.w{name}.weight"].T
            for name in "qkv"
        )
        mixed = attend(
            q,
            k,
            v,
            params["dim"] // params["n_heads"],
            lambda heads: rotate_pairs(heads, params["rope_theta"]),
        )
        x = x + mixed @ w[layer + "attention.wo.weight"].T
        gate, up = (
            norm(layer + "ffn_norm") @ w[f"{layer}feed_forward.w{n}.weight"].T for n in (1, 3)
        )
        x = x + (F.silu(gate) * up) @ w[layer + "feed_forward.w2.weight"].T
    return norm("norm") @ w["output.weight"].T


class ConformanceTest(CommandTest):
    def reshard(self, *words):
        return self.dtensor("reshard", *words, "--overwrite", "--no-sync")

    def assert_same_bits(self, found, expected):
        self.assertEqual(found.keys(), expected.keys())
        for name, tensor in expected.items():
            self.assertEqual(
                (found[name].dtype, found[name].shape), (tensor.dtype, tensor.shape), name
            )
            bits = [t.contiguous().flatten().view(torch.uint8) for t in (found[name], tensor)]
            self.assertTrue(torch.equal(*bits), name)

    def load_dcp(self, folder, like):
        state = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
        dcp.load(state, checkpoint_id=folder, no_dist=True)
        return state

    def test_real_models_go_round_bit_for_bit_and_load(self):
        for preset in MODELS:
            source = download(preset)
            expected = load_folder(source)
            self.reshard(source, "tp", "--to", f"tp=2:{preset}")
            self.reshard("tp", "both", "--to", f"fsdp=3,tp=4:{preset}")
            self.reshard("both", "dcp", "--format", "dcp")
            self.reshard("dcp", preset, "--max-file-size", "200MB")
            self.assert_same_bits(self.load_dcp("dcp", expected), expected)
            self.assert_same_bits(load_folder(preset), expected)
            self.assertTrue(
                torch.equal(load_model(preset)(TOKENS).logits, load_model(source)(TOKENS).logits)
            )
            self.assertEqual(
                *(AutoTokenizer.from_pretrained(path).encode("a b") for path in (preset, source))
            )

    def test_the_gpt2_example_has_the_logits_and_tokens_of_transformers(self):
        folder = download("gpt2")
        text = "A device mesh and placements say who holds what, and the planner"
        prompt = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
        model = load_model(folder)
        expected = model(prompt).logits[0]
        tokens = model.generate(prompt, max_new_tokens=30, do_sample=False)[0, prompt.shape[1] :]
        for ranks in (1, 2, 4, 5):
            words = [str(folder), "30", ",".join(map(str, prompt[0].tolist())), "out.safetensors"]
            ran = jobs.run([*jobs.launch(ranks), GPT2, *words])
            self.assertEqual(ran.returncode, 0, ran.stderr)
            self.assertEqual(ran.stdout.split()[-1], ",".join(map(str, tokens.tolist())))
            error = (load_file("out.safetensors")["logits"] - expected).abs().max().item()
            print(f"tp={ranks}: logits within {error:.1e}", file=sys.stderr)
            self.assertLess(error, 1e-3)

    def check_fine_tuning(self, folder, lines, meshes):
        """The example's logits beside those of transformers, for the folder and for its export."""
        Path("tokens.txt").write_text("\n".join(map(str, lines)))
        sizes = ["--batch", str(len(lines)), "--length", str(max(map(len, lines)))]
        for number, (ranks, mesh) in enumerate(meshes):
            source = f"tuned{number}" if number % 2 else folder
            words = ["--steps", "2", "--microbatches", "2", "--export", source]
            words = [*(words if number % 2 else ["--steps", "0"]), "--mesh", mesh, *sizes]
            command = [FINETUNE, str(folder), "tokens.txt", *words, "--logits", "out.safetensors"]
            ran = jobs.run([*jobs.launch(ranks), *command])
            self.assertEqual(ran.returncode, 0, ran.stderr)
            model = load_model(source)
            error = max(
                (logits[: len(ids) - 1] - model(torch.tensor([ids[:-1]])).logits[0]).abs().max()
                for ids, logits in zip(lines, load_file("out.safetensors")["logits"], strict=True)
            )
            print(f"{mesh}: logits within {error:.1e}", file=sys.stderr)
            self.assertLess(error, 1e-3)

    def test_fine_tuning_smollm2_has_the_logits_of_transformers(self):
        folder = download("llama")
        texts = ["A device mesh and placements say who holds what.", "Fewest bytes", "One, two, 3"]
        lines = AutoTokenizer.from_pretrained(folder)(texts).input_ids
        self.check_fine_tuning(folder, lines, [(1, "tp=1"), (4, "pp=2,cp=2"), (6, "fsdp=2,tp=3")])

    def test_fine_tuning_experts_has_the_logits_of_transformers(self):
        lines = [[5, 17, 3, 2, 8, 1, 9], [4, 4, 0], [18, 7, 11, 6]]
        meshes = [(1, "tp=1"), (8, "pp=2,ep=2,tp=2")]
        self.check_fine_tuning(GOLDEN / "causal_lms/qwen3_moe", lines, meshes)

    def test_a_gpt2_block_from_rank_files(self):
        states = load_model(download("gpt2"))(TOKENS, output_hidden_states=True).hidden_states
        for ranks in (2, 4):
            self.reshard(download("gpt2"), "tp", "--to", f"tp={ranks}:gpt2")
            torch.testing.assert_close(
                gpt2_block(states[1], load_ranks("tp", "h.1.")), states[2], rtol=1e-4, atol=1e-4
            )

    def test_the_tutorial_shows_what_the_commands_print(self):
        Path("SmolLM2-135M-Instruct").symlink_to(download("llama"))
        tutorials.follow(TUTORIAL)

    def test_a_llama_block_from_rank_files(self):
        source = download("llama")
        config = json.loads((source / "config.json").read_text())
        states = load_model(source)(TOKENS, output_hidden_states=True).hidden_states
        for ranks in (2, 3, 4, 6, 9):
            for options in ([], ["--transform", "fuse"]):
                self.reshard(source, "tp", "--to", f"tp={ranks}:llama", *options)
                found = llama_block(states[1], load_ranks("tp", "model.layers.1."), config)
                torch.testing.assert_close(found, states[2], rtol=1e-4, atol=1e-4)

    def test_meta_and_torchtitan_models_give_the_same_logits_in_transformers(self):
        torch.manual_seed(0)
        params = {
            "dim": 64,
            "n_heads": 8,
            "n_kv_heads": 2,
            "n_layers": 2,
            "vocab_size": 64,
            "norm_eps": 1e-5,
            "rope_theta": 500.0,
        }
        # Each with its shape, and the dim that Meta cuts.
        shapes = {"tok_embeddings": ([64, 64], 1), "norm": ([64], None), "output": ([64, 64], 0)}
        for layer in range(2):
            for name, about in {
                "attention.wq": ([64, 64], 0),
                "attention.wk": ([16, 64], 0),
                "attention.wv": ([16, 64], 0),
                "attention.wo": ([64, 64], 1),
                "feed_forward.w1": ([96, 64], 0),
                "feed_forward.w2": ([64, 96], 1),
                "feed_forward.w3": ([96, 64], 0),
                "attention_norm": ([64], None),
                "ffn_norm": ([64], None),
            }.items():
                shapes[f"layers.{layer}.{name}"] = about
        weights = {
            f"{name}.weight": torch.randn(shape) / 4 + (dim is None)
            for name, (shape, dim) in shapes.items()
        }
        Path("meta").mkdir()
        Path("meta/params.json").write_text(json.dumps(params))
        for rank in range(2):
            held = {
                name: t if dim is None else t.chunk(2, dim)[rank]
                for (name, t), (_, dim) in zip(weights.items(), shapes.values(), strict=True)
            }
            torch.save(held, f"meta/consolidated.0{rank}.pth")
        dcp.save(weights | {"train_state": {"step": 3}}, checkpoint_id="titan", no_dist=True)

        expected = meta_logits(weights, params)
        self.reshard("meta", "a", "--from", "tp=2:llama", "--transform", "meta-to-hf")
        self.reshard(
            "titan", "b", "--config", "meta/params.json", "--transform", "torchtitan-to-hf"
        )
        for folder in "ab":
            torch.testing.assert_close(
                load_model(folder)(TOKENS).logits, expected, rtol=1e-4, atol=1e-4
            )
        # The check can fail: renaming alone gives a model that loads and is wrong.
        steps = json.loads(self.dtensor("preset", "meta-to-hf").stdout)["transforms"]
        self.reshard(
            "meta",
            "c",
            "--from",
            "tp=2:llama",
            "--transform",
            [step for step in steps if "rope" not in step],
        )
        self.assertGreater((load_model("c")(TOKENS).logits - expected).abs().max(), 0.1)

    def test_pytorch_loads_our_dcp_of_every_dtype(self):
        wide = torch.load(GOLDEN / "trainer_files/c128.pt")
        self.reshard(GOLDEN / "trainer_files/c128.pt", "dcp", "--format", "dcp", "--to", "a=2:S(1)")
        self.assert_same_bits(self.load_dcp("dcp", wide), wide)
        for name in ("checkpoints/expected", "torch_files/rare_dtypes", "torch_files/views"):
            expected = load_file(GOLDEN / f"{name}.safetensors")
            for options in ([], ["--to", "a=3,b=2:S(0),S(1)"]):
                self.reshard(GOLDEN / f"{name}.safetensors", "dcp", "--format", "dcp", *options)
                self.assert_same_bits(self.load_dcp("dcp", expected), expected)

    def test_nesting_and_other_entries_survive_dcp_to_dcp(self):
        state = {
            "model": {"a.b": torch.arange(6.0)},
            "list": [torch.ones(2)],
            "meta": {"epoch": 3, "names": ["x"]},
        }
        dcp.save(state, checkpoint_id="before", no_dist=True)
        rename = [{"rename": "model.a.b", "to": "model.c.d"}]
        self.reshard(
            "before", "after", "--format", "dcp", "--to", "a=2:S(0)", "--transform", rename
        )
        state["model"]["c.d"] = state["model"].pop("a.b")
        dcp_to_torch_save("after", "after.pt")
        found = torch.load("after.pt")
        self.assertEqual(found.pop("meta"), state.pop("meta"))
        torch.testing.assert_close(found, state, rtol=0, atol=0)

    def test_tensors_over_4_gib_go_both_ways(self):
        large = torch.arange((1 << 29) + 8)
        torch.save({"large": large}, "large.pt")
        self.reshard("large.pt", "dcp", "--format", "dcp")
        os.remove("large.pt")
        self.dtensor("verify", "dcp")
        self.assertTrue(torch.equal(self.load_dcp("dcp", {"large": large})["large"], large))

    def test_casts_equal_pytorchs(self):
        torch.manual_seed(0)
        every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
        sources = {"bf16": every.view(torch.bfloat16), "f16": every.view(torch.float16)}
        sources["f32"] = torch.randint(-(1 << 31), 1 << 31, (1 << 20,), dtype=torch.int32).view(
            torch.float32
        )
        sources = {name: values[~values.isnan()] for name, values in sources.items()}
        for dtype in (
            torch.float32,
            torch.float16,
            torch.bfloat16,
            torch.float8_e4m3fn,
            torch.float8_e5m2,
        ):
            command = [
                "in.safetensors",
                "out.safetensors",
                "--transform",
                [{"cast": "*", "to": str(dtype)}],
            ]
            fitting = {}
            for name, t in sources.items():
                if dtype == torch.float8_e4m3fn:
                    fits = t.float().abs() <= 464
                else:
                    fits = t.to(dtype).float().isfinite() | t.isinf()
                fitting[name] = t[fits]
                if not fits.all():
                    save_file({name: t[~fits].abs().min().view(1)}, "in.safetensors")
                    self.refuses(["reshard", *command, "--overwrite"], name, "doesn't fit")
            save_file(fitting, "in.safetensors")
            self.reshard(*command)
            self.assert_same_bits(
                load_file("out.safetensors"), {name: t.to(dtype) for name, t in fitting.items()}
            )

    def test_a_scaled_weight_is_cast_as_pytorch_would(self):
        torch.manual_seed(0)
        weight = (torch.randn(3, 300, 520) * 100).to(torch.float8_e4m3fn)
        for scales in (torch.rand(3, 3, 5), (torch.rand(3, 3, 5) * 9).to(torch.float8_e8m0fnu)):
            save_file({"weight": weight, "weight_scale_inv": scales}, "in.safetensors")
            self.reshard(
                "in.safetensors", "out.safetensors", "--transform", [{"cast": "*", "to": "bf16"}]
            )
            spread = scales.float().repeat_interleave(128, 1).repeat_interleave(128, 2)
            expected = (weight.float() * spread[:, :300, :520]).bfloat16()
            self.assert_same_bits(load_file("out.safetensors"), {"weight": expected})

    def test_transformers_loads_a_model_that_was_cast_and_padded(self):
        for preset, embedding in [("gpt2", "wte.weight"), ("llama", "*.embed_tokens.weight")]:
            source = download(preset)
            expected = load_model(source)(TOKENS).logits
            self.reshard(source, "padded", "--transform", [{"pad": embedding, "multiple": 1000}])
            found = load_model("padded")(TOKENS).logits
            self.assertEqual(found.shape[-1] % 1000, 0)
            torch.testing.assert_close(found[..., : expected.shape[-1]], expected)
            steps = [{"trim": embedding, "size": "vocab"}, {"cast": "*", "to": "f16"}]
            self.reshard("padded", "half", "--transform", steps)
            model = AutoModelForCausalLM.from_pretrained("half")
            self.assertEqual(
                (model.dtype, model.config.vocab_size), (torch.float16, expected.shape[-1])
            )

    def test_training_resumes_in_pytorch_after_a_fuse_and_a_rename(self):
        def trainer(**rows):
            torch.manual_seed(0)
            model = torch.nn.ModuleDict({k: torch.nn.Linear(3, n) for k, n in rows.items()})
            *most, last = model.values()
            groups = [{"params": [p for layer in most for p in layer.parameters()]}]
            return model, torch.optim.AdamW([*groups, {"params": last.parameters(), "lr": 0.5}])

        def step(model, optimizer):
            with torch.enable_grad():
                sum(layer(torch.ones(3)).square().sum() for layer in model.values()).backward()
            optimizer.step()
            optimizer.zero_grad()

        for is_flat in (False, True):
            options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
            before = trainer(q=4, k=2, out=3)
            step(*before)
            weights, moments = get_state_dict(*before, options=options)
            dcp.save({"model": weights, "optim": moments}, checkpoint_id=f"{is_flat}", no_dist=True)
            steps = [
                {"fuse": ["model.q.{s}", "model.k.{s}"], "into": "model.qk.{s}"},
                {"rename": "model.out.{s}", "to": "model.head.{s}"},
            ]
            self.reshard(is_flat, "fused", "--format", "dcp", "--transform", steps)
            after = trainer(qk=6, head=3)
            state = dict(
                zip(["model", "optim"], get_state_dict(*after, options=options), strict=True)
            )
            dcp.load(state, checkpoint_id="fused", no_dist=True)
            set_state_dict(
                *after,
                model_state_dict=state["model"],
                optim_state_dict=state["optim"],
                options=options,
            )
            step(*before)
            step(*after)
            old, new = before[0], after[0]
            torch.testing.assert_close(
                new.qk.weight, torch.cat([old.q.weight, old.k.weight]), rtol=0, atol=0
            )
            torch.testing.assert_close(new.head.bias, old.out.bias, rtol=0, atol=0)

    def test_ranks_join_under_the_real_torchrun(self):
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--no-python",
            "--nproc-per-node=3",
        ]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={jobs.free_port()}", jobs.DTENSOR]
        move = ["run", "--shape", "9x8", "--from", "a=3:P", "--to", "a=3:S(1)", "--json"]
        ran = subprocess.run([*torchrun, *move], capture_output=True, text=True, check=True)
        self.assertTrue(json.loads(ran.stdout)["verified"])
        subprocess.run(
            [*torchrun, "reshard", GOLDEN / "checkpoints/dcp", "out"],
            capture_output=True,
            check=True,
        )
        self.assert_same_bits(
            load_folder("out"), load_file(GOLDEN / "checkpoints/expected.safetensors")
        )

    def test_two_nodes_of_the_real_torchrun_need_no_mpi(self):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
        torchrun += [
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={jobs.free_port()}",
        ]
        move = [
            jobs.DTENSOR,
            "run",
            "--shape",
            "9x8",
            "--from",
            "a=4:P",
            "--to",
            "a=4:S(1)",
            "--json",
        ]
        variables = {"DTENSOR_LISTEN": "127.0.0.1", "HOME": str(Path.cwd())}
        nodes = [
            jobs.start([*torchrun, f"--node-rank={node}", *move], variables) for node in range(2)
        ]
        first, second = (jobs.finish(node) for node in nodes)
        self.assertEqual(
            (first.returncode, second.returncode), (0, 0), first.stderr + second.stderr
        )
        outcome = json.loads(first.stdout)
        self.assertEqual((outcome["verified"], outcome["backend"]), (True, "ucx"))
