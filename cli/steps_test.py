"""The steps unstack, transpose, merge and quantize, beside dense arithmetic."""

import itertools
import json
import random
from pathlib import Path

from testing.checkpoint_files import Array, CommandTest, counting, load, numbered, save
from testing.tiny_models import llama, write_model


def transposed(array, a, b):
    shape = list(array.shape)
    shape[a], shape[b] = shape[b], shape[a]
    values = []
    for index in map(list, itertools.product(*map(range, shape))):
        index[a], index[b] = index[b], index[a]
        at = 0
        for position, size in zip(index, array.shape, strict=True):
            at = at * size + position
        values.append(array.values[at])
    return Array(shape, values, array.dtype)


def layer_of(array, index):
    return Array(array.shape[1:], array.rows(index, index + 1).values, array.dtype)


class StepTest(CommandTest):
    def transformed(self, steps, *options):
        self.dtensor("reshard", "hf", "out", "--overwrite", "--transform", steps, *options)
        return load(Path("out/model.safetensors"))

    def write(self, arrays):
        save(Path("hf/model.safetensors"), arrays)
        return arrays


class ReshapingTest(StepTest):
    def test_transposes_and_unstacks_in_any_memory(self):
        for seed in range(12):
            rng = random.Random(seed)
            array = counting([rng.randint(1, 12), *(rng.randint(1, 5) for _ in range(2))])
            state = {"optimizer.state.w.exp_avg": array, "optimizer.state.w.step": counting([])}
            self.write({"w": array} | state)
            dims = [rng.randrange(-3, 3), rng.randrange(3)]
            steps = [{"transpose": "w", "dims": dims}, {"unstack": "w", "into": "w{#}"}]
            swapped, expected = transposed(array, *dims), {}
            for at in range(swapped.shape[0]):
                expected[f"w{at}"] = expected[f"optimizer.state.w{at}.exp_avg"] = layer_of(
                    swapped, at
                )
                expected[f"optimizer.state.w{at}.step"] = counting([])
            self.assertEqual(
                self.transformed(steps, "--memory", rng.choice([16, 1 << 20])), expected
            )

    def test_large_transposes_of_every_width(self):
        for dtype in ("U8", "BF16", "F32", "I64"):
            array = counting([37, 2, 70], dtype=dtype)
            self.write({"w": array})
            result = self.transformed([{"transpose": "w", "dims": [0, 2]}])
            self.assertEqual(result["w"], transposed(array, 0, 2))

    def test_scales_follow(self):
        weight, scales = counting([2, 4, 6], dtype="F8_E4M3"), counting([2, 2, 3])
        self.write({"w": weight, "w_scale_inv": scales})
        steps = [{"unstack": "w", "into": "{#}.w"}, {"transpose": "*.w"}]
        result = self.transformed(steps)
        self.assertEqual(result["1.w"], transposed(layer_of(weight, 1), 0, 1))
        self.assertEqual(result["1.w_scale_inv"], transposed(layer_of(scales, 1), 0, 1))
        self.write({"w": layer_of(weight, 0), "w_scale": counting([4])})
        self.refuses(["reshard", "hf", "new", "--transform", [{"transpose": "w"}]], "'w_scale'")

    def test_interleaved_columns(self):
        whole = self.write({"w": counting([3, 5, 80])})["w"]
        groups = {"dim": 2, "groups": 40}
        split = {"unfuse": "w", "into": ["gate", "up"]} | groups
        for memory in (64, 1 << 20):
            self.assertEqual(
                self.transformed([split], "--memory", memory),
                {"gate": whole.take(2, range(0, 80, 2)), "up": whole.take(2, range(1, 80, 2))},
            )
            swapped = self.transformed([split, {"fuse": ["up", "gate"], "into": "w"} | groups])
            self.assertEqual(swapped["w"], whole.take(2, [at ^ 1 for at in range(80)]))

    def test_a_bad_step_is_named(self):
        self.write({"w": counting([2, 3]), "scalar": counting([])})
        for step, phrase in [
            ({"permute": "w", "dims": [1, 0]}, "unknown step 'permute'"),
            ({"split": "w", "axis": 0, "into": ["a"]}, "unknown step 'split'"),
            ({"to": "bf16"}, "names no step"),
            ({"transpose": "w", "dims": [0, 2]}, "dim 2"),
            ({"transpose": "w", "dims": [0]}, "two dims"),
            ({"unstack": "w", "into": "v"}, "{#}"),
            ({"unstack": "scalar", "into": "v{#}"}, "first dim"),
            ({"quantize": "w", "to": "e4m3", "block": "column"}, '"row"'),
        ]:
            self.refuses(["reshard", "hf", "out", "--transform", [step]], phrase)


