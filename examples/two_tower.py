"""Recommend a user's next item from their history, with two towers, on generated clicks."""

import argparse
from functools import partial

import numpy as np
import polars as pl
import torch
from torch import nn

import tabload as tl

ITEMS, GENRES = 2000, 20  # ids begin at 1, since 0 pads a history
HISTORY, NEGATIVES, CLICKS = 8, 15, 20


def generate(users: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Clicks in order of time, and items. Most clicks are in the user's favourite genre."""
    rng = np.random.default_rng(0)
    catalogue = rng.permutation(ITEMS).reshape(GENRES, -1)  # a row of items for each genre
    user = rng.integers(users, size=users * CLICKS)
    favourite, other = rng.integers(GENRES, size=users)[user], rng.integers(GENRES, size=len(user))
    genre = np.where(rng.random(len(user)) < 0.8, favourite, other)
    item = catalogue[genre, rng.integers(ITEMS // GENRES, size=len(user))]
    clicks = {"user": user, "time": np.arange(len(user)), "item": item + 1}
    items = {"item": catalogue.ravel() + 1, "genre": np.arange(ITEMS) * GENRES // ITEMS}
    return pl.DataFrame(clicks), pl.DataFrame(items)


def examples(clicks: tl.TableDataset, items: tl.TableDataset) -> tl.TableDataset:
    """A row for each click but a user's first: its item, its genre, and the items before it."""
    return (
        clicks.sort("time")
        # A window includes its own row. Without the shift, it would hold the answer.
        .with_columns(history=pl.col("item").shift().over("user"))
        .filter(pl.col("history").is_not_null())
        .sliding(HISTORY, by="user", order_by="time", pad=True, static=["time", "item"])
        .join(items, on="item")
    )


def with_negatives(items: tl.TableDataset, batch: tl.Batch) -> dict[str, torch.Tensor]:
    """Makes `item` and `genre` `[B, 1 + NEGATIVES]`: the clicked item, then random ones."""
    ids = tl.batch_rng().integers(1, ITEMS + 1, size=(batch.num_rows, NEGATIVES))
    negatives = items.lookup(ids, on="item")
    candidates = {name: torch.column_stack([batch[name], negatives[name]]) for name in negatives}
    return {**batch, **candidates}


class Towers(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.history, self.item = nn.Embedding(ITEMS + 1, width), nn.Embedding(ITEMS + 1, width)
        self.genre = nn.Embedding(GENRES, width)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """A score for each candidate."""
        mask = batch["mask"].unsqueeze(2)
        user = (self.history(batch["history"]) * mask).sum(1) / mask.sum(1)
        candidates = self.item(batch["item"]) + self.genre(batch["genre"])
        return (candidates * user.unsqueeze(1)).sum(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the threads of so small a model would only wait for each other

    clicks, items = (tl.from_polars(frame).cache() for frame in generate(args.users))
    rows, early = examples(clicks, items), pl.col("time") < 0.9 * len(clicks)
    transform = partial(with_negatives, items)
    train, test = (
        tl.DataLoader(rows.filter(part), batch_size=512, shuffle=True, transform=transform)
        for part in (early, ~early)
    )

    model = Towers()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(args.epochs):
        for batch in train:
            optimizer.zero_grad()
            (-model(batch).log_softmax(1)[:, 0].mean()).backward()
            optimizer.step()

    with torch.no_grad():
        scores = torch.cat([model(batch) for batch in test])
    hits = (scores[:, 0] > scores[:, 1:].amax(1)).float().mean()
    print(f"the clicked item ranks first for {hits:.1%} of {len(scores):,} later generated clicks")
    print(f"guessing would score {1 / (1 + NEGATIVES):.1%}")


if __name__ == "__main__":
    main()
