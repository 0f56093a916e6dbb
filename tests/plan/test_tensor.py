"""`tl.tensor`, and arrays in `tl.stack`."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import values, without_nan
from routes import rows_by_route

import tabload as tl
from tabload.errors import NullValueError, SchemaError, StepError
from tabload.table import ColumnMetadata

NAN = float("nan")
DENSE = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]}
SPARSE = {"type": 0, "size": 3, "indices": [0, 2], "values": [8.0, 9.0]}
ZEROS = {"type": 0, "size": 3, "indices": [], "values": []}


def table_of(**columns):
    return tl.from_polars(pl.DataFrame(columns))


def test_every_route_gives_the_same_tensors(tmp_path):
    grid = np.arange(72.0).reshape(12, 2, 3)
    flat, nested = grid.reshape(12, 6).tolist(), grid.tolist()
    flat[5] = nested[7] = nested[2][1] = flat[1][4] = None
    vectors = [None, SPARSE, DENSE, ZEROS] * 3
    pairs = [[[i, 0.5]] * (i % 3) for i in range(12)]
    columns = {
        "id": range(12),
        "flat": flat,
        "nested": nested,
        "vector": vectors,
        "own": pa.FixedShapeTensorArray.from_numpy_ndarray(grid.transpose(0, 2, 1)),
        "pairs": pa.array([None, *pairs[1:]], pa.list_(pa.list_(pa.float32(), 2))),
        "events": [[{"at": i, "pair": {"p": p}} for i, p in row] for row in pairs],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=5)
    exprs = [
        tl.tensor("flat", (2, 3)),
        tl.tensor("nested", (2, 3)),
        tl.tensor(pl.col("vector", "own", "pairs", "events")),
        tl.stack("id", tl.tensor("flat", 6), tl.tensor("vector"), dtype=pl.Float32).alias("x"),
    ]
    first, second = grid.copy(), grid.copy()
    first[5] = second[7] = second[2, 1] = first[1, 1, 1] = NAN
    dense = np.array([[NAN] * 3, [8, 0, 9], [1, 2, 3], [0, 0, 0]] * 3)
    x = np.column_stack([np.arange(12), first.reshape(12, 6), dense])
    arrays = {"id": np.arange(12), "flat": first, "nested": second, "vector": dense, "x": x}
    arrays["own"] = grid.transpose(0, 2, 1).copy()
    expected = values({name: torch.from_numpy(array) for name, array in arrays.items()})
    for row, own in zip(expected, pairs, strict=True):
        row["pairs"] = own
        row["events"] = {"at": [i for i, _ in own], "pair": {"p": [p for _, p in own]}}
    found = rows_by_route(tl.scan_parquet(tmp_path / "t.parquet"), exprs, tmp_path)
    assert found == dict.fromkeys(found, expected)


GRID = [[1, 2, 3], [4, 5, 6]]


def tensors(shape, permutation=None):
    kind = pa.fixed_shape_tensor(pa.int64(), shape, permutation=permutation)
    return pa.table({"a": kind.wrap_array(pa.array([range(1, 7)], kind.storage_type))})


def test_a_recorded_shape_outlasts_a_cache_and_a_rename(tmp_path):
    name = "datasets.features.features.Array2DExtensionType"
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": '[[null, 3], "int64"]'}
    field = pa.field("a", pa.array([GRID]).type, metadata=metadata)
    cached = tl.from_arrow(pa.table({"a": [GRID]}, pa.schema([field]))).cache(tmp_path)
    column = tl.open_cache(cached.cache_path).rename({"a": "b"}).select(tl.tensor("b"))[:]["b"]
    assert (column.values.shape, column.tolist()) == ((2, 3), [GRID])


def test_datasets_that_record_two_shapes_need_one_given():
    both = tl.concat(tl.from_arrow(tensors(shape)) for shape in [(2, 3), (3, 2)])
    assert both.select(tl.tensor("a", (2, 3)))[:]["a"].tolist() == [GRID, GRID]
    with pytest.raises(SchemaError, match="one shape in some"):
        both.select(tl.tensor("a"))


def test_a_permutation_is_applied_once():
    arrow = tensors((2, 3), [1, 0])
    frame = pl.from_arrow(arrow)
    for table in tl.from_polars(frame), tl.from_dict({"a": arrow["a"]}):
        assert table.cache().select(tl.tensor("a"))[0]["a"].T.tolist() == GRID
    assert tl.from_polars(frame).cache().to_polars().rows() == frame.rows()


@examples(20)
@given(st.data())
def test_lists_and_arrays_of_any_nesting_agree_with_numpy(data):
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    numbers = np.arange(6 * np.prod(shape), dtype="f4").reshape(6, *shape)
    stored = data.draw(st.sampled_from([shape, [int(np.prod(shape))], [1, *shape]]))
    dtype = pa.float32()
    for size in reversed(stored):
        dtype = pa.list_(dtype, size) if data.draw(st.booleans()) else pa.list_(dtype)
    lists = numbers.reshape(6, *stored).tolist()
    for row in data.draw(st.sets(st.integers(0, 5))):
        lists[row], numbers[row] = None, NAN
    frame, expr = pl.DataFrame({"a": pa.array(lists, dtype)})[1:], tl.tensor("a", shape)
    expected = without_nan(numbers[1:].tolist())
    assert values(tl.from_polars(frame).select(expr)[:]["a"]) == expected
    assert values(tl.from_polars(frame.select(expr))[:]["a"]) == expected


@pytest.mark.parametrize(
    ("lists", "shape", "message"),
    [
        ([[1, 2], [1, 2, 3], [1]], 2, r"a row of length 3, but the shape \(2,\) needs 2"),
        ([[1, 2], []], 2, "a row of length 0"),
        ([[1, 2, 3]], (2, 2), r"a row of 3 numbers, but the shape \(2, 2\) needs 4"),
        ([[[1], [2, 3, 4]]], (2, 2), "an inner list of length 1"),
        ([[[1, 2], [3, 4], [5, 6]]], (2, 3), "a row of length 3"),
        ([SPARSE, SPARSE | {"size": 4}], None, "a vector of length 4, but 3"),
        ([DENSE], 2, "a vector of length 3, but 2"),
        ([SPARSE | {"indices": [0, 3]}], None, "a row that is not a Spark ML vector"),
        ([SPARSE | {"indices": [0]}], None, "a row that is not a Spark ML vector"),
        ([DENSE | {"type": 2}], None, "a row that is not a Spark ML vector"),
    ],
)
def test_a_row_that_does_not_fit_names_its_file_and_column(tmp_path, lists, shape, message):
    pq.write_table(pa.table({"a": lists}), tmp_path / "t.parquet")
    table = tl.scan_parquet(tmp_path / "t.parquet").select(x=tl.tensor("a", shape))
    with pytest.raises(StepError, match=f"t.parquet.*column 'a' has {message}"):
        table[:]


@pytest.mark.parametrize(
    ("column", "expr", "message"),
    [
        (["text"], tl.tensor("a"), "cannot make tensors of column 'a'"),
        ([[{"n": 1, "s": "text"}]], tl.tensor("a"), "pick the numeric fields"),
        ([[[1]]], tl.tensor("a"), r"Pass shape=.*pl.List\(pl.Array\(pl.Int64, d\)\)"),
        ([["text"]], tl.tensor("a", 1), "only to lists or arrays of numbers"),
        (np.zeros((1, 3)), tl.tensor("a", (2, 2)), "has 3 numbers in a row.*needs 4"),
        ([[1]], tl.tensor("a", 2**31), "too large"),
        (pl.Series([[]], dtype=pl.Array(pl.Int8, 0)), tl.stack("a"), "only empty arrays"),
        ([[1]], tl.stack("a"), r"write tl.tensor\('a', n\)"),
        ([DENSE], tl.stack("a"), r"Write tl.tensor\('a'\)"),
        ([[1]], tl.stack(tl.tensor("a", 1), pl.lit(0.5)), "mixes 'a'"),
        ([{"v": DENSE}], tl.tensor(pl.col("a").struct["v"]), "Pass the size"),
    ],
)
def test_a_type_that_does_not_suit_fails_at_once(column, expr, message):
    with pytest.raises(SchemaError, match=message):
        table_of(a=column).select(expr)


@pytest.mark.parametrize("shape", [0, -1, (), (2, None), 2.0, True, "2"])
def test_a_shape_is_positive_integers(shape):
    with pytest.raises(ValueError, match="shape"):
        tl.tensor("a", shape)


def test_integer_nulls_are_refused_as_in_any_array():
    table = table_of(a=[[1, 2], None])
    for expr in (tl.tensor("a", 2), tl.stack(tl.tensor("a", 2), pl.lit(1, pl.Int64))):
        with pytest.raises(NullValueError, match="'a'"):
            table.select(expr)[:]
    filled = tl.tensor(pl.col("a").fill_null([0, 0]), 2)
    assert table.select(filled)[:]["a"].tolist() == [[1, 2], [0, 0]]


def test_it_takes_expressions_that_look_across_rows_or_drop_some():
    table = table_of(a=[[1, 2], [3, 4]])
    assert table.select(tl.tensor(pl.col("a").reverse(), 2))[:]["a"].tolist() == [[3, 4], [1, 2]]
    assert table.select(tl.tensor(pl.col("a").head(1), 2))[:]["a"].tolist() == [[1, 2]]


def test_it_undoes_arrow_and_leaves_tensors_alone():
    table = table_of(n=[1], items=[[1.5]], pair=np.ones((1, 2)), user=[{"age": 3}])
    expected = values(table[:])
    assert values(table.select(tl.tensor(pl.all()))[:]) == expected
    assert values(table.select(tl.tensor(tl.arrow(pl.all())))[:]) == expected
    assert values(table.select(tl.arrow(pl.all())).select(tl.tensor(pl.all()))[:]) == expected
    kept = table.select(tl.arrow(tl.tensor("items", 1)))[:]["items"]
    assert kept.equals(pa.array([[1.5]], pa.list_(pa.float64(), 1)))


def test_a_vector_takes_its_size_from_the_rows_that_reach_it():
    table = table_of(id=[0, 1], v=[SPARSE | {"size": 5}, DENSE])
    expr = tl.tensor("v")  # one object, so that a remembered plan would show
    shapes = [table.filter(pl.col("id") == i).select(expr)[:]["v"].shape for i in range(3)]
    assert shapes == [(1, 5), (1, 3), (0, 5)]


def test_a_stack_names_each_position_and_checks_casts():
    table = table_of(a=[1], b=[2], e=np.array([[3, 300]]), grid=np.array([[[5], [6]]]))
    table = table.with_columns(pair=tl.stack("a", "b"))
    stacked = table.select(x=tl.stack("e", "pair", "grid", tl.stack("b", "a")))
    assert stacked[:]["x"].tolist() == [[3, 300, 1, 2, 5, 6, 2, 1]]
    assert stacked.stacks["x"] == ["e[0]", "e[1]", "a", "b", "grid[0, 0]", "grid[1, 0]", "b", "a"]
    assert table.select(tl.tensor("pair", (2, 1)))[:]["pair"].tolist() == [[[1], [2]]]
    with pytest.raises(StepError, match="'e' does not fit Int8"):
        table.select(tl.stack("a", "e", dtype=torch.int8))[:]


def test_a_stack_inside_a_stack_or_tensor_casts_arrays_and_keeps_what_is_beside_a_null(tmp_path):
    table = table_of(n=[1, 2], e=pl.Series([[[3], [4]], None], dtype=pl.Array(pl.Int8, (2, 1))))
    inner = tl.stack("e", "n", dtype=pl.Float32)
    made = table.select(x=tl.stack(inner, "n", dtype=pl.Float64), y=tl.tensor(inner, (1, 3)))
    assert made.stacks == {"x": ["e[0]", "e[1]", "n", "n"]}
    assert values(made.cache(tmp_path)[:]) == [
        {"x": [3, 4, 1, 1], "y": [[3, 4, 1]]},
        {"x": ["nan", "nan", 2, 2], "y": [["nan", "nan", 2]]},
    ]


def test_concat_refuses_a_column_that_only_some_deliver_as_tensors():
    table = table_of(a=[[{"n": 1}]])
    with pytest.raises(SchemaError, match="as tensors by only one"):
        tl.concat([table, table.select(tl.tensor("a"))])


def test_each_shape_has_its_own_cache(tmp_path):
    table = table_of(a=[[1, 2]])
    for shape in [(2,), (1, 2), (2, 1)]:
        assert table.select(tl.tensor("a", shape)).cache(tmp_path)[:]["a"].shape == (1, *shape)


def test_metadata_is_written_into_cache_keys_as_it_always_was():
    assert repr(ColumnMetadata(True)) == "ColumnMetadata(arrow=True, stacked=(), pandas_index=None)"
