import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import polars as pl
import polars.selectors as cs
import pytest
import torch

import tabload as tl
from tabload.cache.fingerprint.walker import fingerprint
from tabload.errors import SchemaError, StateError
from tabload.features import (
    Features,
    HashBuckets,
    Labels,
    QuantileBuckets,
    QuantileNormal,
    Standardize,
    Vocabulary,
)

V1 = Path(__file__).parents[1] / "fixtures" / "features-v1" / "features.json"
KINDS = V1.parents[1] / "features-v1-labels-normal" / "features.json"
TRAIN = pl.DataFrame(
    {
        "x": [1.0, 5.0, 1.0, 5.0],
        "y": [10, 20, 30, 40],
        "*": ["b", "é", "é", "a"],
        "^ids$": pl.Series([[2**64 - 1], [], [2**53 + 1], None], dtype=pl.List(pl.UInt64)),
        "id": [2**53 + 1, 0, None, 0],
        "user": ["", "a", "été", None],
    }
)


def fitted(data=TRAIN):
    return Features.fit(
        data,
        scale=Standardize("x", fill=0),
        cuts=QuantileBuckets("y", buckets=2),
        words=Vocabulary("*", max_size=2),
        ids=Vocabulary("^ids$", "id", shared=True),
        hashed=HashBuckets("user", cardinality=1000),
    )


EXPECTED = {
    "x": [-1, 1, -1, 1],
    "y": [0, 0, 1, 1],
    "*": [2, 3, 3, 4],
    "^ids$": [[5], [], [4], None],
    "id": [4, 3, 1, 3],
    "user": [572, 74, 757, 1],
}


def test_version_1_is_read_and_written_as_ever(tmp_path):
    assert TRAIN.select(Features.load(V1).exprs()).to_dict(as_series=False) == EXPECTED
    fitted().save(tmp_path / "new" / "f.json")
    written = json.loads((tmp_path / "new" / "f.json").read_text())
    for described in written["features"].values():
        del described["fitted_on"]
        for state in described["states"]:
            state.pop("counts", None)
    assert written == json.loads(V1.read_text())
    Features.load(V1).save(tmp_path / "again.json")
    again = TRAIN.select(Features.load(tmp_path / "again.json").exprs())
    assert again.to_dict(as_series=False) == EXPECTED


def newer_kinds():
    return Features.fit(TRAIN, y=Labels("*"), x=QuantileNormal("y", fill=0))


def test_labels_and_quantiles_are_read_and_written_as_ever():
    request = pl.DataFrame({"*": ["é", "a"], "y": [25, None]})
    assert request.select(Features.load(KINDS).exprs()).rows() == [(2, pytest.approx(0)), (0, 0)]
    states = newer_kinds().state_dict(), json.loads(KINDS.read_text())
    for described in (feature for state in states for feature in state["features"].values()):
        del described["fitted_on"]
    assert states[0] == states[1]


@pytest.mark.parametrize("make", [fitted, newer_kinds])
def test_a_state_dict_is_plain_data_that_survives_a_checkpoint(make, tmp_path):
    features = make()
    state = features.state_dict()
    features.save(tmp_path / "f.json")
    torch.save(state, tmp_path / "f.pt")
    loaded = torch.load(tmp_path / "f.pt", weights_only=True)
    restored = Features.from_state_dict(loaded)
    assert state == loaded == restored.state_dict() == json.loads((tmp_path / "f.json").read_text())
    assert TRAIN.select(restored.exprs()).equals(TRAIN.select(features.exprs()))
    assert fingerprint(restored.exprs()) == fingerprint(features.exprs())


def test_a_state_dict_shares_nothing_with_its_features():
    def empty(node):
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                empty(child)
            node.clear()

    features = Features.fit(TRAIN, f=Standardize(cs.float() * 2))
    before = json.dumps(state := features.state_dict())
    restored = Features.from_state_dict(state)
    empty(state)
    assert json.dumps(features.state_dict()) == json.dumps(restored.state_dict()) == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format"', '"model"', "not a whole checkpoint"),
        ('["a", "b"', '["b", "a"', "damaged in feature 'y'"),
        ("[10.0,", "[99.0,", "damaged in feature 'x'"),
        ('"labels"', '"later"', "If a newer tabload"),
    ],
)
def test_a_bad_state_is_refused(old, new, message):
    with pytest.raises(StateError, match=message):
        Features.from_state_dict(json.loads(KINDS.read_text().replace(old, new)))


