"""Features that are learned on the training set and applied, as polars expressions, anywhere."""

from tabload.features.categorical import HashBuckets, Vocabulary
from tabload.features.collection import Features
from tabload.features.feature import Feature
from tabload.features.labels import Labels
from tabload.features.normal import QuantileNormal
from tabload.features.numeric import QuantileBuckets, Standardize

__all__ = [
    "Feature",
    "Features",
    "HashBuckets",
    "Labels",
    "QuantileBuckets",
    "QuantileNormal",
    "Standardize",
    "Vocabulary",
]
