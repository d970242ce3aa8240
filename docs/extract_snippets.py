"""Prints the manual's C++ snippets as macros, named after their page and their place in it.

Usage: extract_snippets.py TEST PAGE... It fails if TEST leaves one out.
"""

import re
import sys
from pathlib import Path

test = Path(sys.argv[1]).read_text()
for page in map(Path, sys.argv[2:]):
    blocks = re.findall(r"^```cpp\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    # A whole program is a copy of an example, which is tested by itself.
    for number, block in enumerate((block for block in blocks if "int main(" not in block), 1):
        name = f"SNIPPET_{page.stem.upper()}_{number}"
        if not re.search(rf"\b{name}\b", test):
            sys.exit(f"{page}: {sys.argv[1]} doesn't run {name}")
        lines = [re.sub(r"\s*//.*", "", line) for line in block.splitlines()]
        print(" \\\n".join([f"#define {name}", *lines]))