class QuantiseTest(StepTest):
    def test_by_row_and_by_tensor(self):
        arrays, config = llama()
        name = "model.layers.0.mlp.up_proj.weight"
        # The largest of each row is 448 times a power of two, so every product is exact.
        rows = [[value * 2.0**row for value in (448, -1, 2, 0, 4, 8)] for row in range(12)]
        write_model(arrays | {name: Array([12, 6], list(itertools.chain(*rows)))}, config)
        for block, scales, strategy in [
            ("row", Array([12, 1], [2.0**row for row in range(12)]), "channel"),
            ("tensor", Array([1], [2.0**11]), "tensor"),
        ]:
            step = {"quantize": name, "to": "e4m3", "block": block}
            for memory in (32, 1 << 20):
                result = self.transformed([step], "--memory", memory)
                self.assertEqual(result[name + "_scale"], scales)
                self.assertEqual(result[name].values[-6:], [126, 184, 64, 0, 72, 80])
            about = json.loads(Path("out/config.json").read_text())["quantization_config"]
            self.assertEqual(about["config_groups"]["group_0"]["weights"]["strategy"], strategy)
            self.assertIn("lm_head", about["ignore"])
        mixed = [step, {"quantize": "*.q_proj.weight", "to": "e4m3", "block": "row"}]
        self.refuses(["reshard", "hf", "new", "--transform", mixed], "no config describes")


class MergeTest(StepTest):
    def write_adapter(self, shapes, **config):
        arrays = {
            f"base_model.model.{name}.weight": counting(shape) for name, shape in shapes.items()
        }
        save(Path("lora/adapter_model.safetensors"), arrays)
        config = {"peft_type": "LORA", "r": 2, "lora_alpha": 1} | config
        Path("lora/adapter_config.json").write_text(json.dumps(config))

    def test_it_adds_the_scaled_product(self):
        base = self.write(numbered({"a.fc.weight": [9, 150], "a.other.weight": [2]}))
        self.write_adapter({"a.fc.lora_A": [2, 150], "a.fc.lora_B": [9, 2]})
        expected = [
            150 * row + column + sum((2 * row + k) * (150 * k + column) for k in range(2)) / 2
            for row in range(9)
            for column in range(150)
        ]
        for memory in (100, 1 << 20):
            result = self.transformed([{"merge": "lora"}], "--memory", memory)
            self.assertEqual(result, base | {"a.fc.weight": Array([9, 150], expected)})

    def test_what_is_no_plain_sum_is_refused(self):
        self.write(numbered({"a.fc.weight": [3, 4]}))
        pair = {"a.fc.lora_A": [2, 4], "a.fc.lora_B": [3, 2]}
        for shapes, config, phrase in [
            (pair, {"use_dora": True}, "use_dora"),
            (pair, {"init_lora_weights": "pissa_niter_4"}, "pissa"),
            (pair, {"peft_type": "IA3"}, "not the config of a LoRA"),
            (pair, {"alpha_pattern": {".*fc": 4}}, "expression"),
            ({"a.fc.lora_A": [2, 4]}, {}, "is missing"),
            (pair | {"a.fc.lora_B": [5, 2]}, {}, "can't be added"),
            ({"a.no.lora_A": [2, 4], "a.no.lora_B": [3, 2]}, {}, "no 'a.no.weight'"),
        ]:
            self.write_adapter(shapes, **config)
            self.refuses(["reshard", "hf", "out", "--transform", [{"merge": "lora"}]], phrase)
