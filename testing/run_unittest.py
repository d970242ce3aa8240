"""Runs a unittest file or folder, and writes the report that Bazel asks for.

Usage: run_unittest.py PATH [CASE...]
"""

import importlib.util
import os
import signal
import sys
import unittest
from pathlib import Path
from types import ModuleType
from xml.etree import ElementTree


def write_report(names: list[str], result: unittest.TestResult, path: str) -> None:
    suite = ElementTree.Element("testsuite")
    cases = {name: ElementTree.SubElement(suite, "testcase", name=name) for name in names}
    outcomes = {"failure": result.failures + result.errors, "skipped": result.skipped}
    for tag, entries in outcomes.items():
        for test, text in entries:
            # A sub-test's name has its parameters after that of its case.
            name = test.id().split(" ")[0]
            if name not in cases:
                cases[name] = ElementTree.SubElement(suite, "testcase", name=name)
            ElementTree.SubElement(cases[name], tag, message=ascii(text[-1000:]))
    ElementTree.ElementTree(suite).write(path)


def names_in(test: unittest.TestSuite | unittest.TestCase) -> list[str]:
    if isinstance(test, unittest.TestCase):
        return [test.id()]
    return [name for part in test for name in names_in(part)]


def load(path: Path) -> ModuleType:
    specification = importlib.util.spec_from_file_location(path.stem, path)
    if specification is None or specification.loader is None:
        sys.exit(f"can't load {path}")
    module = sys.modules[path.stem] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def main() -> int:
    # A job in the background starts with it ignored, and the tests of Ctrl-C would wait for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    given = Path(sys.argv[1])
    files = sorted(given.glob("*_test.py")) if given.is_dir() else [given]
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{part}*" for part in sys.argv[2:]] or None
    suite = unittest.TestSuite(loader.loadTestsFromModule(load(file)) for file in files)
    names = names_in(suite)
    result = unittest.TextTestRunner(verbosity=2).run(suite)
    if "XML_OUTPUT_FILE" in os.environ:
        write_report(names, result, os.environ["XML_OUTPUT_FILE"])
    return 0 if result.wasSuccessful() and names else 1


if __name__ == "__main__":
    sys.exit(main())
