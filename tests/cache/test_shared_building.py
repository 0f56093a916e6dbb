"""Processes that need one entry share the building, and go on from what a dead one finished."""

import os
import signal
import socket
import textwrap
import time
from collections import Counter

import polars as pl
import pytest
from plain import output
from warm import Program, torchrun

FILES, ROWS = 12, 2000
TOTAL = sum(range(FILES * ROWS))

# Each builder notes the rows that it computes. Its first call waits until its peers have begun, and
# a builder that is named in the `stall` file stops: at once, or if alone once it has a segment.
BUILD = """
    import os, pathlib, sys, time
    import tabload as tl

    root, name, peers = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[4])
    if os.environ.get("NO_LOCKS"):
        import fcntl
        fcntl.flock = lambda *arguments: None

    def expensive(frame):
        with open(root / f"{name}.rows", "a") as file:
            file.write(f"{frame['id'][0]} {len(frame)}\\n")
        while len(list(root.glob("*.rows"))) < peers:
            time.sleep(0.01)
        if (root / f"{name}.stall").exists() and (peers > 1 or any(root.glob("*/*.segment"))):
            (root / f"{name}.pid").write_text(str(os.getpid()))
            time.sleep(100)
        time.sleep(0.05)
        return frame

    table = tl.scan_parquet(root / "log").map_batches(expensive, version=1)
    len(table := table.cache(root / sys.argv[3]))
    if "RANK" in os.environ and not any(root.glob("*.stall")):
        import torch.distributed as dist
        dist.init_process_group("gloo")
    shard = True if "dist" in globals() else None
    loader = tl.DataLoader(table, 500, shuffle=True, shard=shard)
    (root / f"{name}.total").write_text(str(sum(int(batch["id"].sum()) for batch in loader)))
    if shard:
        dist.destroy_process_group()
"""


@pytest.fixture
def root(tmp_path):
    (tmp_path / "log").mkdir()
    for i in range(FILES):
        frame = pl.select(id=pl.int_range(i * ROWS, (i + 1) * ROWS))
        frame.write_parquet(tmp_path / "log" / f"{i:02}.parquet")
    return tmp_path


def computed(root, name):
    calls = (map(int, line.split()) for line in (root / f"{name}.rows").read_text().splitlines())
    return [row for first, count in calls for row in range(first, first + count)]


def total(root, name):
    return int((root / f"{name}.total").read_text())


def nodes(root, directories):
    """Two torchrun nodes of one rank each."""
    (root / "build.py").write_text(textwrap.dedent(BUILD))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [
        torchrun(
            *[*launch, f"--node-rank={rank}", root / "build.py", root, "ab"[rank], directory, "2"],
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank, directory in enumerate(directories)
    ]


def kill_when_stalled(root, name):
    path = root / f"{name}.pid"
    while not (path.exists() and path.read_text()):
        time.sleep(0.01)
    os.kill(int(path.read_text()), signal.SIGKILL)


def test_two_nodes_each_compute_about_half_and_no_row_twice(root):
    for node in nodes(root, ["cache", "cache"]):
        output(node)
    a, b = computed(root, "a"), computed(root, "b")
    assert sorted(a + b) == list(range(FILES * ROWS))
    assert min(len(a), len(b)) >= FILES * ROWS / 4
    assert total(root, "a") + total(root, "b") == TOTAL
    assert len(list((root / "cache").iterdir())) == 1


def test_two_nodes_with_a_directory_each_agree(root):
    for node in nodes(root, ["one", "other"]):
        output(node)
    assert sorted(computed(root, "a")) == sorted(computed(root, "b")) == list(range(FILES * ROWS))
    assert total(root, "a") + total(root, "b") == TOTAL


def test_a_dead_nodes_segments_are_taken_over(root):
    (root / "b.stall").touch()
    launchers = nodes(root, ["cache", "cache"])
    try:
        kill_when_stalled(root, "b")
        while not (root / "a.total").exists() or not (root / "a.total").read_text():
            time.sleep(0.01)
    finally:
        for launcher in launchers:  # each would wait for the other node
            with launcher:
                launcher.kill()
    assert total(root, "a") == TOTAL
    assert set(computed(root, "a")) & set(computed(root, "b"))
    assert len(list((root / "cache").glob("*/*.segment"))) == FILES


def test_a_killed_build_goes_on_from_its_finished_segments(root):
    (root / "a.stall").touch()
    with Program(BUILD, root, "a", "cache", 1):
        kill_when_stalled(root, "a")
    finished = len(list((root / "cache").glob("*.segment")))
    output(Program(BUILD, root, "b", "cache", 1))
    assert len(computed(root, "b")) == (FILES - finished) * ROWS < FILES * ROWS
    assert total(root, "b") == TOTAL
    assert len(list((root / "cache").iterdir())) == 1


def test_builders_that_see_no_locks_still_share_most_of_the_work(root):
    env = {"NO_LOCKS": "1"}
    for builder in [Program(BUILD, root, name, "cache", 2, env=env) for name in "ab"]:
        output(builder)
    assert total(root, "a") == total(root, "b") == TOTAL
    assert 1 in Counter(computed(root, "a") + computed(root, "b")).values()
