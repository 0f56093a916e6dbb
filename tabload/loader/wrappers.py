"""torch's `Subset`, `ConcatDataset` and `StackDataset`, read by the batch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from tabload.batch import Batch
from tabload.batch.allocation import Allocate
from tabload.batch_source import BatchSource
from tabload.hashing import digest, split_identity, with_reordering
from tabload.indices import Rows, from_either_end, integer_rows
from tabload.loader.results import as_batch, as_frame, merge
from tabload.once import once
from tabload.plan.concat import Concat
from tabload.plan.subset import Subset
from tabload.sampling.windows import BLOCKS_IN_A_WINDOW, WINDOW_BYTES
from tabload.store.memory import reads_files
from tabload.table import ColumnMetadata, Table
from tabload.waiting import Waits

_MOST_DECODINGS = 4


class Wrapper(BatchSource):
    def __init__(self, parts: list[BatchSource]) -> None:
        self.parts = parts
        self.by_batch = any(part.by_batch for part in parts)
        self.uses_polars = any(part.uses_polars for part in parts)
        self.is_immutable = all(part.is_immutable for part in parts)

    def open(self, randomly: bool) -> None:
        for part in self.parts:
            part.open(randomly)

    def identity(self) -> str:
        return identity_of_parts(len(self), (part.identity() for part in self.parts))

    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return next(filter(None, (part.metadata() for part in self.parts)), {})

    def stores(self) -> Collection[Waits]:
        return {waits for part in self.parts for waits in part.stores()}

    def uncached(self) -> list[Table]:
        return [table for part in self.parts for table in part.uncached()]

    def stream(self, window_rows: int | None) -> Table | None:
        uncached = self.uncached()
        size = sum(len(table) * table.row_bytes(table.schema.names()) for table in uncached)
        one_window = (window_rows or 0) >= sum(map(len, uncached))
        in_memory = all(table.seekable and not reads_files(table) for table in uncached)
        if not uncached or (size <= WINDOW_BYTES and (one_window or in_memory)):
            return None  # streaming would save little
        table = self.as_table()
        if table is not None and (window_rows is None or _suits_windows(table, window_rows)):
            return table
        if window_rows or any(map(reads_files, uncached)):
            warnings.warn(
                "the tables in this dataset are copied into memory whole, since its order does not "
                "follow their row groups, or its parts differ. To stream, use the table's own "
                "split, filter or head in place of random_split or Subset, and scan all files as "
                "one table. Or add .cache(), or .cache(directory), to each table.",
                stacklevel=2,
            )
        return None


def _suits_windows(table: Table, window_rows: int) -> bool:
    """A wrapper's window order ignores row groups, so it decodes a large one many times over."""
    largest = np.diff(table.offsets()).max(initial=0)
    return table.seekable or bool(largest <= _MOST_DECODINGS * window_rows / BLOCKS_IN_A_WINDOW)


class RowsOf(Wrapper):
    """Some rows of one source, which are like any of its others."""

    def __init__(self, parts: list[BatchSource]) -> None:
        super().__init__(parts)
        [self._whole] = parts
        self.groups_batches, self.stage = self._whole.groups_batches, self._whole.stage

    def row_bytes(self) -> float:
        return self._whole.row_bytes()

    def schema(self, *, running_code: bool) -> pl.Schema | None:
        return self._whole.schema(running_code=running_code)

    def remedy(self, streamed: bool) -> tuple[str, str]:
        return self._whole.remedy(streamed)


