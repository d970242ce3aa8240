"""The built programs, used from outside: the schemas, the Python executor, the README, signals."""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

from jsonschema import Draft202012Validator
from referencing import Registry, Resource

DTENSOR = "cli/dtensor"
SCHEMAS = {
    name: json.loads(Path(f"docs/{name}.schema.json").read_text()) for name in ("layout", "plan")
}
REGISTRY = Registry().with_resources(
    (schema["$id"], Resource.from_contents(schema)) for schema in SCHEMAS.values()
)
LAYOUT, PLAN = (Draft202012Validator(schema, registry=REGISTRY) for schema in SCHEMAS.values())

# Layouts of a 6x5 tensor, as the keys of a rule.
LAYOUTS = [
    *(
        {"mesh": "a=2,b=3", "placements": placements}
        for placements in (
            ["R", "R"],
            ["S(0)", "S(1)"],
            ["R", "P"],
            ["P", "P"],
            ["P(avg)", "P(avg)"],
            ["P(avg)", "S(0)"],
            ["S(1)", "P(max)"],
            ["P(prod)", "R"],
        )
    ),
    {
        "mesh": {"names": ["x", "y"], "shape": [2, 2], "ranks": [7, 1, 4, 2]},
        "order": ["y", "x"],
        "placements": [
            {"shard": 0, "split": "even"},
            {"shard": 0, "sections": [4, 2], "unit": [1, 2], "repeat": [False, True]},
        ],
    },
    {"mesh": "x=3@5", "placements": [{"shard": -1, "sizes": [1, 0, 4]}]},
    {"chunk": {"dim": 1, "ranks": [3]}},
    {"flat": {"ranks": [2, 0, 6], "offsets": [0, 7, 8]}},
    {
        "shards": [
            {"rank": 4, "offsets": [0, 0], "sizes": [2, 5]},
            {"rank": 0, "offsets": [2, 0], "sizes": [4, 5]},
            {"rank": 1, "offsets": [0, 0], "sizes": [2, 5]},
        ]
    },
]


def dtensor(*arguments):
    return subprocess.run([DTENSOR, *arguments], capture_output=True, text=True, check=True).stdout


def every_pair():
    """The arguments of one batch that has a tensor for each pair of LAYOUTS."""
    pairs = {f"t{i}": pair for i, pair in enumerate(itertools.product(LAYOUTS, repeat=2))}
    rules = [
        {"version": 1, "tensors": [{"match": name, **pair[side]} for name, pair in pairs.items()]}
        for side in (0, 1)
    ]
    for side in rules:
        LAYOUT.validate(side)
    tensors = [{"name": name, "shape": [6, 5], "dtype": "f32"} for name in pairs]
    return [
        "--tensors",
        json.dumps(tensors),
        "--from",
        json.dumps(rules[0]),
        "--to",
        json.dumps(rules[1]),
    ]


def children_of(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
        except OSError:  # It has just ended.
            continue
    return sorted(found)


class EndToEnd(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_script(self, plan):
        (self.folder / "plan.json").write_text(plan)
        return subprocess.run(
            [sys.executable, "examples/run_plan.py", self.folder / "plan.json"],
            capture_output=True,
            text=True,
        )

    def test_plans_fit_the_schema_and_another_tool_can_carry_them_out(self):
        Draft202012Validator.check_schema(SCHEMAS["plan"])
        for hosts in ([], ["--ranks-per-host", "2"], ["--ranks-per-host", "3"]):
            arguments = ["plan", *every_pair(), *hosts, "--json", "--transfers", "--rank", "1"]
            plan = dtensor(*arguments)
            self.assertEqual(plan, dtensor(*arguments))
            PLAN.validate(json.loads(plan))
            result = self.run_script(plan)
            self.assertEqual(result.stdout, "verified 169 of 169 tensors\n", result.stderr)
            ran = json.loads(dtensor("run", "--plan", self.folder / "plan.json", "--json"))
            self.assertEqual(ran["bytes_received"], json.loads(plan)["summary"]["bytes_received"])

    def test_the_script_notices_a_missing_transfer(self):
        plan = json.loads(
            dtensor(
                "plan",
                "--shape",
                "4",
                "--from",
                "a=3:P",
                "--to",
                "a=3:S(0)",
                "--json",
                "--transfers",
            )
        )
        del plan["tensors"][0]["steps"][0]["transfers"][0]
        self.assertIn("came out wrong", self.run_script(json.dumps(plan)).stderr)

    def test_the_layout_schema_takes_the_examples_and_refuses_what_dtensor_does(self):
        Draft202012Validator.check_schema(SCHEMAS["layout"])
        for name in ("trainer", "server"):
            LAYOUT.validate(json.loads(Path(f"examples/llama_{name}.json").read_text()))
        for layout in (
            {"mesh": "a=2"},
            {"mesh": "a=1", "placements": ["R"], "ordre": []},
            {"mesh": "a=2", "flat": {"ranks": [0]}},
            {"chunk": {"dim": 0, "ranks": [0, 0]}},
            {"version": 2, "flat": {"ranks": [0]}},
        ):
            self.assertFalse(LAYOUT.is_valid(layout), layout)
            self.assertEqual(
                subprocess.run(
                    [DTENSOR, "show", json.dumps(layout), "--shape", "4"], capture_output=True
                ).returncode,
                2,
            )

    def test_the_readme_has_the_real_example(self):
        readme = Path("README.md").read_text()
        self.assertIn(Path("examples/two_ranks.cc").read_text(), readme)
        printed = subprocess.run(
            ["examples/two_ranks"], capture_output=True, text=True, check=True
        ).stdout
        self.assertIn("[[3, 4, 5],\n [9, 10, 11],\n [15, 16, 17],\n [21, 22, 23]]", printed)
        self.assertIn(printed, readme)

    def test_a_killed_rank_is_named_and_nothing_is_left(self):
        command = [
            DTENSOR,
            "run",
            "--shape",
            "512x512",
            "--from",
            "a=3:P",
            "--to",
            "a=3:R",
            "--repeat",
            "1000000",
        ]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as launcher:
            while len(ranks := children_of(launcher.pid)) < 3 and launcher.poll() is None:
                time.sleep(0.01)
            os.kill(ranks[1], signal.SIGKILL)
            self.assertRegex(
                launcher.communicate(timeout=60)[1], r"^dtensor: rank \d died[^\n]*\n$"
            )
        self.assertEqual(launcher.returncode, 1)
        self.assertEqual([pid for pid in ranks if Path(f"/proc/{pid}").exists()], [])
