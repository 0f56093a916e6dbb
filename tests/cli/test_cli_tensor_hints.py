import pyarrow as pa
import pyarrow.parquet as pq


def test_inspect_suggests_tensor_where_it_would_help(cli, tmp_path):
    columns = {
        "embedding": [[1.0, 2.0], None, [3.0, 4.0]],
        "grid": [[[1], [2]]] * 3,
        "vector": [{"type": 1, "size": None, "indices": None, "values": [1.0]}] * 3,
        "events": [[{"at": 1}], [], []],
        "*": [[1]] * 3,
        "ids": [[1, 2], [3, 4], None],  # an integer tensor could not hold the last
        "clicks": [[1], [1], [1, 2]],
        "words": [["a"]] * 3,
        "empty": pa.array([[]] * 3, pa.list_(pa.int8())),
        "number": [1, 2, 3],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=2)
    found = cli("inspect", tmp_path, "--json").json["columns"]
    assert [column["suggestion"]["call"] for column in found if column["suggestion"]] == [
        "tl.tensor('embedding', 2)",
        "tl.tensor('grid', (2, 1))",
        "tl.tensor('vector')",
        "tl.tensor('events')",
        "tl.tensor(pl.selectors.by_name('*'), 1)",
    ]
    out = cli("inspect", tmp_path).out
    assert "Use tl.tensor('embedding', 2) to get torch.float64 [B, 2]." in out
    assert "Use tl.tensor('events') to get {at: Ragged of torch.int64}." in out
