"""Streaming holds a bounded number of rows, whatever the strings' length or the wrapper."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from plain import ids, output
from torch.utils.data import Subset, random_split
from warm import Program

import tabload as tl

ROWS = 20_000


@pytest.fixture
def counted(tmp_path):
    """A table of ids, and the sizes of the chunks that have been read from it."""
    pq.write_table(pa.table({"id": np.arange(ROWS)}), tmp_path / "a.parquet", row_group_size=100)
    seen = []
    table = tl.scan_parquet(tmp_path / "a.parquet")
    table = table.map_batches(lambda frame: seen.append(frame.height) or frame)
    assert table.schema
    seen.clear()
    return table, seen


WRAPPERS = {
    "concat": (lambda table: table + table, [*range(ROWS)] * 2),
    "subset": (lambda table: Subset(table, range(7, ROWS, 3)), [*range(7, ROWS, 3)]),
    "both": (
        lambda table: Subset(table + table, range(ROWS // 2, 2 * ROWS)),
        [*range(ROWS // 2, ROWS), *range(ROWS)],
    ),
}


@pytest.mark.parametrize("shuffle", [False, "window"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_of_tables_stream_and_resume(counted, name, shuffle):
    (table, seen), (wrap, expected) = counted, WRAPPERS[name]

    def make(workers, table=table):
        return tl.DataLoader(
            wrap(table), 500, shuffle, window_rows=2000, seed=0, num_workers=workers
        )

    loader = make(0)
    batches = iter(loader)
    first = ids([next(batches)])
    assert 0 < sum(seen) < ROWS * 0.75
    resumed = make(2)
    resumed.load_state_dict(loader.state_dict())
    rest = ids(batches)
    assert ids(resumed) == rest
    assert ids(make(0, table.cache())) == first + rest
    assert sorted(first + rest) == sorted(expected) if shuffle else first + rest == expected


def test_a_window_that_would_decode_groups_many_times_warns_instead(counted):
    table, seen = counted
    with pytest.warns(UserWarning, match="scan all files as one table"):
        batches = list(tl.DataLoader(table + table, 500, "window", window_rows=500))
    assert sorted(ids(batches)) == sorted([*range(ROWS)] * 2)
    assert sum(seen) == ROWS


@pytest.mark.parametrize("shuffle", [False, "window"])
def test_a_random_split_that_cannot_stream_names_the_remedy(counted, shuffle):
    table, _ = counted
    part, _ = random_split(table, [0.5, 0.5], torch.Generator().manual_seed(0))
    with pytest.warns(UserWarning, match="use the table's own split"):
        assert sorted(ids(tl.DataLoader(part, 999, shuffle, window_rows=2000))) == sorted(
            part.indices
        )
    part, _ = random_split(table.cache(), [0.5, 0.5])
    assert sorted(ids(tl.DataLoader(part, 999, shuffle))) == sorted(part.indices)


def write_repeated_texts(path, rows, length):
    """The footer makes them look about as small as their ids."""
    texts = pa.array(["", *(str(i) * length for i in range(1, 9)), "z"])
    docs = pa.DictionaryArray.from_arrays(np.arange(rows, dtype=np.int32) % 10, texts)
    table = pa.table({"id": np.arange(rows), "doc": docs})
    pq.write_table(table, path, store_schema=False, row_group_size=rows // 40)
    return texts


@pytest.mark.parametrize("shuffle", [False, "window"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_window_read_in_parts_keeps_its_order(tmp_path, monkeypatch, shuffle, workers):
    texts = write_repeated_texts(tmp_path / "a.parquet", 4000, 1000)

    def make():
        table = tl.scan_parquet(tmp_path / "a.parquet")
        return tl.DataLoader(table, 300, shuffle, seed=3, num_workers=workers)

    loader = make()
    batches = iter(loader)
    expected, state = ids([next(batches), next(batches)]), loader.state_dict()
    expected += ids(batches)
    monkeypatch.setattr("tabload.loader.windows.WINDOW_BYTES", 400_000)  # of 3 MB
    batches = list(make())
    assert ids(batches) == expected
    assert all(
        b["doc"].to_pylist() == texts.take(b["id"].numpy() % 10).to_pylist() for b in batches
    )
    resumed = make()
    resumed.load_state_dict(state)
    assert ids(resumed) == expected[600:]


@pytest.mark.parametrize("workers", [0, 2])
def test_fetches_follow_the_bytes_that_were_seen(tmp_path, workers):
    write_repeated_texts(tmp_path / "a.parquet", 16_000, 12_500)  # 160 MB once decoded
    loader = tl.DataLoader(tl.scan_parquet(tmp_path / "a.parquet"), 32, num_workers=workers)
    assert max(batch["doc"].get_total_buffer_size() for batch in loader) < 24 << 20


def test_wrappers_of_wide_unsigned_integers():
    table = tl.from_polars(pl.DataFrame({"id": [1, 2**63]}, {"id": pl.UInt64}))
    assert sorted(ids(tl.DataLoader(table + table, 4, True))) == [1, 1, 2**63, 2**63]


def test_long_repeated_strings_do_not_make_the_table_one_window(tmp_path):
    write_repeated_texts(tmp_path / "a.parquet", 100_000, 25_000)  # 2 GB once decoded
    code = """
        import resource, sys
        import tabload as tl

        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        next(iter(tl.DataLoader(tl.scan_parquet(sys.argv[1]), 32, "window", num_workers=0)))
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
    """
    assert int(output(Program(code, tmp_path / "a.parquet"))) < 1200


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cached", [False, True])
def test_every_batch_before_a_bad_row_is_delivered(workers, cached):
    table, good = tl.from_polars(pl.DataFrame({"id": [*range(5000), None]})), []
    with pytest.raises(tl.errors.NullValueError):
        good.extend(tl.DataLoader(table.cache() if cached else table, 10, num_workers=workers))
    assert ids(good) == list(range(5000))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_frees_its_windows_without_a_garbage_collection(workers):
    code = """
        import gc, sys
        import polars as pl, tabload as tl

        def mapped():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10

        gc.disable()
        table, sizes = tl.from_polars(pl.select(id=pl.int_range(4_000_000))), []
        for _ in range(12):
            for _ in tl.DataLoader(table, 65_536, "window", num_workers=int(sys.argv[1])):
                pass
            sizes.append(mapped())
        print(sizes[-1] - max(sizes[:3]))
    """
    assert int(output(Program(code, workers))) < 40  # in MiB; a window has 8
