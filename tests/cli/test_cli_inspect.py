import json
import subprocess
import sys

import polars as pl
import pytest

import tabload as tl
from tabload.cli import inspect


def test_it_counts_files_groups_and_nulls(cli, messy):
    found = cli("inspect", messy, "--json").json
    assert found["rows"] == found["rows_read"] == 600
    assert [(f["rows"], f["row_groups"], f["bytes"]) for f in found["files"]] == [
        (300, 3, path.stat().st_size) for path in sorted(messy.iterdir())
    ]
    assert {c["name"]: (c["nulls"], c["needs_fill"], c["becomes"]) for c in found["columns"]} == {
        "id": (0, False, "torch.int64 [B]"),
        "count": (60, True, "torch.int64 [B]"),
        "price": (200, False, "torch.float64 [B]"),
        "flag": (2, True, "torch.bool [B]"),
        "seen": (2, True, "torch.int64 [B]"),
        "name": (12, False, "Arrow large_string"),
        "items": (0, False, "Ragged of torch.int32"),
        "holes": (0, True, "Ragged of torch.int64"),
        "point": (0, False, "torch.float32 [B, 2]"),
        "user": (0, False, "{age: torch.int64 [B], city: Arrow large_string}"),
    }


def test_the_cache_size_is_that_of_a_real_cache(cli, messy, tmp_path):
    entry = tl.scan_parquet(messy).cache(tmp_path / "cache").cache_path
    size = sum(path.stat().st_size for path in entry.rglob("*.bin"))
    assert cli("inspect", messy, "--json").json["cache_bytes"] == pytest.approx(size, rel=0.01)


def test_a_large_table_is_read_in_part_unless_asked(cli, tmp_path, monkeypatch):
    for part in range(2):
        frame = pl.select(x=pl.repeat(part or None, 2_000_000, dtype=pl.Float64))
        frame.write_parquet(tmp_path / f"{part}.parquet")
    monkeypatch.setattr(inspect, "_READ_BYTES", 1)
    found = cli("inspect", tmp_path, "--json").json
    assert found["rows_read"] < found["rows"]
    assert found["cache_bytes"] == pytest.approx(32e6, rel=0.05)
    assert "see --all-rows" in cli("inspect", tmp_path).out
    assert cli("inspect", tmp_path, "--all-rows", "--json").json["rows_read"] == 4_000_000


def test_ipc_columns_and_empty_tables(cli, tmp_path):
    pl.DataFrame(schema={"a": pl.Int8, "b1": pl.String}).write_ipc(tmp_path / "t.arrow")
    run = cli("inspect", tmp_path / "t.arrow", "--columns", r"^b\d$")
    assert (run.status, run.out.split(" in ")[0]) == (0, "0 rows and 1 column")


@pytest.mark.parametrize("command", ["inspect", "bench"])
def test_bad_data_is_explained(cli, command, messy, tmp_path):
    (tmp_path / "text.parquet").write_text("a,b\n1,2\n")
    for arguments, cause in [
        ([tmp_path / "absent"], "absent"),
        ([tmp_path / "text.parquet"], "is text"),
        ([messy, "--columns", "id,nope"], "nope"),
        ([messy, "--columns", "^z.*$"], "column"),
        ([messy, "--columns", "^($"], "regex"),
    ]:
        run = cli(command, *arguments, "--json")
        assert run.status == 1
        assert cause in run.json["error"]
        assert run.err == f"tabload: error: {run.json['error']}\n"


@pytest.mark.parametrize("command", ["", "bench", "inspect", "cache", "cache prune"])
def test_help_succeeds_and_missing_arguments_do_not(cli, command):
    run = cli(*command.split(), "--help")
    assert (run.status, run.out.startswith(f"usage: tabload {command}")) == (0, True)
    assert cli(*command.split()).status == 2


def test_as_a_process(tmp_path):
    command = [sys.executable, "-m", "tabload", "inspect", tmp_path / "absent", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr == f"tabload: error: {json.loads(done.stdout)['error']}\n"
