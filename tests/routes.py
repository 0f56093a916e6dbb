"""Every route by which a table's rows reach a batch. They must all give the same values."""

import pickle

import polars as pl
from plain import rows

import tabload as tl


def rows_by_route(table, exprs, folder):
    """For each route, the rows of `table.with_columns(exprs)`. `table` has a sorted column `id`."""
    made, middle = table.with_columns(exprs), len(table) // 2
    on_disk = made.cache(folder / "after")
    len(on_disk)
    halves = [table.filter(test) for test in (pl.col("id") < middle, pl.col("id") >= middle)]
    ids = table.select("id")
    datasets = {
        "steps": made,
        "pickled": pickle.loads(pickle.dumps(made)),
        "memory cache": made.cache(),
        "disk cache": on_disk,
        "open_cache": tl.open_cache(folder / "after"),
        "after a memory cache": table.cache().with_columns(exprs),
        "after a disk cache": table.cache(folder / "before").with_columns(exprs),
        "filters and concat": tl.concat([half.with_columns(exprs) for half in halves]),
        "after concat": tl.concat(halves).with_columns(exprs),
        "join": ids.join(made, on="id"),
        "cached join": ids.cache().join(made, on="id"),
        "after a join": ids.join(table, on="id").with_columns(exprs),
        "map_batches": made.map_batches(lambda frame: frame),
    }
    batches = {name: tl.DataLoader(dataset, 4) for name, dataset in datasets.items()} | {
        "slice": [made[:]],
        "lookup": [made.lookup(ids[:]["id"], on="id")],
        "shuffled": tl.DataLoader(made, 4, shuffle=True, num_workers=2),
        "window": tl.DataLoader(made, 4, shuffle="window", window_rows=8),
        "transform": tl.DataLoader(table, 4, transform=exprs),
        "shuffled transform": tl.DataLoader(table, 4, shuffle=True, transform=exprs),
        "other transform": tl.DataLoader(made.cache(), 4, transform=[pl.col("id") + 0]),
    }
    return {name: sorted(rows(some), key=lambda row: row["id"]) for name, some in batches.items()}
