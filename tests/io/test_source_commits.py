"""Files that a commit log does not count, and data behind names that a search passes over."""

import json
from collections import Counter
from urllib.parse import quote

import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs
from source_checks import write

import tabload as tl
from tabload.errors import SourceError


def fill(folder, *names):
    """One row in each file, holding the file's place in `names`."""
    return [write(folder / name, {"n": [i]}) for i, name in enumerate(names)]


def note(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))


def numbers(source, **options):
    return tl.scan_parquet(source, **options).to_polars()["n"].to_list()


class CountingStore(MemoryFileSystem):
    cachable = False

    def __init__(self, folder):
        super().__init__()
        self.store, self.pseudo_dirs, self.calls = {}, [""], Counter()
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.pipe_file(str(path), path.read_bytes())

    def __getattribute__(self, name):
        if name in ("ls", "info", "cat_file"):
            self.calls[name] += 1
        return super().__getattribute__(name)


def databricks(root):
    jobs = [(1, "a"), (2, "a"), (2, "b"), (3, "a"), (4, "a"), (5, "a")]
    files = fill(root / "k=1", *(f"part-0-tid-{job}-{task}-c000.parquet" for job, task in jobs))
    for job in (1, 2, 3, 4):  # the fifth job's markers were vacuumed
        note(root / f"k=1/_started_{job}")
    note(root / "k=1/_committed_1", {"added": [files[0].name], "removed": []})
    note(root / "k=1/_committed_2", {"added": [files[1].name], "removed": [files[0].name]})
    note(root / "k=1/_committed_4")
    return files, [1, 5]


def spark_sink(root):
    files = fill(root / "k=1", *(f"part {i}.parquet" for i in range(4)))
    entries = [{"path": f"s3://moved/k=1/{quote(f.name)}", "action": "add"} for f in files]
    note(root / "_spark_metadata/8", "v1", entries[1])  # left out of the compacted batch
    note(root / "_spark_metadata/9.compact", "v1", entries[0])
    note(root / "_spark_metadata/10", "v1", entries[3])
    note(root / "_spark_metadata/.11.tmp", "v1", entries[2])
    return files, [0, 3]


def hudi(root):
    names = ["a-0_0-1-1_100", "a-0_0-1-1_200", "a-0_0-1-1_400", "b-0_0-1-1_100", "c-0_0-1-1_300"]
    files = fill(root / "2024/01", *(f"{name}.parquet" for name in [*names, "d-0_0-1-1_100"]))
    note(root / ".hoodie/200.commit")  # the commit at 100 is archived
    note(root / ".hoodie/300.replacecommit", {"partitionToReplaceFileIds": {"2024/01": ["b-0"]}})
    note(root / ".hoodie/400.inflight")
    return files, [1, 4, 5]


def delta(root, checkpoint=("1.checkpoint.parquet",)):
    files = fill(root / "k=a%20b", *(f"{i}.parquet" for i in range(5)))
    adds = [{"path": quote(f"k=a%20b/{file.name}", "/=")} for file in files]
    log = root / "_delta_log"
    note(log / f"{2:020}.json", {"add": adds[3]}, {"remove": adds[1]})
    for i, name in enumerate(checkpoint):
        write(log / ("0" * 19 + name), {"add": [None, *adds[:2][i :: len(checkpoint)]]})
    return files, [0, 3]


@pytest.mark.parametrize("store", ["disk", "fsspec", "pyarrow"])
@pytest.mark.parametrize("table", [databricks, spark_sink, hudi, delta])
def test_a_list_is_read_as_given_and_warns_of_each_dead_file(tmp_path, table, store):
    files, live = table(tmp_path)
    filesystem = None if store == "disk" else CountingStore(tmp_path)
    if store == "pyarrow":
        filesystem = fs._MockFileSystem()
        for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
            filesystem.create_dir(str(path.parent)[1:])
            with filesystem.open_output_stream(str(path)[1:]) as sink:
                sink.write(path.read_bytes())
        files = [path.relative_to("/") for path in files]
    assert numbers([files[i] for i in live], filesystem=filesystem) == live
    for dead in set(range(len(files))) - set(live):
        with pytest.warns(UserWarning, match=files[dead].name):
            assert numbers([files[live[0]], files[dead]], filesystem=filesystem) == [live[0], dead]


@pytest.mark.parametrize(
    ("table", "below"),
    [
        *((t, below) for t in (databricks, spark_sink) for below in ("", "k=1", "*/*.parquet")),
        (hudi, "2024"),
        (hudi, "2024/01/*.parquet"),
    ],
)
def test_a_search_leaves_dead_files_out(tmp_path, table, below):
    _, live = table(tmp_path)
    for filesystem in (None, CountingStore(tmp_path)):
        with pytest.warns(UserWarning, match="left out"):
            assert numbers(tmp_path / below, filesystem=filesystem) == live


