"""The examples, run small as scripts and from another directory."""

import os
import re
import runpy
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
import warm
from plain import output, start
from sklearn.metrics import roc_auc_score

import tabload as tl
from tabload.features import Features

ROOT = Path(__file__).parents[1]
EXAMPLES, DATA = ROOT / "examples", ROOT / "data"
RANKS = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"

pytestmark = pytest.mark.timeout(300)


def torchrun(name, arguments, folder, forked):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [*RANKS.split(), EXAMPLES / name, *arguments.split()]
    if forked:
        return output(warm.torchrun(*command, imports=["torch._dynamo"], env=env, cwd=folder))
    code = "from torch.distributed.run import main; main()"
    return output(start(code, *command, env=env, cwd=folder))


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """Runs it in this process. A new one spends seconds on importing torch."""

    def run_script(name, arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.random.fork_rng([]):
                runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        finally:
            torch.set_num_threads(threads)
        return capsys.readouterr().out

    return run_script


def load(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name)))


def numbers(pattern, text):
    found = re.findall(pattern.replace("#", r"([\d,.]*\d)"), text)
    assert found, text
    return [float(number.replace(",", "")) for number in np.ravel(found)]


def test_flights_beats_the_departure_delay_alone(run_here):
    out = run_here("flights.py", "--epochs 3")
    flights = pl.read_parquet(DATA / "flights").drop_nulls("arr_delay")
    test = flights.filter(pl.col("month") > 10)
    late, delay = (test["arr_delay"] > 15).to_numpy(), test["dep_delay"].to_numpy(writable=True)
    alone = roc_auc_score(late, delay)
    score, rows = numbers("test AUC # on # flights", out)
    assert 0.88 < alone < score < 0.93  # any higher, and the arrival has leaked
    assert rows == len(test)
    assert numbers("trained on # flights", out) == [len(flights) - len(test)]
    assert numbers("# rows/s", out)[0] > 0

    auc = load("flights.py").auc
    assert auc(torch.from_numpy(delay), torch.from_numpy(late)) == pytest.approx(alone)


def test_each_flight_gets_its_own_plane_or_nan():
    _, test, _ = load("flights.py").prepare()
    flights = pl.read_parquet(DATA / "flights").drop_nulls("arr_delay").filter(pl.col("month") > 10)
    sizes = pl.col("year", "seats")
    planes = pl.read_parquet(DATA / "planes.parquet").select(
        "tailnum", ((sizes - sizes.mean()) / sizes.std(ddof=0)).fill_null(0)
    )
    joined = flights.select("tailnum").join(planes, "tailnum", "left", maintain_order="left")
    expected = joined.drop("tailnum").to_numpy()
    assert 0.1 < np.isnan(expected).mean() < 0.2
    np.testing.assert_allclose(test[:]["plane"], expected, atol=1e-5)


