"""Hugging Face's Trainer, by the manual's recipe."""

import gc
from pathlib import Path

import polars as pl
import pytest
import torch
import trainer_scenarios as scenarios
from effort import slow
from recipes import run_block
from trainer_scenarios import EPOCHS, RESUMES, Model, arguments, table, table_trainer
from two_ranks import ROWS, Results, flat, torchrun

import tabload as tl


@pytest.fixture(autouse=True)
def transformers(offline_on_one_thread):
    """Imported here, or every one of xdist's workers would pay for it while collecting."""
    gc.disable()
    try:
        import transformers.trainer
    finally:
        gc.freeze()  # each `train` runs a full collection, which would walk the library
        gc.enable()
    return transformers


def assert_exact_resumes(*ranks):
    epochs = [
        flat(flat(rank["whole"]["seen"][5 * epoch : 5 * epoch + 5] for rank in ranks))
        for epoch in range(EPOCHS)
    ]
    assert [sorted(rows) for rows in epochs] == [list(range(ROWS))] * EPOCHS
    assert len(set(map(tuple, epochs))) == EPOCHS
    for rank in ranks:
        for done, resumed in rank["resumed"]:
            assert resumed["seen"] == rank["whole"]["seen"][done:]
            assert resumed["made"] == 5 * EPOCHS - done
            assert resumed["weights"] == ranks[0]["whole"]["weights"]


def assert_each_row_once_in_order(result):
    assert result["predicted"] == result["evaluated"] == list(range(ROWS))
    assert result["labels"] == scenarios.rows()["labels"].to_list()
    guesses, expected = result["guesses"]
    assert guesses == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", RESUMES)
def test_a_resume_is_exact_and_replays_nothing(name, tmp_path):
    assert_exact_resumes(RESUMES[name](tmp_path))


def test_a_checkpoint_from_the_middle_of_a_step_gives_its_batches_again(tmp_path):
    class Preempted(table_trainer()):
        def training_step(self, *args):
            if self.state.global_step == 1:  # what a SIGTERM comes to
                callbacks = self.callback_handler.callbacks
                [manager] = [one.jit_manager for one in callbacks if hasattr(one, "jit_manager")]
                manager.is_checkpoint_requested = True
            return super().training_step(*args)

    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 1}
    first = scenarios.train(Preempted, arguments(tmp_path, enable_jit_checkpoint=True, **options))
    args = arguments(tmp_path, **options)
    rest = scenarios.train(table_trainer(), args, tmp_path / "checkpoint-1")
    assert rest["seen"][:2] == first["seen"][2:]
    assert sorted(flat(first["seen"][:2] + rest["seen"])) == list(range(ROWS))


def test_evaluate_and_predict_give_each_row_once_in_order(tmp_path):
    assert_each_row_once_in_order(scenarios.predicts(tmp_path))


def test_a_resume_on_other_rows_is_refused(tmp_path):
    args = arguments(tmp_path, save_strategy="steps", save_steps=2, max_steps=3)
    table_trainer()(Model(), args, train_dataset=table()).train()
    other = table_trainer()(Model(), args, train_dataset=table().sort("id", descending=True))
    with pytest.raises(tl.errors.StateError, match="other data"):
        other.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


def test_a_resume_without_the_recipe_names_the_method_to_override(tmp_path, transformers):
    class Plain(transformers.Trainer):
        def get_train_dataloader(self):
            return tl.DataLoader(self.train_dataset, 22, shuffle=True)

    args = arguments(tmp_path, save_strategy="steps", save_steps=2, max_steps=3)
    Plain(Model(), args, train_dataset=table()).train()
    checkpoint = str(tmp_path / "checkpoint-2")
    with pytest.raises(TypeError, match=r"reading by the batch.*get_resumed_dataloader"):
        Plain(Model(), args, train_dataset=table()).train(checkpoint)
    items = [
        {name: torch.tensor(value) for name, value in row.items()}
        for row in scenarios.rows().to_dicts()
    ]
    with pytest.warns(UserWarning, match=r"first epoch's order.*get_resumed_dataloader"):
        Plain(Model(), args, train_dataset=items).train(checkpoint)


@pytest.mark.parametrize("removes", [True, False])
def test_a_stock_trainer_is_pointed_to_the_recipe(tmp_path, transformers, removes):
    args = arguments(tmp_path, remove_unused_columns=removes)
    for dataset in table(), torch.utils.data.Subset(table(), range(9)):
        with pytest.raises(TypeError, match=r"list of rows.*TableTrainer"):
            transformers.Trainer(Model(), args, train_dataset=dataset).train()


def test_predicting_from_a_loader_warns_only_on_several_ranks(tmp_path, monkeypatch):
    assert scenarios.predicts_from_a_loader(tmp_path) == {"ids": [*range(ROWS)], "warnings": []}
    monkeypatch.setattr("tabload.ranks.group_size", lambda: 2)
    [message] = scenarios.predicts_from_a_loader(tmp_path)["warnings"]
    assert "repeats or reorders" in message


def test_a_text_model_gets_what_it_would_from_each_row_alone(tmp_path, transformers):
    tokens = [[1 + (row + i) % 19 for i in range(1 + row % 7)] for row in range(12)]
    texts = tl.from_polars(pl.DataFrame({"input_ids": tokens, "labels": [0, 1] * 6}))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    config.initializer_range = 0.5  # so that attending to padding would show
    model, pad = transformers.BertForSequenceClassification(config), run_block("def pad")["pad"]
    args = arguments(tmp_path, per_device_train_batch_size=5, max_steps=3)
    trainer = table_trainer()(model, args, data_collator=pad, train_dataset=texts)
    assert trainer.train().global_step == 3
    logits = torch.from_numpy(trainer.predict(texts).predictions)
    alone = torch.cat([model(torch.tensor([row])).logits for row in tokens])
    torch.testing.assert_close(logits, alone)


@slow
@pytest.mark.timeout(300)
def test_on_two_ranks(tmp_path_factory):
    script = Path(scenarios.__file__)
    results = Results(tmp_path_factory, "trainer", lambda folder: torchrun(script, folder))
    for name in RESUMES:
        assert_exact_resumes(*results[name])
    for result in results["predicts"]:
        assert_each_row_once_in_order(result)
    for result in results["from a loader"]:
        assert result["ids"] == [*range(ROWS)] * 2
        assert any("repeats or reorders" in message for message in result["warnings"])
