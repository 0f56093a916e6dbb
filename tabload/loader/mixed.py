"""A mix as the loader sees it: its sources end to end, under an order of their own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import polars as pl
from torch.utils.data import Dataset

from tabload.batch.allocation import Allocate
from tabload.batch_source import BatchSource, Shuffle
from tabload.indices import Rows
from tabload.loader.wrappers import RowsOf
from tabload.sampling.mixing import Groups, Mixture
from tabload.sampling.orders import Order
from tabload.table import Table


class Mix(Dataset[Any]):
    """What `tl.mix` returns. `len()` is the rows in an epoch."""

    def __init__(self, datasets: list[Any], source: MixSource) -> None:
        self._datasets, self._source = datasets, source  # the loader looks inside the datasets

    def __repr__(self) -> str:
        counts = self._source.mixture.interleaving.counts
        return f"Mix({' + '.join(f'{count:,}' for count in counts)} rows an epoch)"

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> NoReturn:
        raise unnumbered("it cannot be indexed")


def unnumbered(consequence: str) -> TypeError:
    return TypeError(
        f"a mix draws other rows in each epoch, so {consequence}. Pass it straight to "
        "tl.DataLoader with a batch_size, and split or filter its sources before mixing them."
    )


class MixSource(RowsOf):
    """Its length is an epoch's, but its keys number the rows of all the sources."""

    takes_samplers = False

    def __init__(self, whole: BatchSource, sources: list[BatchSource], mixture: Mixture) -> None:
        super().__init__([whole])
        self._sources, self.mixture, self.by_batch = sources, mixture, True

    def __len__(self) -> int:
        return self.mixture.interleaving.total

    def order(self, shuffle: Shuffle, window_rows: int | None) -> Order:
        if shuffle == "window":
            return self.mixture.windowed(self._groups(), window_rows)
        if shuffle:
            return self.mixture.uniform()
        return self.mixture.sequential(self._groups, window_rows)

    def take(self, keys: Any, sizes: Sequence[int], allocate: Allocate) -> Iterable[Any]:
        return self._whole.take(keys, sizes, allocate)

    def frame(self, keys: Any) -> pl.DataFrame:
        return self._whole.frame(keys)

    def keys(self, rows: Rows) -> Any:
        return self._whole.keys(rows)

    def identity(self) -> str:
        return self._whole.identity()  # the weights are part of the order

    def stream(self, window_rows: int | None) -> Table | None:
        return self._whole.stream(window_rows)

    def _groups(self) -> list[Groups]:
        return [source.row_groups() for source in self._sources]
