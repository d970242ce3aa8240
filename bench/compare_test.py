"""How a run of several suites resumes. The suites themselves are stand-ins."""

import contextlib
import io
import json
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from bench import compare


class ResumeTest(unittest.TestCase):
    def setUp(self):
        self.file = Path(self.enterContext(tempfile.TemporaryDirectory())) / "run.json"
        self.measured = []

    def bench(self, *words, interrupted=None):
        def measure(name, *_):
            if name == interrupted:
                raise KeyboardInterrupt
            self.measured.append(name)
            return [{"turn": len(self.measured)}]

        argv = ["bench", "operator", "awkward", "--json", "--resume", str(self.file), *words]
        with (
            mock.patch.object(sys, "argv", argv),
            mock.patch.object(compare, "measure", measure),
            mock.patch.object(compare, "describe_machine", lambda: "a machine"),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            compare.main()
        return json.loads(output.getvalue())

    def test_it_goes_on_after_the_last_finished_suite(self):
        with self.assertRaises(KeyboardInterrupt):
            self.bench(interrupted="awkward")
        self.assertEqual(self.bench(), {"operator": [{"turn": 1}], "awkward": [{"turn": 2}]})
        self.assertEqual(self.measured, ["operator", "awkward"])

    def test_it_refuses_a_run_of_other_rounds(self):
        self.bench("--rounds", "3")
        with self.assertRaisesRegex(SystemExit, "'rounds': 3.*'rounds': 4"):
            self.bench("--rounds", "4")

    def test_it_leaves_any_other_file_as_it_is(self):
        for text in ("notes", "[]", "3", "{}", '{"suites": 1}'):
            with self.subTest(text=text):
                self.file.write_text(text)
                with self.assertRaisesRegex(SystemExit, "was not written by --resume"):
                    self.bench()
                self.assertEqual(self.file.read_text(), text)
