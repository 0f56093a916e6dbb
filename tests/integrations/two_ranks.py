"""Running a module's scenarios on two real ranks, many to a launch, and judging them in pytest."""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import polars as pl
import psutil
import torch.distributed as dist
import warm
from filelock import FileLock

import tabload as tl

TESTS = str(Path(__file__).parents[1])
ROWS = 101  # odd, so that a padding sampler would repeat a row
ORDERS = ["plain", "shuffled", "window", "weighted", "groups", "tokens"]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def frame():
    ids = pl.int_range(ROWS, eager=True)
    return pl.DataFrame({"id": ids, "x": (ids % 7 / 7).cast(pl.Float32)})


def make_loader(order, dataset=None, **options):
    keys = [row % 13 + 1 for row in range(ROWS)]
    arguments = {
        "plain": {"batch_size": 10, "shuffle": False},
        "shuffled": {"batch_size": 10, "shuffle": True},
        "window": {"batch_size": 10, "shuffle": "window", "window_rows": 32},
        "weighted": {"batch_sampler": tl.WeightedBatchSampler(keys, 10, replacement=False)},
        "groups": {"batch_sampler": tl.GroupBatchSampler(keys, 2)},
        "tokens": {"batch_sampler": tl.TokenBatchSampler(keys, 100)},
    }[order]
    dataset = tl.from_polars(frame()) if dataset is None else dataset
    return tl.DataLoader(dataset, **arguments, **options)


def add_noise(batch):
    batch["noise"] = tl.batch_rng().random()
    return batch


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(batches):
    return [row for batch in batches for row in batch]


def assert_exact(first, second):
    """Two ranks' batches for one epoch."""
    assert len(first) == len(second)
    assert all(first + second)
    assert sorted(flat(first + second)) == list(range(ROWS))


def failure(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def serve(scenarios):
    """On each rank: run every `scenario(folder)` and write down what it returns."""
    gc.freeze()  # or every full collection walks the imported libraries
    folder, results = Path(sys.argv[1]), {}
    for name, scenario in scenarios.items():
        try:
            results[name] = scenario(folder)
        except Exception:
            results[name] = {"crashed": traceback.format_exc()}
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*arguments):
    """Python with these arguments. Returns its exit status and output."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | ENVIRONMENT | {"MASTER_PORT": str(free_port()), "PYTHONPATH": TESTS},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=280)[0]
        finally:
            if process.poll() is None:
                for stuck in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        stuck.send_signal(signal.SIGKILL)
    return process.returncode, output


def torchrun(script, *arguments, imports=()):
    """Its exit status and output. Slow `imports` are made once for both ranks."""
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["--nproc-per-node=2", *address, script, *arguments]
    launcher = warm.torchrun(*command, imports=["torch._dynamo", *imports], env=ENVIRONMENT)
    output = "".join(launcher.communicate())
    return launcher.returncode, output


class Results:
    """`results[name]` is the pair of what the ranks' scenario returned."""

    def __init__(self, tmp_path_factory, name, launch):
        base = tmp_path_factory.getbasetemp()
        # One launch serves all of xdist's workers.
        self.folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
        outcome = self.folder / "outcome.json"
        with FileLock(f"{self.folder}.lock"):
            if not outcome.exists():
                self.folder.mkdir()
                outcome.write_text(json.dumps(launch(self.folder)))
        status, output = json.loads(outcome.read_text())
        assert status == 0, output
        self._ranks = [json.loads((self.folder / f"rank{r}.json").read_text()) for r in (0, 1)]

    def __getitem__(self, name):
        pair = [results[name] for results in self._ranks]
        for result in pair:
            assert not (isinstance(result, dict) and "crashed" in result), result["crashed"]
        return pair
