"""A StarSpace-style model over generated bags of ids, fed by tabload and then item by item.

Each run is timed from opening the Parquet file to its last training step, with the same model,
first weights, batch size and epochs. Both baselines are torch's DataLoader over arrays in RAM. In
"per item", as is usual, each item is made of tensors and draws its own negatives. In "tuned", an
item is only a NumPy slice, and all other work has been moved into `collate_fn`.
"""

import argparse
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import tabload as tl

WORDS, LABELS, NEGATIVES, WIDTH = 20_000, 1000, 5, 16


def generate(path: Path, rows: int, seed: int) -> None:
    """Bags of 1 to 15 words. Half of the words are typical of the bag's label, and half noise."""
    rng = np.random.default_rng(seed)
    labels, lengths = rng.integers(LABELS, size=rows), rng.integers(1, 16, rows)
    words = rng.integers(WORDS, size=lengths.sum())
    typical = words // LABELS * LABELS + labels.repeat(lengths)
    words = np.where(rng.random(len(words)) < 0.5, typical, words)
    bags = pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum()], words)
    pl.DataFrame({"bag": bags, "label": labels}).write_parquet(path)


class StarSpace(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(WORDS, WIDTH, mode="sum", sparse=True)
        self.labels = nn.Embedding(LABELS, WIDTH)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.1)

    def forward(self, words, starts, label, negatives) -> torch.Tensor:
        """The margin loss: a bag should lie nearer to its own label than to the negatives."""
        candidates = self.labels(torch.cat([label[:, None], negatives], dim=1))
        scores = (candidates * self.words(words, starts)[:, None]).sum(2)
        return (1 - scores[:, :1] + scores[:, 1:]).relu().mean()


def with_negatives(batch: tl.Batch) -> tuple[torch.Tensor, ...]:
    """Runs in the workers. It draws anew each epoch, and the same for any number of workers."""
    negatives = tl.batch_rng().integers(LABELS, size=(batch.num_rows, NEGATIVES))
    return batch["bag"].values, batch["bag"].starts, batch["label"], torch.from_numpy(negatives)


def batchwise(path: Path, args: argparse.Namespace) -> Iterable:
    bags = tl.scan_parquet(path)
    return tl.DataLoader(bags, args.batch_size, shuffle=True, seed=0, transform=with_negatives)


class Items(torch.utils.data.Dataset):
    def __init__(self, path: Path) -> None:
        table = pq.read_table(path)
        bags = table["bag"].combine_chunks()
        self.words, self.offsets = bags.values.to_numpy().copy(), bags.offsets.to_pylist()
        self.labels = table["label"].to_pylist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> tuple:
        bag = torch.from_numpy(self.words[self.offsets[i] : self.offsets[i + 1]])
        return bag, self.labels[i], torch.randint(LABELS, (NEGATIVES,))

    @staticmethod
    def collate(items: list[tuple]) -> tuple[torch.Tensor, ...]:
        bags, labels, negatives = zip(*items, strict=True)
        starts = torch.tensor([0, *(bag.numel() for bag in bags[:-1])]).cumsum(0)
        return torch.cat(bags), starts, torch.tensor(labels), torch.stack(negatives)


class TunedItems(Items):
    def __getitem__(self, i: int) -> tuple:
        return self.words[self.offsets[i] : self.offsets[i + 1]], self.labels[i]

    @staticmethod
    def collate(items: list[tuple]) -> tuple[torch.Tensor, ...]:
        bags, labels = zip(*items, strict=True)
        arrays = np.concatenate(bags), np.cumsum([0, *map(len, bags[:-1])]), np.array(labels)
        return *map(torch.from_numpy, arrays), torch.randint(LABELS, (len(items), NEGATIVES))


def itemwise(kind: type[Items], path: Path, args: argparse.Namespace) -> Iterable:
    options = {"num_workers": args.workers, "persistent_workers": args.workers > 0}
    return torch.utils.data.DataLoader(
        kind(path), args.batch_size, shuffle=True, collate_fn=kind.collate, **options
    )


LOADERS = {
    "tabload": batchwise,
    "per item": partial(itemwise, Items),
    "tuned": partial(itemwise, TunedItems),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--workers", type=int, default=0, help="processes for the baselines")
    args = parser.parse_args()

    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        train, test = Path(folder, "train.parquet"), Path(folder, "test.parquet")
        generate(train, args.rows, seed=0)
        generate(test, 50_000, seed=1)
        for name, load in LOADERS.items():
            torch.manual_seed(0)
            model = StarSpace()
            optimizer = torch.optim.SGD(model.parameters(), lr=args.batch_size / 20)
            start = time.perf_counter()
            loader = load(train, args)
            for _ in range(args.epochs):
                for batch in loader:
                    optimizer.zero_grad()
                    model(*batch).backward()
                    optimizer.step()
            seconds[name] = time.perf_counter() - start
            with torch.no_grad():
                loss = torch.stack([model(*batch) for batch in batchwise(test, args)]).mean()
            ratio = seconds[name] / seconds["tabload"]
            print(f"{name:8} {seconds[name]:6.2f} s  {ratio:4.1f}x  test loss {loss:.4f}")


if __name__ == "__main__":
    main()
