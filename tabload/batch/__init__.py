"""What a batch is, and how Arrow columns become one."""

from tabload.batch.batch import Batch
from tabload.batch.ragged import Ragged

__all__ = ["Batch", "Ragged"]
