"""Forecast generated hourly series from [B, T] windows, gathered by a `__getbatch__` of our own."""

import argparse

import numpy as np
import polars as pl
import torch
from torch import nn

import tabload as tl

PAST, FUTURE, HELD_OUT = 72, 24, 48  # hours


class Windows:
    """Every run of `length` rows that lies within one series, as `[B, length]` columns.

    `table` is cached, and sorted by series and then time. No window is ever stored.
    """

    def __init__(self, table: tl.TableDataset, length: int) -> None:
        self.table, self.length = table, length
        same = pl.col("series") == pl.col("series").shift(1 - length)
        self.starts = table.select(same).to_polars().to_series().arg_true().to_numpy()

    def __len__(self) -> int:
        return len(self.starts)

    def __getbatch__(self, indices: np.ndarray) -> dict[str, torch.Tensor]:
        rows = self.starts[indices, None] + np.arange(self.length)
        return {name: flat.view(rows.shape) for name, flat in self.table[rows.ravel()].items()}


def generate(count: int) -> pl.DataFrame:
    """Noisy daily cycles that all end at hour 0, some too short for a window, in no order."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(PAST, 1000, count)
    series = np.repeat(np.arange(count), lengths)
    hour = np.arange(len(series)) - lengths.cumsum()[series]
    level, swing, phase = rng.uniform([-3, 0.5, 0], [3, 2, 24], (count, 3))[series].T
    value = level + swing * np.sin((hour + phase) * np.pi / 12) + rng.normal(0, 0.3, len(series))
    frame = pl.DataFrame({"series": series, "hour": hour, "value": value.astype(np.float32)})
    return frame.sample(fraction=1, shuffle=True, seed=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the threads of so small a model would only wait for each other

    table = tl.from_polars(generate(args.series)).sort("series", "hour")
    # A test window may look back into the training hours, but predicts only later ones.
    train, test = (
        Windows(table.filter(hours).select("series", "value").cache(), PAST + FUTURE)
        for hours in (pl.col("hour") < -HELD_OUT, pl.col("hour") >= -HELD_OUT - PAST)
    )

    model = nn.Linear(PAST, FUTURE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    loader = tl.DataLoader(train, batch_size=512, shuffle=True, num_workers=1)
    for _ in range(args.epochs):
        for batch in loader:
            past, future = batch["value"].split([PAST, FUTURE], dim=1)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(past), future).backward()
            optimizer.step()

    past, future = test.__getbatch__(np.arange(len(test)))["value"].split([PAST, FUTURE], dim=1)
    error, naive = ((guess - future).abs().mean() for guess in (model(past), past[:, -FUTURE:]))
    print(f"{len(train):,} training windows over {len(train.table):,} rows")
    print(f"test error {error:.4f}, against {naive:.4f} for repeating the last day")


if __name__ == "__main__":
    main()
