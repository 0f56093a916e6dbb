"""What `import tabload` decides before it imports anything else."""

import os
import sys


def refuse_windows() -> None:
    """Say why, before the import of a POSIX module fails."""
    if sys.platform == "win32":
        raise ImportError(
            "tabload does not run on Windows, since it needs POSIX memory maps, signals and "
            "pipes. Install WSL (`wsl --install`, see https://learn.microsoft.com/windows/wsl) "
            "and use tabload from the Python in it.",
            name="tabload",
        )


def only_prints_help() -> bool:
    """Whether this program is the `tabload` command, asked for its help or its version.

    Python imports the package before the command can run, and torch takes seconds. Lazy names
    will not do: after a bare `import tabload`, `torch.load` must already know `Batch`.
    """
    if {"-h", "--help", "--version"}.isdisjoint(sys.argv[1:]):
        return False
    if sys.argv[0] == "-m":  # Python is still looking for the module, and has hidden its name
        return sys.orig_argv[-len(sys.argv) :][0] in ("tabload", "-mtabload")
    return os.path.basename(sys.argv[0]) == "tabload"