def test_clicks_resumes_to_the_same_end_as_an_unbroken_run(run_here, tmp_path):
    # 18,000 training rows, 500 a step, make 36 steps an epoch. So only step 40 is saved.
    small = "--folder . --rows 20000 --epochs 2 --save-every 40"
    unbroken = torchrun("clicks.py", f"{small} --batch-size 250", tmp_path, forked=True)
    built = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*.bin")}
    resumed = torchrun("clicks.py", f"{small} --batch-size 250", tmp_path, forked=False)
    alone = run_here("clicks.py", f"{small} --batch-size 500")

    ending = "log loss # after # steps"
    loss, steps = numbers(ending, unbroken)
    assert steps == 72
    assert "resuming" not in unbroken
    assert numbers("resuming after step #, in epoch #", resumed + alone) == [40, 1, 40, 1]
    assert numbers(ending, resumed) == [loss, steps]
    # One process takes the remaining rows in another order.
    assert numbers(ending, alone) == pytest.approx([loss, steps], abs=0.02)
    assert len({path.parent for path in built}) == 2  # training and test, for all ranks and runs
    assert built == {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*.bin")}

    rate = pl.read_parquet(tmp_path / "clicks.parquet")["label"].mean()
    guessing = -rate * np.log(rate) - (1 - rate) * np.log(1 - rate)
    assert loss < 0.9 * guessing


@pytest.fixture
def daily():
    with torch.random.fork_rng([]):
        yield load("daily.py")


def test_daily_builds_one_day_and_keeps_what_it_learned(daily, tmp_path):
    def run_job(day):
        daily.job(tmp_path, batch_size=500)
        saved = torch.load(tmp_path / "checkpoint.pt")
        items = Features.load(tmp_path / f"features-{day}.json")["item"].values["item"]
        files = {path.stat().st_ino: path.stat().st_size for path in tmp_path.rglob("*.bin")}
        learned = torch.cat(
            [saved["model"]["table.weight"], saved["optimizer"]["state"][0]["sum"]], 1
        )
        return items.to_list(), learned[3:], sum(files.values())  # values have codes from 3

    first, second = daily.FIRST_JOB, daily.FIRST_JOB + daily.DAY
    for before in range(7):
        daily.generate(tmp_path, first - before * daily.DAY, 2000)
    old_items, old, week_bytes = run_job(first)
    daily.generate(tmp_path, second, 2000)
    items, new, cache_bytes = run_job(second)

    assert cache_bytes - week_bytes == pytest.approx(week_bytes / 7, rel=0.05)
    assert len(new) == len(items) > len(old_items)
    assert items[: len(old_items)] == old_items
    # Items that left the window got no gradient, so theirs are just the rows that must not change.
    current = set(daily.window(tmp_path, second).to_polars()["item"])
    gone = [item not in current for item in old_items]
    assert any(gone)
    assert (new[: len(old)] == old).all(dim=1).tolist() == gone


def test_daily_resumes_after_midnight_to_the_same_end(daily, run_here, tmp_path, capsys):
    daily.simulate(tmp_path / "unbroken", rows=2000, batch_size=500, stop_after=0)
    assert "resuming" not in capsys.readouterr().out
    daily.simulate(tmp_path / "resumed", rows=2000, batch_size=500, stop_after=10)
    assert "2025-03-09: resuming" in capsys.readouterr().out
    unbroken, resumed = (
        torch.load(tmp_path / name / "checkpoint.pt") for name in ("unbroken", "resumed")
    )
    assert resumed["day"] == unbroken["day"] == "2025-03-10"
    for part in ("model", "optimizer"):
        torch.testing.assert_close(resumed[part], unbroken[part], rtol=0, atol=0)

    out = run_here("daily.py", "--rows 2000 --batch-size 500")
    assert numbers("log loss #", out)[-1] < 0.5  # guessing scores 0.69


def test_starspace_learns_as_much_from_every_loader(run_here):
    out = run_here("starspace.py", "--rows 30000 --epochs 3 --batch-size 512")
    ours, *baselines = numbers("test loss #", out)
    assert ours < 0.5  # an untrained model scores the margin, 1
    assert baselines == pytest.approx([ours, ours], rel=0.05)


def test_forecast_beats_persistence(run_here):
    out = run_here("forecast.py", "--epochs 2")
    error, *baselines = numbers("error # F", out)
    assert baselines == [5.53, 7.33]
    assert 0.6 * min(baselines) < error < 0.9 * min(baselines)  # any lower, and the future leaked


def test_forecast_windows_are_whole_runs_of_hours_and_split_by_time():
    forecast, hour = load("forecast.py"), timedelta(hours=1)
    length = forecast.PAST + forecast.FUTURE
    weather = pl.read_parquet(DATA / "weather.parquet").drop_nulls("temp")
    weather = weather.sort("origin", "time_hour")
    origins, times, temps = (weather[name] for name in ("origin", "time_hour", "temp"))
    unbroken = (origins == origins.shift()) & (times.diff() == hour)
    whole = unbroken.cast(pl.Int64).rolling_sum(length - 1) == length - 1  # by a window's last row
    parts = times < forecast.SPLIT, times >= forecast.SPLIT + (forecast.FUTURE - 1) * hour

    for windows, part in zip(forecast.prepare(), parts, strict=True):
        ends, batch = (whole & part).arg_true().to_numpy().astype(int), windows[:]
        rows = ends[:, None] + np.arange(1 - length, 1)
        assert batch["origin"].to_pylist() == origins.gather(ends).to_list()
        assert np.array_equal(batch["time_hour"], times.dt.epoch("us").to_numpy()[rows])
        assert np.array_equal(batch["temp"], temps.cast(pl.Float32).to_numpy()[rows])
        assert batch["readings"].shape == (len(ends), length, 4)
        assert batch["readings"].abs().max() < 8  # no NaN, and no wind of 1,048 mph


def test_two_tower_learns_the_users_genres(run_here):
    out = run_here("two_tower.py", "--users 1000")
    hits, clicks = numbers("first for #% of # later", out)
    assert 45 < hits < 65  # knowing each user's genre scores 57
    assert clicks == 2000


def test_two_tower_histories_hold_only_earlier_clicks_and_negatives_their_own_genres():
    towers = load("two_tower.py")
    clicks, items = towers.generate(users=10)
    expected, seen = {}, {}
    for user, time, item in clicks.iter_rows():
        if earlier := seen.setdefault(user, []):
            expected[time] = ([0] * towers.HISTORY + earlier)[-towers.HISTORY :], item
        earlier.append(item)

    table = tl.from_polars(items)
    rows = towers.examples(tl.from_polars(clicks.reverse()), table)
    loader = tl.DataLoader(rows, len(rows), transform=partial(towers.with_negatives, table))
    (batch,), (again,) = loader, loader
    got = zip(batch["history"].tolist(), batch["item"][:, 0].tolist(), strict=True)
    assert dict(zip(batch["time"].tolist(), got, strict=True)) == expected
    assert torch.equal(batch["mask"], batch["history"] > 0)
    assert batch["item"].shape == (len(expected), 1 + towers.NEGATIVES)
    assert np.array_equal(batch["genre"], items.sort("item")["genre"].to_numpy()[batch["item"] - 1])
    assert (batch["item"] != again["item"])[:, 1:].float().mean() > 0.9  # drawn anew each epoch
