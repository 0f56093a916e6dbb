"""Every source passes on the shape that a tensor column's writer recorded."""

import datasets
import numpy as np
import pyarrow as pa
import pytest
from source_checks import write

import tabload as tl
from tabload.errors import SchemaError

VALUES = np.arange(24, dtype="f4").reshape(4, 2, 3)


def arrows(values):
    return pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})


def hugging_faces(values):
    features = datasets.Features(x=datasets.Array2D(values.shape[1:], "float32"))
    return datasets.Dataset.from_dict({"x": values}, features)


def rays(values):
    """As it is read where Ray has not been imported."""
    metadata = {
        "ARROW:extension:name": "ray.data.arrow_tensor_v2",
        "ARROW:extension:metadata": str(list(values.shape[1:])),
    }
    field = pa.field("x", pa.large_list(pa.float32()), metadata=metadata)
    return pa.table([values.reshape(len(values), -1).tolist()], pa.schema([field]))


def tensors(dataset):
    return dataset.select(tl.tensor("x"))[:]["x"].numpy()


@pytest.mark.parametrize("make", [arrows, rays, lambda values: hugging_faces(values).data.table])
def test_tables_and_files(tmp_path, make):
    table = make(VALUES)
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    write(tmp_path / "parts/k=1/a.parquet", table)
    opened = tl.from_arrow(table), tl.scan_ipc(tmp_path / "a.arrow")
    for dataset in (*opened, tl.scan_parquet(tmp_path / "parts")):
        np.testing.assert_array_equal(tensors(dataset), VALUES, strict=True)


def test_a_hugging_face_dataset():
    dataset = tl.from_arrow(hugging_faces(VALUES).select([3, 0]))
    np.testing.assert_array_equal(tensors(dataset), VALUES[[3, 0]], strict=True)


def test_files_that_disagree(tmp_path):
    write(tmp_path / "a", arrows(VALUES))
    write(tmp_path / "b", arrows(VALUES.reshape(4, 3, 2)))
    assert tl.scan_parquet(tmp_path)[:]["x"].shape == (8, 6)
    with pytest.raises(SchemaError, match="of another in others"):
        tensors(tl.scan_parquet(tmp_path))


def test_each_shape_has_its_own_cache(tmp_path):
    for shape in (4, 2, 3), (4, 3, 2):
        dataset = tl.from_arrow(arrows(VALUES.reshape(shape))).select(tl.tensor("x"))
        assert dataset.cache(tmp_path)[:]["x"].shape == shape
