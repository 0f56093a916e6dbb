"""What frameworks are told when they take a loader apart.

They rebuild a loader from its attributes and offer no hook for doing so. All that tells their
reads from anyone else's is the function that makes them, so it is looked up on the stack.
"""

import sys
import warnings
from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset

from tabload import ranks
from tabload.integrations import lightning
from tabload.integrations.versions import LIGHTNING, TESTED, warn_if_untested

WATCHED = frozenset({"dataset", "sampler", "batch_sampler", "__dict__"})

_TRAINER = "transformers.trainer"
_ROW_COLLATORS = ("RemoveColumnsCollator", "DefaultDataCollator", "default_data_collator")
_TRAINER_REMEDY = (
    "Override the Trainer's get_resumed_dataloader to load the loader's state, as TableTrainer "
    "does in tabload's docs/frameworks.md."
)


def answer(loader: Any, name: str, value: Any, reader: FrameType) -> Any:
    """The value of one of the `WATCHED` attributes, for the code that reads it."""
    module = str(reader.f_globals.get("__name__"))
    if (package := module.partition(".")[0]) in TESTED:
        warn_if_untested(package)
    if package in LIGHTNING:
        return lightning.answer(loader, name, value, reader)
    if name != "dataset":
        return value
    if module == "accelerate.data_loader":
        _check_accelerate(loader, reader.f_back)
    elif package == "ray" and reader.f_code.co_name == "with_sampler":
        remedy = _keep_out(loader, "prepare_data_loader()", "ray.train.torch.get_device()")
        _refuse_losses(loader, remedy)
    elif module == _TRAINER and reader.f_code.co_name == "evaluation_loop":
        _check_trainer_evaluation()
    return value


def refuse_row_collator(caller: FrameType) -> None:
    """Raise if torch's loader is fetching a table's batch for a stock Trainer, which wants rows."""
    if "transformers" not in sys.modules:
        return
    while caller.f_code.co_name == "__getitems__" and caller.f_back:  # a Subset's
        caller = caller.f_back
    if caller.f_globals.get("__name__") != "torch.utils.data._utils.fetch":
        return
    collate = getattr(caller.f_locals.get("self"), "collate_fn", None)
    name = getattr(collate, "__name__", type(collate).__name__)
    if name in _ROW_COLLATORS and str(collate.__module__).startswith("transformers."):
        raise TypeError(
            f"a table gives whole batches, but transformers' {name} expects a list of rows. Use "
            "the TableTrainer in tabload's docs/frameworks.md, and a data_collator, if any, that "
            "takes a whole batch."
        )


def _check_accelerate(loader: Any, caller: FrameType | None) -> None:
    if caller is None or caller.f_globals.get("__name__") != _TRAINER:
        calls = "accelerator.prepare() and skip_first_batches"
        _refuse_losses(loader, _keep_out(loader, calls, "accelerator.device"))
        return
    # Hugging Face's Trainer is resuming. It tells the epoch to the replacement, which drops it.
    _refuse_losses(loader, _TRAINER_REMEDY)
    if loader.shuffle:
        warnings.warn(
            "the Trainer resumes a shuffled tl.DataLoader in its first epoch's order, whatever "
            f"the epoch. {_TRAINER_REMEDY}",
            stacklevel=2,
        )


def _check_trainer_evaluation() -> None:
    """The Trainer takes the ranks' batches in turn, and trims only a loader that it prepared."""
    if ranks.group_size() > 1:
        warnings.warn(
            "on several ranks, the Trainer repeats or reorders the rows of a tl.DataLoader when it "
            "evaluates or predicts. Let it make that loader itself: pass it the table, with "
            "remove_unused_columns=False and a data_collator that takes a whole batch.",
            stacklevel=2,
        )


def _keep_out(loader: Any, call: str, device: str) -> str:
    shard = "shard=True, " if loader._config.requests.can_shard else ""
    return f"Keep it out of {call}, and pass {shard}device={device} to tl.DataLoader instead."


def _refuse_losses(loader: Any, remedy: str) -> None:
    """Raise if a stock torch loader over this one's dataset and `collate_fn` would differ."""
    config = loader._resolve()
    dataset, requests = config.dataset, config.requests
    indexed = any(hasattr(dataset, f"__get{what}__") for what in ("item", "items", "batch"))
    losses = {
        "reading by the batch": config.source.by_batch,
        "iteration over this dataset": not (indexed or isinstance(dataset, IterableDataset)),
        "shard=": config.shard is not None,
        'shuffle="window"': config.shuffle == "window",
        "the batch sampler's exact sharding": requests.can_shard and requests.sampler is not None,
        "transform=": any(config.transform),
        "device=": config.device is not None,
        "thread workers": bool(config.workers) and config.context is None,
        "the loaded state": loader._state.loaded is not None,
    }
    if lost := [what for what, applies in losses.items() if applies]:
        raise TypeError(
            f"this tl.DataLoader would be replaced by torch's and lose {', '.join(lost)}. {remedy}"
        )