@pytest.mark.parametrize("listed", [list, tuple, iter, pd.Index, lambda n: dict.fromkeys(n).keys()])
def test_inputs_may_be_listed(listed):
    features = Features.fit(TRAIN, f=Standardize(listed(["y", "x"]), [cs.by_name("id")]))
    assert features["f"].columns == ["y", "x", "id"]
    assert TRAIN.select(features["f"].exprs(listed(["x"]))).columns == ["x"]
    assert features["f"].exprs([]) == []


def test_expressions_are_row_wise_and_pickle():
    exprs = pickle.loads(pickle.dumps(fitted().exprs()))
    assert all(expr.meta.is_row_separable(schema=TRAIN.schema) for expr in exprs)
    assert all(expr.meta.is_length_preserving(schema=TRAIN.schema) for expr in exprs)
    for engine in ("in-memory", "streaming"):
        got = TRAIN.lazy().select(exprs).collect(engine=engine)
        assert got.to_dict(as_series=False) == EXPECTED


@pytest.mark.parametrize("lenient", [False, True])
def test_keys_follow_what_was_learned(lenient, tmp_path):
    def keys(features):
        return [fingerprint(feature.exprs(), lenient=lenient) for feature in features.values()]

    features = fitted()
    before = keys(features)
    TRAIN.select(features.exprs())
    features.save(tmp_path / "f.json")
    assert before == keys(features) == keys(Features.load(tmp_path / "f.json"))
    with pytest.warns(UserWarning, match="one bucket"):
        changed = [a != b for a, b in zip(before, keys(fitted(TRAIN[:1])), strict=True)]
    assert changed == [True, True, True, True, False]


def test_a_versioned_cache_does_not_outlive_a_new_fit(tmp_path):
    dataset = tl.from_polars(TRAIN)
    for rows in (TRAIN, TRAIN[:1]):
        feature = Features.fit(rows, f=Standardize(pl.col("^[xy]$") * 2))["f"]
        exprs = feature.exprs() + feature.exprs(cs.by_name("x") * 2, pl.nth(1) * 2)
        exprs += HashBuckets("user", cardinality=1000, seed=len(rows)).exprs()
        for expr in exprs:
            cached = dataset.select(expr).cache(tmp_path, version=1)
            assert cached.to_polars().equals(TRAIN.select(expr))


def test_another_process_gets_the_same_codes_and_key():
    script = (
        "import pickle, sys; from tabload.cache.fingerprint.walker import fingerprint\n"
        "frame, exprs = pickle.load(sys.stdin.buffer)\n"
        "pickle.dump((frame.select(exprs), fingerprint(exprs)), sys.stdout.buffer)"
    )
    exprs = fitted().exprs()
    reply = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps((TRAIN, exprs))
    )
    frame, key = pickle.loads(reply)
    assert (frame.to_dict(as_series=False), key) == (EXPECTED, fingerprint(exprs))


def test_expressions_are_not_saved_and_must_be_given_again(tmp_path):
    doubled = pl.col("^[xy]$") * 2
    Features.fit(TRAIN, f=Standardize(doubled)).save(tmp_path / "f.json")
    feature = Features.load(tmp_path / "f.json")["f"]
    assert feature.means == {"x": 6, "y": 50}
    with pytest.raises(StateError, match=r"\.exprs\(\*inputs\)"):
        feature.exprs()
    assert TRAIN.select(feature.exprs(doubled))["x"].to_list() == [-1, 1, -1, 1]
    for unknown in ("id", cs.numeric()):
        with pytest.raises(SchemaError, match="not fitted on a column 'id'"):
            TRAIN.select(feature.exprs(unknown))


def test_columns_keep_their_own_transform_when_polars_shares_subexpressions():
    frame = pl.DataFrame({"a": ["X", "Y", "Y"], "b": ["X", "X", "Y"]})
    lower = cs.string().str.to_lowercase()
    (expr,) = Features.fit(frame, f=Vocabulary(lower)).exprs()
    query = frame.lazy().select(expr, expr.name.suffix("2"), lower.name.suffix("3"))
    for engine in ("in-memory", "streaming"):
        assert query.collect(engine=engine).row(0) == (4, 3, 4, 3, "x", "x")


