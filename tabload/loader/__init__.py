"""torch's interface, over sampling, workers and device."""

from tabload.loader.loader import DataLoader
from tabload.loader.mixing import mix
from tabload.loader.rng import batch_rng

__all__ = ["DataLoader", "batch_rng", "mix"]
