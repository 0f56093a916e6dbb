"""Tell whether the user's functions still do what they did when a cache was built.

A fingerprint cannot see a memo, a setting or a computed path. So a build keeps a small sample of
each function's input, with a digest of its output. To check an entry, the functions run on those
samples alone: no source is read, and no earlier step is run.
"""

from __future__ import annotations

import base64
import contextlib
import random
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch

from tabload.cache.fingerprint.walker import fingerprint
from tabload.cache.probes import Probe, ProbeInput, probes
from tabload.cache.sampled import Sample, Sampled
from tabload.plan.filter import Filter
from tabload.plan.step import Step
from tabload.table import Table

#: Plain data with one item for each sample. docs/cache-format.md specifies it.
Record = list[dict[str, Any]]
#: A digest of each output column, or the error that came instead.
_Result = list[str] | BaseException

_REMEDY = "pass map_batches(fn, version=...) and change the version whenever the function changes"


class BehaviourCheck:
    """For one use of a cache: call `choose`, or else `watch` every step, build, and `record`."""

    def __init__(
        self, steps: Sequence[Step], whole: BehaviourCheck | None = None, parts: int = 1
    ) -> None:
        known = (
            {} if whole is None else dict(zip(map(id, whole._steps), whole._probes, strict=True))
        )
        self._steps: Sequence[Step] = steps
        self._parts = parts
        self._probes: list[list[Probe]] = [known[id(s)] if known else probes(s) for s in steps]
        self._random_state: tuple[Any, ...] = whole._random_state if whole else _random_state()
        self._tables: dict[int, Sampled] = {}
        self._early: dict[int, tuple[Sample, list[_Result]]] = {}
        self._results: dict[tuple[int, str], list[_Result]] = {}
        self._deterministic: dict[Probe, bool] = whole._deterministic if whole else {}
        #: What to call each step that runs the user's code, by its position.
        self.names = {at: found[0].name for at, found in enumerate(self._probes) if found}
        #: What the user should be told, once the cache is open.
        self.warnings: list[str] = whole.warnings if whole else []

    def of_part(self, steps: Sequence[Step], parts: int = 1) -> BehaviourCheck:
        """A check for some of these steps, over one of so many `parts` of the rows."""
        return BehaviourCheck(steps, self, parts)

    @property
    def is_known_deterministic(self) -> bool:
        """Whether every function has been seen to repeat itself, by this check or its parts."""
        return all(self._deterministic.get(probe) for own in self._probes for probe in own)

    def choose(self, records: Sequence[Record]) -> int | None:
        """Which of these entries holds what the functions give now, if any."""
        for index, record in enumerate(records):
            same, failures = self._compare(record)
            # A function may need a device or a file that only the building machine had.
            if same and (not failures or len(records) == 1):
                self.warnings += failures
                self._warn_of_randomness(record)
                return index
        return None

    def watch(self, at: int, step: Step, table: Table) -> Table:
        """The table to apply a step to, in place of its input `table`."""
        if not self._probes[at]:
            return table

        def run_early(sample: Sample) -> None:
            self._early[at] = sample, self._run(at, sample)[0]

        read = {name for probe in self._probes[at] for name in probe.inputs(table.schema)}
        columns = [
            name for name in table.schema if name in read and table.schema[name] != pl.Object
        ]
        self._tables[at] = Sampled(table, columns, run_early, isinstance(step, Filter), self._parts)
        return self._tables[at]

    def record(self) -> Record:
        """After the build: what to keep in the entry."""
        record = [
            {
                "step": at,
                "columns": list(sample.columns),
                "rows": base64.b64encode(sample.rows).decode(),
                "functions": self._describe(at, sample),
            }
            for at, table in self._tables.items()
            for sample in table.samples()
        ]
        self._warn_of_randomness(record)
        return record

    def _compare(self, record: Record) -> tuple[bool, list[str]]:
        """Whether no output differs, and a warning for each function that has begun to fail."""
        failures = []
        for item in record:
            at, rows = item["step"], item["rows"]
            if (at, rows) not in self._results:  # the entries of one table share their samples
                sample = Sample(base64.b64decode(rows), item["columns"])
                self._results[at, rows] = self._run(at, sample)[0]
            results = self._results[at, rows]
            for probe, then, now in zip(self._probes[at], item["functions"], results, strict=True):
                if then["outputs"] is None:
                    continue
                if isinstance(now, BaseException):
                    failures.append(
                        f"{probe.name} now fails on rows that it handled when its cache was built "
                        f"({now!r}). The cache is used unchecked, and may be stale. If the "
                        f"function cannot run here, use tl.open_cache, or {_REMEDY}."
                    )
                elif not _agree(then["outputs"], now):
                    return False, []
        return True, failures

    def _describe(self, at: int, sample: Sample) -> list[dict[str, Any]]:
        """What each function of a step gives for the sample, and whether it does so every time."""
        firsts, seconds = self._run(at, sample, times=2)
        # Draws from the global generators repeat from the same state, so their seed can count.
        replays = firsts if firsts == seconds else self._run(at, sample)[0]
        early_sample, befores = self._early[at]
        afters = self._run(at, early_sample)[0]
        described: list[dict[str, Any]] = []
        for i, probe in enumerate(self._probes[at]):
            first = firsts[i]
            if isinstance(first, BaseException):
                self.warnings.append(
                    f"{probe.name} fails on a sample of its rows ({first!r}), so its cache may go "
                    f"stale unnoticed. Make it work on any rows, or {_REMEDY}."
                )
                described.append({"outputs": None, "deterministic": True})
                continue
            outputs, deterministic = _common(first, replays[i]), first == seconds[i]
            before, after = befores[i], afters[i]
            if deterministic and isinstance(before, list) and before != after:
                self.warnings.append(
                    f"{probe.name} is not deterministic: it gave other values after its cache was "
                    "built than before, so the rows may be a mix of both. This entry will not be "
                    "used again. Keep what the function reads unchanged during a build."
                )
                outputs = [secrets.token_hex(16)]  # nothing will match it
            described.append({"outputs": outputs, "deterministic": deterministic})
        return described

    def _warn_of_randomness(self, record: Record) -> None:
        for item in record:
            for probe, function in zip(self._probes[item["step"]], item["functions"], strict=True):
                so_far = self._deterministic.get(probe, True)
                self._deterministic[probe] = so_far and function["deterministic"]
                if not function["deterministic"]:
                    self.warnings.append(
                        f"{probe.name} is not deterministic: it gave two results for the same "
                        "rows. Its cache holds one draw, and may be rebuilt in every run or miss "
                        f"a change. Move random steps to the loader's transform=, or {_REMEDY}."
                    )

    def _run(self, at: int, sample: Sample, times: int = 1) -> list[list[_Result]]:
        """Each run's result for each function of a step."""
        runs: list[list[_Result]] = [[] for _ in range(times)]
        frame = sample.frame()
        given = ProbeInput(frame, frame.schema, set(sample.columns))
        for probe in self._probes[at]:
            with _starting_from(self._random_state):
                for results in runs:
                    try:
                        results.append([fingerprint(c) for c in probe.run(given)])
                    except (Exception, pl.exceptions.PanicException) as error:
                        results.append(error)
        return runs


def outputs_digest(record: Record) -> str:
    return fingerprint([item["functions"] for item in record])


def _common(first: list[str], second: _Result) -> list[str | None] | None:
    """The digests on which two runs agree, so that a random column does not hide the others."""
    if isinstance(second, BaseException) or len(first) != len(second):
        return None
    return [one if one == other else None for one, other in zip(first, second, strict=True)]


def _agree(recorded: list[str | None], now: list[str]) -> bool:
    pairs = zip(recorded, now, strict=False)
    return len(recorded) == len(now) and all(then in (None, digest) for then, digest in pairs)


def _random_state() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def _set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


@contextlib.contextmanager
def _starting_from(state: tuple[Any, ...]) -> Iterator[None]:
    """Set the global generators, and put them back so that a check changes no later draw."""
    outer = _random_state()
    _set_random_state(state)
    try:
        yield
    finally:
        _set_random_state(outer)
