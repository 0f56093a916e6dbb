"""The manual's own recipes, so that the tests run what users copy."""

import re
from pathlib import Path

import torch

import tabload as tl

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"


def run_block(marker, changes=(), **names):
    """Run the page's one block that contains `marker`, after these `(old, new)` changes."""
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())
    [code] = [block for block in blocks if marker in block]
    for old, new in changes:
        assert old in code
        code = code.replace(old, new)
    namespace = {"__name__": "manual", "tl": tl, "torch": torch} | names
    exec(code, namespace)
    return namespace
