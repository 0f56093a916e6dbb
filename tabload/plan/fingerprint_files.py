"""Notice the files that a function reads for itself."""

from __future__ import annotations

import dis
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType

from tabload.plan.fingerprint_code import instructions

_READS = re.compile(r"open|read(lines?|_\w+)?|scan_\w+|load(txt)?|genfromtxt|fromfile|from_file")
_WRITES = re.compile(
    r"write(lines|rows?|_\w+)?|sink_\w+|dump|save(txt|z|z_compressed)?|tofile|touch|unlink"
    r"|to_(csv|parquet|pickle|feather)"
)
_WRITING_MODE = re.compile(r"[bt]?([wax][bt]?\+?|r[bt]?\+)[bt]?")


def files_read(code: CodeType, values: Iterable[object]) -> Iterator[tuple[int, int, int]]:
    """The size and times of each file that `values` or a constant names, if `code` only reads.

    A function that also writes may be keeping a log, and would change its own key with every run.
    """
    steps = list(instructions(code))
    names = {step.argval for step in steps if step.opcode in dis.hasname}
    if not any(map(_READS.fullmatch, names)) or any(map(_WRITES.fullmatch, names)):
        return
    opens = (i for i, s in enumerate(steps) if s.opcode in dis.hasname and s.argval == "open")
    if any(_has_writing_mode(steps[at + 1 :]) for at in opens):
        return
    for value in (*(step.argval for step in steps if step.opcode in dis.hasconst), *values):
        # The kernel's own files have no lasting times.
        if isinstance(value, str | PurePath) and not str(value).startswith(("/proc/", "/sys/")):
            try:
                found = os.stat(os.path.expanduser(value))
            except (OSError, ValueError):
                continue
            if stat.S_ISREG(found.st_mode):
                yield found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _has_writing_mode(steps: list[dis.Instruction]) -> bool:
    """Whether the call that `steps` prepare is itself given one: elsewhere, "a" is a column."""
    depth = 0
    modes: list[int] = []  # where on the stack
    for step in steps:
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname.startswith("CALL"):
            if depth <= 0:
                break
            modes = [at for at in modes if at < depth]
        elif step.opcode in dis.hasconst and _WRITING_MODE.fullmatch(str(step.argval)):
            modes.append(depth)
    return bool(modes)
