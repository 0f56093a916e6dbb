"""Runs of Hugging Face's Trainer, on one rank or on two. See test_trainer.py.

transformers takes seconds to import, so only the process that runs a scenario imports it.
"""

import warnings
from functools import partial

import polars as pl
import torch
import torch.distributed as dist
from recipes import run_block
from two_ranks import ROWS, frame, serve

import tabload as tl

EPOCHS = 3
SHUFFLES = {"uniform": "shuffle=True", "window": 'shuffle="window", window_rows=32'}


class Model(torch.nn.Module):
    """Its dropout makes the weights depend on torch's generator as well as on the batches."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(1, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1)
        )
        self.seen = []

    def forward(self, id, x, labels):
        if self.training:
            self.seen.append(id.tolist())
        guess = self.layers(x[:, None])[:, 0]
        return {"loss": (guess - labels).square().mean(), "id": id, "guess": guess}


def rows():
    return frame().with_columns(labels=pl.col("x") * 2 + pl.col("id").cast(pl.Float32) / 50)


def table():
    return tl.from_polars(rows())


def table_trainer(shuffle="uniform"):
    return run_block("class TableTrainer", [("shuffle=True", SHUFFLES[shuffle])])["TableTrainer"]


def arguments(folder, **options):
    import transformers

    defaults = {
        "per_device_train_batch_size": 22 // (dist.get_world_size() if is_parallel() else 1),
        "per_device_eval_batch_size": 16,
        "num_train_epochs": EPOCHS,
        "learning_rate": 0.05,
        "save_strategy": "no",
        "ddp_backend": "gloo" if is_parallel() else None,
    }
    fixed = {"report_to": "none", "use_cpu": True, "disable_tqdm": True}
    return transformers.TrainingArguments(str(folder), **fixed, **defaults | options)


def is_parallel():
    return dist.is_initialized()


def train(kind, args, checkpoint=None):
    """The batches that the model saw, the number that were made, and the final weights."""
    model, made = Model(), []

    def collate(batch):
        made.append(1)
        return batch

    trainer = kind(model, args, data_collator=collate, train_dataset=table())
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    return {"seen": model.seen, "made": len(made), "weights": weights}


def resumes(shuffle, accumulation, folder):
    """An unbroken run of 5 batches an epoch, and runs resumed from its checkpoints.

    Each comes with the batches done before it: within the first epoch, at its end, and later.
    """
    kind, folder = table_trainer(shuffle), folder / f"{shuffle}-{accumulation}"
    options = {"gradient_accumulation_steps": accumulation}
    whole = train(kind, arguments(folder, save_strategy="steps", save_steps=1, **options))
    if is_parallel():
        dist.barrier()
    steps = {1: {2: 2, 5: 5, 9: 9}, 2: {2: 1, 5: 3, 9: 5}}[accumulation]  # by batches done
    args = arguments(folder / "elsewhere", **options)
    resumed = [[n, train(kind, args, folder / f"checkpoint-{step}")] for n, step in steps.items()]
    return {"whole": whole, "resumed": resumed}


def predicts(folder):
    def ids(prediction):
        return {"ids": prediction.predictions[0].tolist()}

    model = Model().eval()
    trainer = table_trainer()(model, arguments(folder), eval_dataset=table(), compute_metrics=ids)
    prediction, metrics = trainer.predict(table()), trainer.evaluate()
    expected = model(**{name: torch.tensor(rows()[name].to_list()) for name in rows().columns})
    return {
        "predicted": prediction.predictions[0].tolist(),
        "evaluated": metrics["eval_ids"],
        "guesses": [prediction.predictions[1].tolist(), expected["guess"].tolist()],
        "labels": prediction.label_ids.tolist(),
    }


def predicts_from_a_loader(folder):
    class Overriding(table_trainer()):
        def get_test_dataloader(self, test_dataset):
            return tl.DataLoader(test_dataset, ROWS, shard=False)

    trainer = Overriding(Model(), arguments(folder))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ids = trainer.predict(table()).predictions[0].tolist()
    return {"ids": ids, "warnings": [str(warning.message) for warning in caught]}


RESUMES = {
    f"{shuffle}, accumulating {accumulation}": partial(resumes, shuffle, accumulation)
    for shuffle in SHUFFLES
    for accumulation in (1, 2)
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    serve(RESUMES | {"predicts": predicts, "from a loader": predicts_from_a_loader})
