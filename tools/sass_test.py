"""The GPU kernels' machine code moves vectors and spills no data. `./dev test-kernels` runs it."""

import re
import subprocess
import unittest
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

OBJECTS = [
    Path(f"bazel-bin/tensor/internal/cuda/{name}_object.o")
    for name in ("kernels", "math_kernels", "attention_kernels")
]
# The scratch of sinf and cosf for huge arguments, which only kernels for every function have.
TRIGONOMETRY_STACK = 40
BYTES_OF_KIND = {2: 4, 3: 2, 4: 2, 5: 1, 6: 1, 12: 1}


@dataclass
class Kernel:
    name: str
    stack: int
    registers: int
    opcodes: Counter

    def vectors(self, opcode):
        return sum(n for op, n in self.opcodes.items() if re.match(rf"{opcode}G?\.E.*\.128", op))


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def kernels_of(path, architecture):
    dump = ["cuobjdump", "-arch", architecture, path]
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", run(*dump, "-res-usage"))
    names = run("c++filt", input="\n".join(symbol for symbol, _, _ in usage)).splitlines()
    code = {part.split()[0]: part for part in run(*dump, "-sass").split("Function : ")[1:]}
    for name, (symbol, registers, stack) in zip(names, usage, strict=True):
        opcodes = Counter(re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][\w.]+)", code[symbol]))
        yield Kernel(f"{architecture} {name}", int(stack), int(registers), opcodes)


@unittest.skipUnless(all(path.exists() for path in OBJECTS), "it needs the CUDA toolkit")
class SassTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.kernels = [
            kernel
            for path in OBJECTS
            for architecture in ("sm_80", "sm_90", "sm_100")
            for kernel in kernels_of(path, architecture)
        ]

    def named(self, pattern):
        found = [kernel for kernel in self.kernels if re.search(pattern, kernel.name)]
        self.assertGreater(len(found), 0)
        return found

    def test_attention_uses_the_tensor_cores_and_keeps_its_sums_in_registers(self):
        for kernel in self.named("::Attend[FB]"):
            with self.subTest(kernel.name):
                self.assertIn("HMMA.16816.F32", " ".join(kernel.opcodes))
                # Room for a few indices. Its smallest matrix would take 128 bytes.
                self.assertLessEqual(kernel.stack, 64)

    def test_nothing_else_spills(self):
        for kernel in self.named("^(?!.*::Attend[FB])"):
            has_every_function = re.search(r"::Map(Gradient)?,", kernel.name)
            with self.subTest(kernel.name):
                self.assertLessEqual(kernel.stack, TRIGONOMETRY_STACK if has_every_function else 0)
                self.assertLessEqual(kernel.registers, 128)

    def test_copies_reductions_and_transposes_move_vectors(self):
        for kernel in self.named("RunLoneTask|RunGrid|Transpose"):
            with self.subTest(kernel.name):
                # A reduction has a loop for each of 11 dtypes.
                least = 11 if "true>" in kernel.name else 4
                self.assertGreaterEqual(min(kernel.vectors("LD"), kernel.vectors("ST")), least)

    def test_every_contiguous_operand_of_a_maths_kernel_moves_in_vectors(self):
        for kernel in self.named(r"by(8|16)::"):
            width, kinds = map(int, re.search(r"by(\d+)::.*, (\d+)u>", kernel.name).groups())
            vectors = [BYTES_OF_KIND.get(kinds >> 4 * i & 15, 0) * width // 16 for i in range(7)]
            with self.subTest(kernel.name):
                self.assertGreaterEqual(kernel.vectors("ST"), vectors[0])
                self.assertGreaterEqual(kernel.vectors("LD") + kernel.vectors("ST"), sum(vectors))

    def test_float8_casts_use_the_instruction_where_there_is_one(self):
        for kernel in self.named(r"sm_(90|100) .*by16::Quantize"):
            with self.subTest(kernel.name):
                self.assertRegex(" ".join(kernel.opcodes), r"F2FP\.SATFINITE\.E[45]M[32]")

    def test_no_variant_fuses_a_product_with_a_sum(self):
        # These have no quotient or function, whose own code would have the instruction.
        for kernel in self.named(r"::(Rotate|Rescale|Sgd),"):
            with self.subTest(kernel.name):
                self.assertNotIn("FFMA", kernel.opcodes)
