"""The rows with the given numbers, which ascend, so that they can be streamed."""

from dataclasses import dataclass

import numpy as np

from tabload.indices import Rows, checked_rows
from tabload.plan.chunks import Chunk
from tabload.plan.masked import Mask, Masked, Rule


@dataclass(eq=False, repr=False)
class Subset(Masked):
    rows: Rows

    tag = "subset"

    def rule(self) -> Rule:
        checked_rows(self.rows[-1:], len(self.parent))
        return Rule([], self._keeps)

    def _keeps(self, chunk: Chunk) -> Mask:
        first, last = self.rows.searchsorted([chunk.rows.start, chunk.rows.stop])
        mask = np.zeros(chunk.frame.height, bool)
        mask[self.rows[first:last] - chunk.rows.start] = True
        return mask