def test_a_selector_keeps_to_the_columns_that_it_matched():
    features = Features.fit(TRAIN, f=Standardize(cs.float()))
    assert TRAIN.with_columns(z=1.0).select(features.exprs()).columns == ["x"]


def test_an_empty_table_fits_and_saves(tmp_path):
    with pytest.warns(UserWarning, match="one bucket"):
        fitted(TRAIN.clear()).save(tmp_path / "f.json")
    got = TRAIN.select(Features.load(tmp_path / "f.json").exprs())
    assert got.row(0) == (1.0, 0, 2, [2], 2, EXPECTED["user"][0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}}}", "", "not valid JSON"),
        ("tabload.features", "other", "not written by"),
        ('"version": 1', '"version": 2', "Upgrade tabload"),
        ('"scale": 2.0', '"scale": 0', "damaged in feature 'scale'"),
        ("[25.0]", "[25.0, 1.0]", "damaged in feature 'cuts'"),
        ('"a"]', '"a", "a"]', "damaged in feature 'words'"),
        ('"a"]', '"a", 1]', "damaged in feature 'words'"),
        ('"a"]', '"a"], "counts": [1]', "damaged in feature 'words'"),
        ('"a"]', '"a"], "counts": [1, -1]', "damaged in feature 'words'"),
        ('"a"]', '"a"], "counts": [1, 0.5]', "damaged in feature 'words'"),
        ('"a"]', '"a"], "counts": [1, 1], "given": 3', "damaged in feature 'words'"),
        ("hash_buckets", "eval", "damaged in feature 'hashed'"),
    ],
)
def test_bad_files_are_named(old, new, message, tmp_path):
    assert old in V1.read_text()
    (tmp_path / "f.json").write_text(V1.read_text().replace(old, new))
    with pytest.raises(StateError, match=rf"f\.json .*{message}"):
        Features.load(tmp_path / "f.json")


def test_a_url_is_not_taken_for_a_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (fitted().save, Features.load):
        with pytest.raises(ValueError, match="Pass the URL as a string"):
            call(Path("gs://bucket/f.json"))
    assert not list(tmp_path.iterdir())


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "f.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fitted().save(tmp_path / "f.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Standardize(), TypeError, "needs a column"),
        (lambda: Standardize([]), TypeError, "needs a column"),
        (lambda: Standardize({"x", "y"}), TypeError, "no order"),
        (lambda: Standardize("x", 0), TypeError, "by keyword"),
        (lambda: Standardize(pd.RangeIndex(2)), TypeError, "as a string: '0'"),
        (lambda: Labels(TRAIN["user"]), TypeError, "not a polars Series"),
        (lambda: Features.fit(pd.DataFrame()), TypeError, "tl.from_pandas"),
        (lambda: fitted().extend(pd.DataFrame()), TypeError, "tl.from_pandas"),
        (lambda: Standardize("x").exprs(), StateError, "not fitted"),
        (lambda: QuantileBuckets("x", buckets=1), ValueError, "at least 2"),
        (lambda: Vocabulary("x", min_count=0.5), TypeError, "integer"),
        (lambda: Features.fit(TRAIN.lazy()), TypeError, "from_polars"),
        (lambda: Features.fit(TRAIN, f=Standardize("nope")), SchemaError, "nope"),
        (
            lambda: Features.fit(tl.from_polars(TRAIN), f=Standardize(pl.col("x", "nope"))),
            SchemaError,
            "in 'f'.*nope.*The columns are 'x', 'y'",
        ),
        (lambda: Features.fit(TRAIN, f=Standardize(cs.date())), SchemaError, "matches none"),
        (lambda: Features.fit(TRAIN, f=Standardize("x", "x")), SchemaError, "several inputs"),
        (
            lambda: Features.fit(TRAIN, f=Standardize("y"), g=Vocabulary("y")).exprs(),
            SchemaError,
            "several features",
        ),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_loading_a_checkpoint_as_a_file_names_from_state_dict(tmp_path):
    torch.save(fitted().state_dict(), tmp_path / "model.pt")
    with pytest.raises(StateError, match="from_state_dict"):
        Features.load(tmp_path / "model.pt")
