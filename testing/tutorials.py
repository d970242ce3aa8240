"""Follows a tutorial: runs the commands of its console blocks, and compares what they print."""

import re
import shlex
from pathlib import Path

from testing import jobs


def follow(page: Path, *, compares_output: bool = True) -> None:
    """In the page's output, `...` stands for any text."""
    blocks = re.findall(r"^```console\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    steps = re.split(r"^\$ ", "".join(blocks), flags=re.MULTILINE)[1:]
    assert steps, f"{page} has no command"
    for step in steps:
        command, shown = step.split("\n", 1)
        ran = jobs.run(["sh", "-c", re.sub("^dtensor", shlex.quote(jobs.DTENSOR), command)])
        pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
        is_as_shown = not compares_output or re.fullmatch(pattern, ran.stdout.strip(), re.DOTALL)
        assert ran.returncode == 0, f"{command}\n{ran.stdout}{ran.stderr}"
        assert is_as_shown, f"{command}\n{ran.stdout}"
