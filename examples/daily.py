"""A daily job that trains on the last 7 days of generated clicks, simulated for four days.

Each day it extends the vocabulary, grows the embedding and caches only the new partition. The
third job is pre-empted, and resumes after the next partition has landed.
"""

import argparse
import tempfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import nn

import tabload as tl
from tabload.features import Features, Vocabulary

DAY = timedelta(days=1)
FIRST_JOB = date(2025, 3, 7)


def generate(folder: Path, day: date, rows: int) -> None:
    """One partition, in which clicks depend on the item. Every day, 50 items replace 50 others."""
    rng = np.random.default_rng(day.toordinal())
    item = 50 * day.toordinal() + rng.integers(500, size=rows)
    urls = [f"https://shop.example/Items/{number:X}?from=feed" for number in item]
    clicks = pl.DataFrame({"url": urls, "label": rng.logistic(size=rows) < 3 * np.sin(item)})
    clicks.write_parquet(folder / "clicks" / f"day={day}" / "part-0.parquet", mkdir=True)


def window(folder: Path, last: date) -> tl.TableDataset:
    """Seven days, parsed and cached. Items stay strings, so the vocabulary is not in the key."""
    return (
        tl.scan_parquet(folder / "clicks")
        .filter(pl.col("day").is_between(last - 6 * DAY, last))
        .select("day", "label", item=pl.col("url").str.extract(r"/Items/(\w+)").str.to_lowercase())
        .cache(folder / "cache")
    )


def features_of(folder: Path, day: date, clicks: tl.TableDataset) -> Features:
    """Each day has its own file, so a job that runs again does not extend twice."""
    path = folder / f"features-{day}.json"
    if not path.exists():
        if day == FIRST_JOB:
            features = Features.fit(clicks, item=Vocabulary("item", min_count=2))
        else:
            yesterday = Features.load(folder / f"features-{day - DAY}.json")
            features = yesterday.extend(clicks.filter(pl.col("day") == day))
        features.save(path)
    return Features.load(path)


def restore(model: nn.ModuleDict, optimizer: torch.optim.Adagrad, saved: dict) -> None:
    """Load a checkpoint whose embedding may be shorter. The rows past it stay as initialised."""

    def grown(old: torch.Tensor, fresh: torch.Tensor) -> torch.Tensor:
        return torch.cat([old, fresh[len(old) :]])

    weight, weights = model["table"].weight, saved["model"]
    model.load_state_dict(weights | {"table.weight": grown(weights["table.weight"], weight)})
    state = saved["optimizer"]["state"][0]  # the embedding is the first parameter
    state["sum"] = grown(state["sum"], optimizer.state[weight]["sum"])
    optimizer.load_state_dict(saved["optimizer"])


def job(folder: Path, batch_size: int, stop_after: int | None = None) -> None:
    """Finish the checkpoint's day, or else train for an epoch on the window that follows it."""
    checkpoint = folder / "checkpoint.pt"
    saved = torch.load(checkpoint) if checkpoint.exists() else None
    # The checkpoint sets the window. The clock and the newest partition may both have moved on.
    day = date.fromisoformat(saved["day"]) if saved else FIRST_JOB
    resuming = saved is not None and not saved["finished"]
    if saved and saved["finished"]:
        day += DAY
    clicks = window(folder, day)
    features = features_of(folder, day, clicks)

    torch.manual_seed(day.toordinal())
    rows = features["item"].cardinalities["item"]
    model = nn.ModuleDict({"table": nn.Embedding(rows, 8), "head": nn.Linear(8, 1)})
    nn.init.normal_(model["table"].weight, std=0.01)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.2)
    loader = tl.DataLoader(
        clicks, batch_size, shuffle=True, seed=day.toordinal(), transform=features.exprs()
    )
    if saved:
        restore(model, optimizer, saved)
    if resuming:  # a new day is another table, so its loader starts afresh
        loader.load_state_dict(saved["loader"])
        print(f"{day}: resuming")

    def save(finished: bool) -> None:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        states = {name: part.state_dict() for name, part in parts.items()}
        draft = checkpoint.with_suffix(".tmp")
        torch.save({**states, "day": day.isoformat(), "finished": finished}, draft)
        draft.replace(checkpoint)

    losses = []
    for step, batch in enumerate(loader, 1):
        logits = model["head"](model["table"](batch["item"])).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == stop_after and step < len(loader):
            save(finished=False)  # a real job would also save every so many steps
            print(f"{day}: pre-empted after {step} of {len(loader)} steps")
            return
    save(finished=True)
    print(f"{day}: {rows} embedding rows, {len(losses)} steps, log loss {np.mean(losses):.4f}")


def simulate(folder: Path, rows: int, batch_size: int, stop_after: int) -> None:
    for before in range(7):
        generate(folder, FIRST_JOB - before * DAY, rows)
    job(folder, batch_size)
    generate(folder, FIRST_JOB + DAY, rows)
    job(folder, batch_size)
    generate(folder, FIRST_JOB + 2 * DAY, rows)
    job(folder, batch_size, stop_after)
    generate(folder, FIRST_JOB + 3 * DAY, rows)
    if not torch.load(folder / "checkpoint.pt")["finished"]:
        job(folder, batch_size)
    job(folder, batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help="to generate for each day")
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--stop-after", type=int, default=10, metavar="STEP", help="0 for never")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        simulate(Path(folder), args.rows, args.batch_size, args.stop_after)


if __name__ == "__main__":
    main()
