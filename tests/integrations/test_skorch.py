"""skorch, by the manual's recipe, against a plain torch loop over the same rows."""

import copy

import numpy as np
import polars as pl
import pytest
import torch
from recipes import run_block
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold

import tabload as tl

ROWS, HELD = 70, 23
X = np.random.default_rng(0).normal(size=(ROWS + HELD, 2)).astype(np.float32)
Y = (X.sum(1) > 0).astype(np.int64)
TABLE = tl.from_polars(pl.DataFrame({"x": X, "labels": Y, "id": range(len(Y))}))
TRAIN, VALID = TABLE.filter(pl.col("id") < ROWS), TABLE.filter(pl.col("id") >= ROWS)


@pytest.fixture
def net():
    """The recipe's net, unfitted and with smaller batches."""
    return clone(run_block("skorch.Neural", train=TRAIN, valid=VALID)["net"]).set_params(
        batch_size=16
    )


def record(net):
    """Returns the list to which each batch's row numbers go, by `training`."""
    from skorch.callbacks import Callback

    seen, rows = {True: [], False: []}, {tuple(x): row for row, x in enumerate(X.tolist())}

    class Record(Callback):
        def on_batch_begin(self, net, batch, training):
            seen[training].append([rows[tuple(x)] for x in batch[0].tolist()])

    net.set_params(callbacks=[Record()])
    return seen


def epochs(batches):
    return [np.concatenate(batches[i : i + 5]).tolist() for i in range(0, len(batches), 5)]


@pytest.mark.parametrize("shuffle", [True, "window"])
def test_it_trains_and_predicts_as_a_plain_loop_does(net, shuffle):
    seen, model = record(net), copy.deepcopy(net.module)
    net.set_params(iterator_train__shuffle=shuffle).fit(TRAIN, y=None).partial_fit(TRAIN)

    assert [len(rows) for rows in seen[True]] == [16, 16, 16, 16, 6] * 6
    assert [sorted(rows) for rows in epochs(seen[True])] == [[*range(ROWS)]] * 6
    assert len(set(map(tuple, epochs(seen[True])))) == 6
    assert np.concatenate(seen[False]).tolist() == [*range(ROWS, ROWS + HELD)] * 6

    x, y, optimizer = torch.tensor(X), torch.tensor(Y), torch.optim.SGD(model.parameters(), net.lr)
    for rows in seen[True]:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    logits = model(x).detach()
    np.testing.assert_allclose(net.predict_proba(TABLE), logits.softmax(1), atol=1e-6)
    assert net.predict(TABLE.select("x")).tolist() == logits.argmax(1).tolist()
    loss = torch.nn.functional.cross_entropy(logits[ROWS:], y[ROWS:])
    assert net.history[-1, "valid_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert net.history[-1, "valid_acc"] == (logits.argmax(1) == y)[ROWS:].numpy().mean()


def test_its_own_split_reads_the_table_by_the_batch(net, monkeypatch):
    from skorch.dataset import ValidSplit

    monkeypatch.delattr(tl.TableDataset, "__getitem__")
    seen = record(net)
    net.set_params(train_split=ValidSplit(5, stratified=True), max_epochs=1).fit(TABLE, Y)
    train, valid = next(StratifiedKFold(5).split(X, Y))
    assert sorted(np.concatenate(seen[True])) == train.tolist()
    assert np.concatenate(seen[False]).tolist() == valid.tolist()
