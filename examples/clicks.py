"""Click prediction on generated logs in the Criteo shape: 13 nullable counts, 26 categories.

Raw Parquet -> fitted features -> disk cache -> DDP with checkpoints. Run it with python or with
torchrun. Given the same --folder again, it goes on from its last checkpoint.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import polars as pl
import torch
import torch.distributed as dist

# Left to torch, this is imported after init_process_group, and keeps the group in its default
# arguments. Then gloo's threads outlive destroy_process_group, and can abort the exit.
import torch.distributed.nn
from torch import nn

import tabload as tl
from tabload.features import Features, Standardize, Vocabulary

COUNTS = pl.col(r"^i\d+$").clip(0).log1p()
CATEGORIES = pl.col(r"^c\d+$")


def generate(path: Path, rows: int) -> None:
    """Clicks that depend on three of the counts and three of the categories."""
    rng = np.random.default_rng(0)
    columns, logit = {}, np.full(rows, -2.5)
    for i in range(13):
        count, missing = rng.geometric(1 / (2 + i * i), rows) - 1, rng.random(rows) < 0.2
        columns[f"i{i}"] = pl.Series(count).set(pl.Series(missing), None)
        logit += 0.5 * np.log1p(count) * ~missing * (i < 3)
    for i, size in enumerate(np.geomspace(10, 100_000, 26).astype(int)):
        names = pl.Series([f"{name:08x}" for name in rng.integers(2**32, size=size)])
        picked = rng.zipf(1.2, rows) % size
        columns[f"c{i}"] = names.gather(picked)
        logit += rng.normal(size=size)[picked] * (i < 3)
    clicks = pl.DataFrame({"label": rng.logistic(size=rows) < logit, **columns})
    clicks.write_parquet(path, row_group_size=100_000)


class Network(nn.Module):
    def __init__(self, cardinalities: list[int], width: int = 4) -> None:
        super().__init__()
        # One table for all the columns, each from its own first row.
        self.table = nn.Embedding(sum(cardinalities), width)
        nn.init.normal_(self.table.weight, std=0.01)
        self.register_buffer("first", torch.tensor([0, *cardinalities[:-1]]).cumsum(0))
        inputs = 13 + width * len(cardinalities)
        self.layers = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: tl.Batch) -> torch.Tensor:
        """The batch's mean log loss."""
        embedded = self.table(batch["ids"] + self.first).flatten(1)
        logits = self.layers(torch.cat([batch["dense"], embedded], dim=1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].float())


def prepare(folder: Path, rows: int) -> None:
    """The fitted features are written last, so they mark the work as done."""
    if not (folder / "features.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        generate(folder / "clicks.parquet", rows)
        train, _ = tl.scan_parquet(folder / "clicks.parquet").split(0.1)
        features = Features.fit(
            train, dense=Standardize(COUNTS, fill=0), ids=Vocabulary(CATEGORIES, min_count=20)
        )
        features.save(folder / "features.json")


def run(args: argparse.Namespace, first_rank: bool) -> None:
    if first_rank:
        prepare(args.folder, args.rows)
    if dist.is_initialized():
        dist.barrier()
    features = Features.load(args.folder / "features.json")
    # Every rank asks for the cache. One builds it, and all map the same pages.
    train, test = (
        part.select(
            "label",
            dense=tl.stack(features["dense"].exprs(COUNTS)),
            ids=tl.stack(features["ids"].exprs()),
        ).cache(args.folder / "cache")
        for part in tl.scan_parquet(args.folder / "clicks.parquet").split(0.1)
    )

    torch.manual_seed(0)
    model = Network(list(features["ids"].cardinalities.values()))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = tl.DataLoader(train, args.batch_size, shuffle=True, seed=0, shard=True)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, step = args.folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]
        if first_rank:
            print(f"resuming after step {step}, in epoch {loader.epoch}")
    parallel = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    while loader.epoch < args.epochs:
        for batch in loader:
            optimizer.zero_grad()
            parallel(batch).backward()
            optimizer.step()
            step += 1
            # The loader's state is the same on every rank, so one rank saves for all.
            if first_rank and step % args.save_every == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**states, "step": step}, draft := checkpoint.with_suffix(".tmp"))
                draft.replace(checkpoint)
            if step == args.stop_after:
                return

    if first_rank:
        with torch.no_grad():
            losses = [
                model(batch) * batch.num_rows for batch in tl.DataLoader(test, 8192, shard=False)
            ]
        print(f"test log loss {sum(losses) / len(test):.6f} after {step} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for data and checkpoints")
    parser.add_argument("--rows", type=int, default=1_000_000, help="to generate, if none exist")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=2048, help="on each rank")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="quit, as if pre-empted")
    args = parser.parse_args()
    if "RANK" in os.environ:  # under torchrun
        dist.init_process_group("gloo")
    run(args, first_rank=not dist.is_initialized() or dist.get_rank() == 0)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
