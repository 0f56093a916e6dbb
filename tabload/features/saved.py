"""Fitted features as versioned plain data, which holds numbers and names but never code."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import polars as pl

from tabload.errors import StateError
from tabload.features.categorical import HashBuckets, Vocabulary
from tabload.features.encoder import Json
from tabload.features.feature import Feature
from tabload.features.labels import Labels
from tabload.features.normal import QuantileNormal
from tabload.features.numeric import QuantileBuckets, Standardize
from tabload.features.training import TrainingInputs
from tabload.io.storage import Storage
from tabload.io.urls import Resolver
from tabload.plan.expressions import column

_FORMAT = "tabload.features"
_VERSION = 1  # a new kind keeps it, since a reader refuses the kinds that it does not know
_KINDS: dict[str, Any] = {
    "standardize": Standardize,
    "quantile_buckets": QuantileBuckets,
    "vocabulary": Vocabulary,
    "hash_buckets": HashBuckets,
    "labels": Labels,
    "quantile_normal": QuantileNormal,
}
_REMEDY = "Fit the features and save them again."


def locate(
    path: str | os.PathLike[str], filesystem: Any, options: Mapping[str, Any] | None
) -> tuple[Storage, str]:
    text = os.fspath(path)
    # `Path` has dropped one of the slashes, and now names a local folder such as `s3:`.
    if not isinstance(path, str) and (url := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+):/", text)):
        raise ValueError(f"a Path cannot hold a {url[1]}:// URL. Pass the URL as a string.")
    return Resolver(filesystem, options).resolve(text)


def write(features: Mapping[str, Feature], storage: Storage, path: str) -> None:
    storage.write(path, f"{json.dumps(to_state(features))}\n".encode("ascii"))


def read(storage: Storage, path: str) -> dict[str, Feature]:
    content, path = storage.read(path), storage.show(path)
    try:
        state = json.loads(content)
    except (ValueError, RecursionError) as error:
        remedy = _REMEDY
        if content.startswith(b"PK"):  # torch.save writes a zip file
            remedy = "For a checkpoint, pass what torch.load gives to Features.from_state_dict."
        raise StateError(f"{path} is not valid JSON ({error}). {remedy}") from error
    return from_state(state, path)


def to_state(features: Mapping[str, Feature]) -> Json:
    """Only what JSON has, and nothing that the features hold too."""
    described = {str(name): _describe(feature) for name, feature in features.items()}
    return {"format": _FORMAT, "version": _VERSION, "features": described}


def from_state(state: object, source: str) -> dict[str, Feature]:
    """`source` is what errors call the state."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise StateError(
            f"{source} was not written by Features.save or Features.state_dict. Pass just what "
            "one of them gave, and not a whole checkpoint."
        )
    if state.get("version") != _VERSION:
        raise StateError(
            f"{source} has format version {state.get('version')!r}, and this tabload reads "
            f"version {_VERSION}. Upgrade tabload."
        )
    features, where, remedy = {}, "its list of features", _REMEDY
    try:
        for name, described in state["features"].items():
            where = f"feature {name!r}"
            if described["kind"] not in _KINDS:
                remedy = "If a newer tabload wrote that kind of feature, upgrade."
            features[name] = _restore(described)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise StateError(f"{source} is damaged in {where} ({error!r}). {remedy}") from error
    return features


def _describe(feature: Feature) -> Json:
    fitted, names = feature._fitted(), feature.columns
    return {
        "kind": next(name for name, kind in _KINDS.items() if isinstance(feature, kind)),
        "options": feature._options(),
        "columns": names,
        "computed": list(fitted.training.computed),
        # Readers from before this key ignore it, so the version is the same.
        "fitted_on": fitted.training.state(),
        "states": [feature._state(name) for name in (names[:1] if feature._shared else names)],
    }


def _restore(described: Json) -> Feature:
    names, computed = described["columns"], list(described["computed"])
    options = dict(described["options"])
    if not isinstance(names, list) or len(set(names)) < len(names) or set(computed) - set(names):
        raise ValueError("columns must be distinct names")
    if "dtype" in options:
        options["dtype"] = {"Float32": pl.Float32, "Float64": pl.Float64}[options["dtype"]]
    feature: Feature = _KINDS[described["kind"]](*names, **options)
    encoders = [feature._restore(state) for state in described["states"]]
    if feature._shared:
        encoders *= len(names)
    inputs = None if computed else [column(name) for name in names]
    training = TrainingInputs.restore(described.get("fitted_on"), names, computed)
    return feature._fitted_copy(dict(zip(names, encoders, strict=True)), training, inputs)
