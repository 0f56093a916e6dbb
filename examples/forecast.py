"""Forecast the next day's temperatures at New York's airports from windows of hourly weather."""

import argparse
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import torch
from torch import nn

import tabload as tl
from tabload.features import Features, Standardize

WEATHER = Path(__file__).resolve().parent.parent / "data" / "weather.parquet"
PAST, FUTURE = 48, 24  # hours
SPLIT = datetime(2013, 11, 1, tzinfo=UTC)


def prepare() -> tuple[tl.TableDataset, tl.TableDataset]:
    """Windows that end before `SPLIT`, and those that predict only hours from `SPLIT` on."""
    time = pl.col("time_hour")
    weather = tl.scan_parquet(WEATHER).filter(pl.col("temp").is_not_null())
    # One wind speed is an impossible 1,048 mph, and a tenth of the pressures are null.
    measured = ["temp", "dewp", "pressure", pl.col("wind_speed").clip(0, 50)]
    features = Features.fit(weather.filter(time < SPLIT), readings=Standardize(*measured, fill=0))
    windows = weather.select(
        "origin",
        "time_hour",
        pl.col("temp").cast(pl.Float32),
        readings=tl.stack(features["readings"].exprs(*measured)),
    ).sliding(PAST + FUTURE, by="origin", order_by="time_hour")

    # `sliding` counts rows, and some hours have none. Leave out the windows that span a gap.
    first, last = time.arr.first(), time.arr.last()
    windows = windows.filter(last - first == pl.duration(hours=PAST + FUTURE - 1))
    # A test window may look back into the training hours, but predicts only later ones.
    return windows.filter(last < SPLIT), windows.filter(time.arr.get(PAST) >= SPLIT)


def forecast(model: nn.Module, batch: tl.Batch) -> torch.Tensor:
    """`[B, FUTURE]` temperatures, as changes from the last known one."""
    past = batch["readings"][:, :PAST]  # [B, PAST, 4]
    return batch["temp"][:, PAST - 1, None] + model(past.flatten(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the threads of so small a model would only wait for each other

    train, test = prepare()
    model = nn.Linear(PAST * len(train.stacks["readings"]), FUTURE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    loader = tl.DataLoader(train, batch_size=256, shuffle=True)
    for _ in range(args.epochs):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(forecast(model, batch), batch["temp"][:, PAST:]).backward()
            optimizer.step()

    batch = test[:]
    past, future = batch["temp"].split([PAST, FUTURE], dim=1)
    guesses = {
        "the model": forecast(model, batch),
        "repeating the last hour": past[:, -1:],
        "repeating the last day": past[:, -FUTURE:],
    }
    print(f"{len(train):,} training windows, and {len(test):,} test windows of months 11-12")
    for name, guess in guesses.items():
        print(f"mean absolute error {(guess - future).abs().mean():.2f} F for {name}")


if __name__ == "__main__":
    main()
