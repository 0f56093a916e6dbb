import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tabload.cli import main


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        return Run(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def messy(tmp_path):
    """Two files of 300 rows, with the columns that raw data has."""
    rows = range(300)
    table = pa.table(
        {
            "id": list(rows),
            "count": [None if i % 10 == 0 else i for i in rows],
            "price": [None if i % 3 == 0 else i / 2 for i in rows],
            "flag": [None if i == 7 else i % 2 == 0 for i in rows],
            "seen": pa.array([None if i == 9 else i for i in rows], pa.timestamp("ms", "UTC")),
            "name": [None if i % 50 == 0 else f"n{i}" for i in rows],
            "items": pa.array([list(range(i % 4)) for i in rows], pa.list_(pa.int32())),
            "holes": [[1, None] for _ in rows],
            "point": pa.array([[i, i] for i in rows], pa.list_(pa.float32(), 2)),
            "user": [{"age": i, "city": "x"} for i in rows],
        }
    )
    (folder := tmp_path / "messy").mkdir()
    for part in range(2):
        pq.write_table(table, folder / f"{part}.parquet", row_group_size=100)
    return folder
