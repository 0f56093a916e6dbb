import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from effort import slow

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_a_tiny_run_is_checked_saved_and_reported(tmp_path):
    from benchmarks.peers.chart import draw
    from benchmarks.peers.markdown import markdown

    peers, path = ["tabload-disk", "torch", "index-select-split", "pyarrow"], tmp_path / "r.json"
    command = [sys.executable, "-m", "benchmarks.peers", "--tables", "lists", "--peers", *peers]
    command += ["--scale", "0.001", "--seconds", "0.01", "--results", path]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads(path.read_text())
    records = {record["peer"]: record for record in results["records"]}
    assert {peer: r["rows_checked"] for peer, r in records.items()} == dict.fromkeys(peers, 1000)

    records["torch"]["rates"]["32"]["median"] = 5 * records["tabload-disk"]["rates"]["32"]["median"]
    losses = markdown(results).split("## Where tabload loses")[1]
    assert "| lists, 1,000 rows | torch per item | 5.00x at 32" in losses
    records["pyarrow"]["rates"]["4096"]["median"] = 1e12  # the fastest peer is always drawn
    draw(results, tmp_path / "chart.svg")
    assert "pyarrow loop (no shuffle)" in (tmp_path / "chart.svg").read_text()


def test_the_manual_shows_the_recorded_results():
    from benchmarks.peers.markdown import markdown

    results = json.loads((ROOT / "benchmarks/results/peers.json").read_text())
    assert (ROOT / "docs/peers.md").read_text().endswith(markdown(results) + "\n")


def test_the_row_check_catches_a_wrong_epoch():
    import torch

    from benchmarks.peers.trial import check_rows
    from benchmarks.tables import row_hashes

    x, order = torch.arange(400).reshape(200, 2), torch.arange(199, -1, -1)
    table = row_hashes({"x": x, "y": x[:, 0].clone()})

    def check(rows, y_rows, whole=True):
        seen = row_hashes({"x": x[rows], "y": x[y_rows, 0]})
        check_rows(seen, table, whole=whole, shuffled=True)

    check(order, order)
    check(order[:50], order[:50], whole=False)
    for arguments, complaint in [
        ((order[:50], order[:50]), "50 rows instead of 200"),
        ((order, order.roll(1)), "not the table's"),
        (([3, 3], [3, 3], False), "repeats"),
        ((order.flip(0), order.flip(0)), "file order"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            check(*arguments)


@slow
def test_the_whole_job_is_checked_merged_and_reported(tmp_path):
    from benchmarks.peers.markdown import markdown
    from benchmarks.peers.results import add_record, open_results

    path, kept = tmp_path / "r.json", {"table": "raw", "rows": 1000, "peer": "ray", "error": "old"}
    add_record(path, open_results(path, merge=False), kept)
    peers = ["tabload-disk", "polars", "polars-categorical", "duckdb"]
    command = [sys.executable, "-m", "benchmarks.peers", "--tables", "raw", "--peers", *peers]
    command += ["--scale", "0.0005", "--runs", "1", "--merge", "--results", path]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads(path.read_text())
    assert {record["peer"] for record in results["records"] if "runs" in record} == set(peers)
    section = markdown(results).split("## The whole job")[1]
    assert re.search(r"\| DuckDB \| uniform \| [\d.]+ \([\d.]+ to [\d.]+\)", section)
    assert "| Ray Data | uniform | failed: old |" in section


def test_the_value_check_catches_a_wrong_encoding(tmp_path):
    from benchmarks.peers.columns import Case
    from benchmarks.peers.encoders import polars_enum
    from benchmarks.peers.job import check_values, save_expected
    from benchmarks.tables import RAW

    save_expected(1000, expected := tmp_path / "expected.npz")
    [batch] = polars_enum(Case(RAW, 1000, tmp_path, None))(1000)
    check_values([batch], expected)
    for change, complaint in [
        ({"ids": batch["ids"].clamp(min=2)}, "not the table's"),
        ({"ids": batch["ids"].int()}, "int64"),
        ({"dense": batch["dense"] + 0.001}, "dense is not within"),
        ({"dense": batch["dense"].roll(1, 0)}, "dense is not within"),
        ({"dense": batch["dense"] * float("nan")}, "dense is not within"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            check_values([batch | change], expected)
