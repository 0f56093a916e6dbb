"""Lightning's Trainer and Fabric, on two CPU processes."""

from functools import partial
from pathlib import Path

import pytest
from two_ranks import ORDERS, ROWS, Results, assert_exact, flat, run, torchrun

SCRIPT = Path(__file__).with_name("lightning_scenarios.py")
pytestmark = pytest.mark.timeout(300)
either_shards = pytest.mark.parametrize("who", ["tabload", "framework"])
each_order = pytest.mark.parametrize("order", ORDERS)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    launch = partial(torchrun, SCRIPT, imports=["torchmetrics"])
    return Results(tmp_path_factory, "lightning", launch)


def assert_two_epochs(first, second, differ=True):
    assert len(first) == len(second) == 2
    assert_exact(first[0], second[0])
    assert_exact(first[1], second[1])
    assert (first[0] != first[1]) == differ


@either_shards
@each_order
@pytest.mark.parametrize("made", ["fit", "hook"])
def test_the_trainer_sees_each_row_once_an_epoch(results, made, order, who):
    assert_two_epochs(*results[f"{made} {order} {who}"], differ=order != "plain")


def test_the_trainer_shuffles_a_loader_that_left_it_open(results):
    assert_two_epochs(*results["open"])


def test_the_trainer_divides_a_users_sampler(results):
    first, second = results["own_sampler"]
    assert sorted(flat(first[0] + second[0])) == list(range(40))


def test_the_trainer_respects_shard_false(results):
    assert [flat(epochs[0]) for epochs in results["whole"]] == [list(range(ROWS))] * 2


def test_it_is_loud_when_nobody_shards(results):
    for result in results["undivided"]:
        assert result["warned"] == 1
        assert sorted(flat(result["epochs"][0])) == list(range(ROWS))


@pytest.mark.parametrize("source", ["attributes", "arguments"])
def test_a_rebuilt_loader_keeps_its_options(results, source):
    for result in results[source]:
        assert result["got"] == result["expected"]
        assert min(result["got"][0][1]) >= 1000
        assert result["device"] == "cpu"


def test_a_rebuilt_loader_fetches_by_the_batch_and_streams_its_share(results):
    for result in results["fast_path"]:
        assert len(result["calls"]) == 2 * 6
        assert ROWS // 2 <= result["read"] <= 0.7 * ROWS


def assert_resumed(pair, at):
    for result in pair:
        assert result["at"] == at
        assert result["resumed"]["steps"] == result["whole"]["steps"][at:]
        assert result["resumed"]["weights"] == result["whole"]["weights"]


@either_shards
@pytest.mark.parametrize(
    ("stop", "at"),
    [
        ("mid-epoch", 8),
        ("last batch", 12),
        ("epoch end", 12),
        ("validation", 12),
        ("short epochs", 8),
        ("short epochs, last batch", 8),
    ],
)
def test_a_checkpoint_resumes_exactly(results, stop, at, who):
    assert_resumed(results[f"resume {stop} {who}"], at)


@pytest.mark.parametrize("order", ["window", "weighted"])
def test_other_orders_resume_mid_epoch(results, order):
    assert_resumed(results[f"resume {order}"], 8)


def test_a_run_that_max_steps_stopped_goes_on(results):
    for result in results["resume_after_max_steps"]:
        assert result["parts"] == result["whole"]


def test_an_end_of_epoch_checkpoint_may_go_on_with_new_data(results):
    [first], [second] = results["resume_on_new_data"]
    assert_exact(first, second)


@pytest.mark.parametrize("first_column", ["id", "name", "tags"])
def test_validation_means_are_exact_with_an_inferred_batch_size(results, first_column):
    assert results[f"validate {first_column}"] == [pytest.approx((ROWS - 8) / 2)] * 2


@either_shards
@each_order
def test_predictions_cover_each_row_once_and_know_their_rows(results, order, who):
    first, second = results[f"predict {order} {who}"]
    assert sorted(flat(first["rows"] + second["rows"])) == list(range(ROWS))
    assert [first["indices"], second["indices"]] == [first["rows"], second["rows"]]


def test_unsharded_predictions_are_in_order(results):
    for result in results["predict_unsharded"]:
        assert flat(result["rows"]) == flat(result["indices"]) == list(range(ROWS))


@either_shards
@pytest.mark.parametrize("runner", ["trainer", "fabric"])
def test_ranks_of_one_replica_get_the_same_batches(results, runner, who):
    first, second = results[f"one replica {runner} {who}"]
    assert first == second
    assert sorted(flat(first)) == list(range(ROWS))


def test_every_tensor_of_a_batch_moves(results):
    assert results["moved"] == [["Batch", ["meta"] * 4, 10]] * 2


def test_overfitting_cannot_drop_a_batch_sampler_silently(results):
    assert all("overfit_batches" in message for message in results["overfit"])


@either_shards
@each_order
def test_fabric_sees_each_row_once_an_epoch(results, order, who):
    first, second = results[f"fabric {order} {who}"]
    assert_two_epochs(first["epochs"], second["epochs"], differ=order != "plain")
    assert first["len"] == len(first["epochs"][0])
    assert first["state"] == second["state"]


@either_shards
@pytest.mark.parametrize("through", ["fabric.load", "wrapper", "original"])
def test_fabric_resumes_exactly(results, through, who):
    for result in results[f"fabric resume {through} {who}"]:
        assert [len(epoch) for epoch in result["resumed"]] == [4, 6, 6]
        assert result["resumed"] == result["whole"]
        assert result["epoch 2"] == result["whole"][1]


def test_ddp_spawn_pickles_loaders(tmp_path_factory):
    ranks = Results(tmp_path_factory, "spawn", lambda folder: run(SCRIPT, folder, "spawn"))["spawn"]
    for loader in range(3):
        assert_two_epochs(*([[step[loader] for step in epoch] for epoch in r] for r in ranks))