class SubsetSource(RowsOf):
    def __init__(self, parts: list[BatchSource], indices: Any) -> None:
        super().__init__(parts)
        self._indices = indices
        self._identities: dict[str, str] = {}  # by the whole's, which differs for older state

    def __len__(self) -> int:
        return len(self._indices)

    @once
    def _rows(self) -> Rows:
        return from_either_end(self._indices, len(self._whole))

    def take(self, keys: Any, sizes: Sequence[int], allocate: Allocate) -> Iterable[Any]:
        return self._whole.take(self._rows[from_either_end(keys, len(self))], sizes, allocate)

    def frame(self, keys: Any) -> pl.DataFrame:
        return self._whole.frame(self._rows[from_either_end(keys, len(self))])

    def identity(self) -> str:
        # Kept, since it reads every index, and state may be saved at every step.
        if (whole := self._whole.identity()) not in self._identities:
            rows = integer_rows(self._indices).tobytes()
            self._identities[whole] = identity_of_parts(len(self), [whole], rows)
        return self._identities[whole]

    def as_table(self) -> Table | None:
        table = self._whole.as_table()
        if table is None or (np.diff(self._rows) <= 0).any():
            return None
        return Subset(table, self._rows)


class ConcatSource(Wrapper):
    def __len__(self) -> int:
        return int(self._offsets[-1])

    @once
    def _offsets(self) -> Rows:
        return np.cumsum([0, *map(len, self.parts)])

    def open(self, randomly: bool) -> None:
        super().open(randomly)
        self._warn_if_meanings_differ()

    def take(self, keys: Any, sizes: Sequence[int], allocate: Allocate) -> list[Any]:
        return [self._merged(keys, lambda part, own: as_batch(part.batch(own)))]

    def frame(self, keys: Any) -> pl.DataFrame:
        frame: pl.DataFrame = self._merged(keys, lambda part, own: part.frame(own))
        return frame

    def as_table(self) -> Table | None:
        tables = [table for part in self.parts if (table := part.as_table()) is not None]
        alike = all(
            (t.schema, t.metadata) == (tables[0].schema, tables[0].metadata) for t in tables
        )
        return Concat(tables) if alike and len(tables) == len(self.parts) else None

    def _merged(self, keys: Any, read: Callable[[BatchSource, Any], Any]) -> Any:
        rows, parts = from_either_end(keys, len(self)), self.parts
        owners = self._offsets.searchsorted(rows, "right") - 1
        results = [
            read(parts[i], parts[i].keys(rows[owners == i] - self._offsets[i]))
            for i in np.unique(owners).tolist() or [0]
        ]
        if len(results) == 1:
            return results[0]
        return merge(results, np.argsort(np.argsort(owners, kind="stable")))

    def _warn_if_meanings_differ(self) -> None:
        """Tensors of one dtype and shape can still mean different things in each part."""
        first_seen: dict[str, Any] = {}
        for part in self.parts:
            metadata = part.metadata()
            for name, dtype in (part.schema(running_code=True) or {}).items():
                stacked = list(metadata[name].stacked) if name in metadata else []
                meaning = stacked or (dtype if dtype.is_temporal() else None)
                if meaning and str(first_seen.setdefault(name, meaning)) != str(meaning):
                    warnings.warn(
                        f"column {name!r} holds {first_seen[name]} in one part of a ConcatDataset "
                        f"and {meaning} in another, and batches will mix them. Use the same "
                        "select on every part.",
                        stacklevel=2,
                    )


class StackSource(Wrapper):
    """torch's own would take a table's batch for a list of rows."""

    def __init__(self, parts: list[BatchSource], names: list[str] | None) -> None:
        super().__init__(parts)
        self._names = names

    def __len__(self) -> int:
        return len(self.parts[0])

    def take(self, keys: Any, sizes: Sequence[int], allocate: Allocate) -> list[Any]:
        columns = [as_batch(part.batch(part.keys(integer_rows(keys)))) for part in self.parts]
        return [columns if self._names is None else Batch(zip(self._names, columns, strict=True))]

    def frame(self, keys: Any) -> pl.DataFrame:
        return as_frame(self.batch(keys))


def identity_of_parts(length: int | str, identities: Iterable[str], *more: bytes) -> str:
    halves = [split_identity(identity) for identity in identities]
    rows = digest(length, *(rows for rows, _ in halves), *more).hex()
    return with_reordering(rows, [reordering for _, reordering in halves if reordering])
