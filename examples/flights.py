"""Predict, as a flight leaves the gate, whether it will arrive over 15 minutes late."""

import argparse
import time
from pathlib import Path

import polars as pl
import torch
from torch import nn
from tqdm import tqdm

import tabload as tl
from tabload.features import Features, Standardize, Vocabulary

DATA = Path(__file__).resolve().parent.parent / "data"


class Network(nn.Module):
    def __init__(self, dense: int, cardinalities: list[int], width: int = 4) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for rows in cardinalities)
        inputs = dense + width * len(cardinalities)
        self.layers = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: tl.Batch) -> torch.Tensor:
        embedded = [table(ids) for table, ids in zip(self.tables, batch["ids"].T, strict=True)]
        plane = batch["plane"].nan_to_num()  # an unknown plane is NaN, and 0 is the mean
        return self.layers(torch.cat([batch["dense"], plane, *embedded], dim=1)).squeeze(1)


def auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a late flight scores above a punctual one, with ties counting half."""
    late, punctual = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(punctual, late) + torch.searchsorted(punctual, late, right=True)
    return below.double().mean().item() / 2 / len(punctual)


def prepare() -> tuple[tl.TableDataset, tl.TableDataset, list[int]]:
    """The flights of months 1-10, those of months 11-12, and the sizes of the vocabularies."""
    # Cancelled and diverted flights have no arrival.
    flights = tl.scan_parquet(DATA / "flights").filter(pl.col("arr_delay").is_not_null())
    past = pl.col("month") <= 10
    # Only what is known at departure: the timetable and the delay so far.
    features = Features.fit(
        flights.filter(past),
        dense=Standardize(pl.col("dep_delay").clip(-30, 90), "distance", "sched_dep_time"),
        ids=Vocabulary("carrier", "origin", "dest", "hour", min_count=20),
    )
    columns = {
        "dense": tl.stack(features["dense"].exprs()),
        "ids": tl.stack(features["ids"].exprs()),
        "late": (pl.col("arr_delay") > 15).cast(pl.Float32),
    }

    # Each side is prepared before the join, since steps after it would run on every batch.
    planes = tl.scan_parquet(DATA / "planes.parquet")
    scaled = Features.fit(planes, plane=Standardize("year", "seats", fill=0))
    planes = planes.select("tailnum", plane=tl.stack(scaled.exprs())).cache()
    # A left join keeps the flights whose plane is not listed, about one in seven.
    train, test = (
        flights.filter(rows)
        .select("tailnum", **columns)
        .cache()
        .join(planes, on="tailnum", how="left")
        .select(*columns, "plane")
        for rows in (past, ~past)
    )
    return train, test, list(features["ids"].cardinalities.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the threads of so small a model would only wait for each other

    train, test, cardinalities = prepare()
    model = Network(len(train.stacks["dense"]) + len(train.stacks["plane"]), cardinalities)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = tl.DataLoader(train, batch_size=1024, shuffle=True)
    start = time.perf_counter()
    for epoch in range(args.epochs):
        for batch in tqdm(loader, desc=f"epoch {epoch + 1}/{args.epochs}", unit="batch"):
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch["late"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    rate = args.epochs * len(train) / (time.perf_counter() - start)

    batch = test[:]
    with torch.no_grad():
        score = auc(model(batch), batch["late"])
    print(f"trained on {len(train):,} flights of months 1-10 at {rate:,.0f} rows/s")
    print(f"test AUC {score:.4f} on {len(test):,} flights of months 11-12")


if __name__ == "__main__":
    main()
