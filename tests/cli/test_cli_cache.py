import json
import os
import shutil
import time
from pathlib import Path

import polars as pl
import pytest
from filelock import FileLock

import tabload as tl


def build(directory, rows=1000, days_old=0):
    entry = tl.from_polars(pl.select(x=pl.int_range(rows))).cache(directory).cache_path
    for path in entry.iterdir():
        os.utime(path, (time.time() - days_old * 86400,) * 2)
    return entry


def unfinished(directory, digit):
    (folder := directory / f"{digit * 32}.building").mkdir()
    (folder / "records-0.bin").write_bytes(b"half")
    return folder


def flip_a_byte(entry):
    with (entry / "records-0.bin").open("r+b") as file:
        file.write(b"\xff")


def states(run):
    return {Path(entry["path"]): entry["state"] for entry in run.json["entries"]}


def folders(directory):
    return {path for path in directory.iterdir() if path.is_dir()}


def test_every_state_is_listed_and_only_the_broken_are_pruned(cli, tmp_path):
    sound, short, bare, newer = (build(tmp_path, rows) for rows in (10, 11, 12, 13))
    os.truncate(short / "records-0.bin", 8)
    (bare / "manifest.json").unlink()
    (newer / "manifest.json").write_text(json.dumps({"format": "tabload-cache", "version": 99}))
    dead, live = unfinished(tmp_path, "a"), unfinished(tmp_path, "b")
    with FileLock(live.with_suffix(".lock")):
        assert states(cli("cache", "list", tmp_path, "--json")) == {
            sound: "ok",
            short: "damaged",
            bare: "damaged",
            newer: "unreadable",
            dead: "unfinished",
            live: "building",
        }
        assert "has 8 bytes instead of 88" in cli("cache", "list", tmp_path).out
        assert cli("cache", "prune", tmp_path).status == 0
        assert folders(tmp_path) == {sound, newer, live}
        cli("cache", "prune", tmp_path, "--all")
        assert folders(tmp_path) == {newer, live}


def test_only_verify_sees_a_flipped_byte(cli, tmp_path):
    sound, corrupt = build(tmp_path, 10), build(tmp_path, 11)
    assert cli("cache", "verify", tmp_path).status == 0
    flip_a_byte(corrupt)
    run = cli("cache", "verify", tmp_path, "--json")
    assert (run.status, states(run)) == (1, {sound: "ok", corrupt: "damaged"})
    assert cli("cache", "verify", sound).status == 0
    assert not cli("cache", "prune", tmp_path, "--json").json["deleted"]
    cli("cache", "prune", tmp_path, "--verify")
    assert folders(tmp_path) == {sound}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--older-than 7d", 2),
        ("--older-than 36h", 1),
        ("--max-size 1MB", 3),
        ("--max-size 200kB", 2),
        ("--max-size 200kB --older-than 1w", 2),
        ("--max-size 0", 0),
        ("--all", 0),
    ],
)
def test_the_oldest_go_first_and_a_dry_run_agrees(cli, tmp_path, options, kept):
    entries = [build(tmp_path, 10_000 + days, days) for days in (1, 2, 10)]
    dry = cli("cache", "prune", tmp_path, *options.split(), "--dry-run", "--json").json
    assert {Path(entry["path"]) for entry in dry["deleted"]} == set(entries[kept:])
    assert folders(tmp_path) == set(entries)
    assert cli("cache", "prune", tmp_path, *options.split()).status == 0
    assert folders(tmp_path) == set(entries[:kept])


def test_prune_leaves_what_tabload_did_not_write(cli, tmp_path):
    cache = tmp_path / "cache"
    entry, elsewhere = build(cache), build(tmp_path / "elsewhere", 5)
    shutil.copytree(entry, cache / "renamed")
    (cache / elsewhere.name).symlink_to(elsewhere)
    theirs = [
        entry / "notes.txt",
        cache / "data.parquet",
        cache / ("c" * 32) / "manifest.json",
        cache / "logs" / "records-0.bin",
        cache / "site.building" / "manifest.json",
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    assert cli("cache", "prune", cache, "--all").status == 0
    assert all(path.exists() for path in theirs)
    assert list(entry.iterdir()) == [entry / "notes.txt"]
    assert not (cache / "renamed").exists()
    assert len(tl.open_cache(elsewhere, verify=True)) == 5


def test_an_entry_that_cannot_be_deleted_is_a_failure(cli, tmp_path):
    entry = build(tmp_path)
    with FileLock(entry.with_suffix(".lock")):
        run = cli("cache", "prune", tmp_path, "--all", "--json")
    assert (run.status, run.json["deleted"], folders(tmp_path)) == (1, [], {entry})


def test_bad_input(cli, tmp_path):
    assert cli("cache", "list", tmp_path).status == 0
    assert cli("cache", "verify", tmp_path).status == 1  # a mistyped path must not pass
    assert cli("cache", "list", tmp_path / "absent").status == 1
    for option in ("--older-than=3", "--older-than=3M", "--max-size=-1", "--max-size=big"):
        assert cli("cache", "prune", tmp_path, option).status == 2