def test_nothing_committed(tmp_path):
    fill(tmp_path, "part-0-tid-1-a.parquet")
    note(tmp_path / "_started_1")
    with pytest.raises(SourceError, match="uncommitted"):
        numbers(tmp_path)


def test_delta_checkpoints_in_parts_and_sidecars(tmp_path):
    parts = [f"1.checkpoint.{i:010}.{2:010}.parquet" for i in (1, 2)]
    files, live = delta(tmp_path / "parts", parts)
    write(tmp_path / f"parts/_delta_log/{2:020}.checkpoint.{1:010}.{2:010}.parquet", {"x": [1]})
    assert numbers([files[i] for i in live]) == live

    files, live = delta(tmp_path / "sidecars", ())
    log = tmp_path / "sidecars/_delta_log"
    note(log / f"{1:020}.checkpoint.ab-12.json", {"sidecar": {"path": "s.parquet"}})
    write(log / "_sidecars/s.parquet", {"add": [{"path": files[0].as_uri()}]})
    assert numbers([files[i] for i in live]) == live


@pytest.mark.parametrize("checkpointed", [False, True])
def test_delta_deletion_vectors(tmp_path, checkpointed):
    files = fill(tmp_path, "ab/0.parquet", "ab/1.parquet")
    adds = [{"path": f"ab/{i}.parquet"} for i in range(2)]
    adds[1]["deletionVector"] = {"storageType": "u", "cardinality": 1}
    log = tmp_path / "_delta_log"
    if checkpointed:
        write(log / f"{0:020}.checkpoint.parquet", {"add": adds})
    else:
        note(log / f"{0:020}.json", *({"add": add} for add in adds), {"remove": adds[1]})
    assert numbers(files[0]) == [0]
    for source in (files, files[1], tmp_path / "ab"):
        with pytest.warns(UserWarning, match=r"1\.parquet has rows that a Delta deletion vector"):
            numbers(source)


def test_hudi_1_and_its_log_files(tmp_path):
    files = fill(tmp_path / "p", *(f"{group}-0_0-1-1_100.parquet" for group in "abc"))
    note(tmp_path / ".hoodie/timeline/100_101.deltacommit")
    note(tmp_path / ".hoodie/timeline/300_301.replacecommit", "Obj\x01 c-0")
    note(tmp_path / "p/.b-0_200.log.1_0-1-1")
    assert numbers(files[0]) == [0]
    with pytest.warns(UserWarning, match="b-0.*log files.*c-0.*replaced"):
        numbers(files)


def test_a_log_that_cannot_be_read(tmp_path):
    files = fill(tmp_path, "a.parquet")
    note(tmp_path / f"_delta_log/{0:020}.json", "{")
    with pytest.warns(UserWarning, match="cannot read the Delta commit log"):
        assert numbers(files) == [0]


def test_looking_for_logs_costs_the_same_for_any_number_of_partitions(tmp_path):
    files = fill(tmp_path, *(f"t/day={i}/hour=0/part-0.parquet" for i in range(30)))

    def requests(count):
        store = CountingStore(tmp_path)
        len(tl.scan_parquet(files[:count], filesystem=store))
        return store.calls.total()

    # Each further file costs its version and its footer.
    assert requests(30) - requests(10) == 2 * 20


def test_data_that_is_named_like_a_note_is_read(tmp_path):
    fill(tmp_path, "events.log", "license.parquet", "manifest", "notice.pq", "x.parquet")
    note(tmp_path / "README.txt", "PAR1 is how these files start")
    assert numbers(tmp_path) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["_b.parquet", ".b.parquet", "_part-0", "_2023/k=1/b.parquet"])
def test_hidden_data_is_reported(tmp_path, name):
    files = fill(tmp_path, "a.parquet", name, "._a.parquet", "_temporary/0/a.parquet")
    with pytest.warns(UserWarning, match=f"{name}: this data is not read"):
        assert numbers(tmp_path) == [0]
    assert numbers(files[:2]) == [0, 1]


def test_hugging_faces_cached_results_are_not_rows(tmp_path):
    table = pa.table({"n": [1]})
    for name in ("data-00000-of-00001.arrow", "cache-0123456789abcdef.arrow"):
        with pa.ipc.new_stream(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    note(tmp_path / "dataset_info.json", {})
    with pytest.warns(UserWarning, match="Hugging Face"):
        assert len(tl.scan_ipc(tmp_path)) == 1
