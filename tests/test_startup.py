"""What `import tabload` and the `tabload` command do first."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tabload as tl

COMMAND = [Path(sys.executable).with_name("tabload")]
MODULE = [sys.executable, "-m", "tabload"]


@pytest.fixture
def run_without_torch(tmp_path):
    for name in ("torch", "polars", "pyarrow", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a slow import')")

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(
    ("program", "arguments"),
    [(COMMAND, "--help"), (COMMAND, "inspect x -h"), (MODULE, "-h"), (MODULE, "cache list --help")],
)
def test_help_needs_no_torch(run_without_torch, program, arguments):
    done = run_without_torch(*program, *arguments.split())
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("usage: tabload ")


def test_there_is_one_version(run_without_torch):
    assert tl.__version__ == importlib.metadata.version("tabload")
    assert run_without_torch(*COMMAND, "--version").stdout == f"tabload {tl.__version__}\n"


def test_another_programs_help_gets_the_whole_package(run_without_torch, tmp_path):
    (tmp_path / "train").mkdir()
    (script := tmp_path / "train" / "__init__.py").write_text("import tabload")
    for program in ([script], ["-m", "train"]):
        done = run_without_torch(sys.executable, *program, "tabload", "--help")
        assert done.stderr == "a slow import\n"


def test_windows_is_told_to_use_wsl_before_anything_posix_is_imported(run_without_torch):
    fake = "import sys; sys.platform = 'win32'; sys.modules.update(resource=None, fcntl=None)"
    done = run_without_torch(sys.executable, "-c", f"{fake}; import tabload")
    assert done.stderr.splitlines()[-1].startswith("ImportError: tabload does not run on Windows")
    assert "WSL" in done.stderr
