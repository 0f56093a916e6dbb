"""A batch of variable-length lists."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch

from tabload.batch.choice import Choice, choose, out_of_range
from tabload.batch.moving import move
from tabload.indices import is_integer, positive
from tabload.internals.torch import pytree


# FSDP and Lightning enter a dataclass, so they cast floating-point values like any other column.
@dataclass(init=False, repr=False, eq=False, match_args=False)
class Ragged:
    """B lists of any lengths. A list column arrives as one. It is a torch pytree.

    `ragged[i]` is one list's tensor. A slice, a mask or indices give a `Ragged` of those lists.
    It feeds an `EmbeddingBag` as `bag(ragged.values, ragged.starts)`.

    Args:
        values: the items of all the lists, end to end: `[n]`, or `[n, ...]` for larger items.
        offsets: the B + 1 places that divide them, as int64, from 0.

    Examples:
        >>> lists = tl.Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
        >>> len(lists), lists[0]
        (3, tensor([7, 8]))
    """

    __slots__ = ("offsets", "values")

    # Lightning guesses a batch's size from the first tensor that it finds, so the first field has
    # one entry for each list. It follows from `offsets`, and what is assigned to it is ignored.
    _starts: Any
    values: torch.Tensor
    offsets: torch.Tensor

    def __init__(self, values: torch.Tensor, offsets: torch.Tensor, *, _starts: Any = None) -> None:
        self.values = values
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    # There is no `__iter__`, or Lightning would take the first list's length for the batch's size.
    # A `for` loop works without one.
    def __getitem__(self, key: Any) -> Any:
        """One list's tensor for an integer, and a `Ragged` for a slice, a mask or indices.

        An integer, and a slice without a step, give views of `values`. The others copy.
        """
        if not is_integer(key):
            return self._take(choose(key, len(self)))
        if not -len(self) <= (key := int(key)) < len(self):
            raise out_of_range(key, len(self))
        row = key % len(self)
        start, stop = self.offsets[row : row + 2].tolist()
        return self.values[start:stop]

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values, self.offsets)

    @property
    def starts(self) -> torch.Tensor:
        """Where each list begins in `values`.

        Examples:
            >>> lists = tl.Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
            >>> lists.starts
            tensor([0, 2, 2])
        """
        return self.offsets[:-1]

    @property
    def lengths(self) -> torch.Tensor:
        """How many items each list has.

        Examples:
            >>> lists = tl.Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
            >>> lists.lengths
            tensor([2, 0, 1])
        """
        return self.offsets.diff()

    def tolist(self) -> list[list[Any]]:
        """The lists as Python lists.

        Examples:
            >>> lists = tl.Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
            >>> lists.tolist()
            [[7, 8], [], [9]]
        """
        items, offsets = self.values.tolist(), self.offsets.tolist()
        return list(map(items.__getitem__, map(slice, offsets, offsets[1:])))

    def to_padded(
        self,
        length: int | None = None,
        *,
        side: Literal["left", "right"] = "right",
        keep: Literal["first", "last"] = "first",
        value: float = 0,
        multiple_of: int = 1,
    ) -> torch.Tensor:
        """The lists as one `[B, length, ...]` tensor.

        Args:
            length: by default, that of the longest list.
            side: where short lists are filled.
            keep: whether long lists keep their first or last items.
            value: what short lists are filled with.
            multiple_of: rounds `length` up, so that compiled code sees fewer shapes.

        Examples:
            >>> lists = tl.Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
            >>> lists.to_padded(2, side="left").tolist()
            [[7, 8], [0, 0], [0, 9]]
        """
        if keep not in ("first", "last"):
            raise ValueError(f"keep must be 'first' or 'last', not {keep!r}")
        kept, places = self._places(length, side, multiple_of)
        padded = self.values.new_full((*places.shape, *self.values.shape[1:]), value)
        if not len(self.values):
            return padded
        begins = self.starts if keep == "first" else self.offsets[1:] - kept
        carrier = _SIGNED.get(self.values.dtype, self.values.dtype)
        values = self.values if carrier == self.values.dtype else self.values.view(carrier)
        items = values[(begins[:, None] + places).clamp(0, len(values) - 1)]
        real = (places >= 0) & (places < kept[:, None])
        real = real.reshape(*real.shape, *[1] * (values.ndim - 1))
        merged = torch.where(real, items, padded.view(carrier))
        return merged if values is self.values else merged.view(self.values.dtype)

    def mask(
        self,
        length: int | None = None,
        *,
        side: Literal["left", "right"] = "right",
        multiple_of: int = 1,
    ) -> torch.Tensor:
        """A `[B, length]` tensor that is True where `to_padded` holds an item.

        Args:
            length: as for `to_padded`.
            side: as for `to_padded`.
            multiple_of: as for `to_padded`.

        Examples:
            >>> lists = tl.Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
            >>> lists.mask().tolist()
            [[True, True], [False, False], [True, False]]
        """
        kept, places = self._places(length, side, multiple_of)
        return (places >= 0) & (places < kept[:, None])

    def to_nested(self) -> torch.Tensor:
        """A jagged nested tensor over the same memory.

        Examples:
            >>> lists = tl.Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
            >>> lists.to_nested().is_nested
            True
        """
        return torch.nested.nested_tensor_from_jagged(self.values, self.offsets)

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> Ragged:
        """The lists on another device.

        Args:
            device: as for `Batch.to`.
            non_blocking: as for `Batch.to`.

        Examples:
            >>> lists = tl.Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
            >>> lists.to("meta").values.device.type
            'meta'
        """
        return Ragged(*move((self.values, self.offsets), device, non_blocking))

    def pin_memory(self) -> Ragged:
        """A copy in pinned memory, which needs a GPU.

        Examples:
            >>> lists = tl.Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
            >>> lists = lists.pin_memory() if torch.cuda.is_available() else lists
        """
        return Ragged(self.values.pin_memory(), self.offsets.pin_memory())

    def _take(self, rows: Choice) -> Ragged:
        """The lists at `rows`, which are on the device of `offsets`."""
        if isinstance(rows, slice):
            offsets = self.offsets[rows.start : rows.stop + 1]
            start, stop = torch.stack([offsets[0], offsets[-1]]).tolist()
            return Ragged(self.values[start:stop], offsets - start)
        starts = self.offsets.index_select(0, rows)
        lengths = self.offsets.index_select(0, rows + 1) - starts
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        # All the items of a list move by the same distance.
        moves = (starts - offsets[:-1]).repeat_interleave(lengths)
        items = moves + torch.arange(len(moves), device=moves.device)
        return Ragged(take(self.values, items.to(self.values.device)), offsets)

    def _places(
        self, length: int | None, side: str, multiple_of: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """How many items each row keeps, and each cell's position among them."""
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}")
        lengths = self.lengths
        if length is None:
            length = int(lengths.max()) if len(self) else 0
        if length < 0:
            raise ValueError(f"length must not be negative, but is {length}")
        length += -length % positive(multiple_of, "multiple_of")
        kept = lengths.clamp(max=length)
        places = torch.arange(length, device=kept.device).expand(len(self), length)
        return kept, places if side == "right" else places - (length - kept)[:, None]


Ragged._starts = property(lambda ragged: ragged.starts, lambda ragged, _: None)

#: torch cannot index wide unsigned tensors, so their bits are moved as signed ones.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take(tensor: torch.Tensor, rows: Choice) -> torch.Tensor:
    """Those rows of a tensor of any dtype."""
    if isinstance(rows, slice):
        return tensor[rows]
    if tensor.dtype in _SIGNED:
        return tensor.view(_SIGNED[tensor.dtype]).index_select(0, rows).view(tensor.dtype)
    return tensor.index_select(0, rows)


pytree.register_pytree_node(
    Ragged,
    lambda ragged: ([ragged.values, ragged.offsets], None),
    lambda tensors, _: Ragged(*tensors),
    serialized_type_name="tabload.Ragged",
    flatten_with_keys_fn=lambda ragged: (
        [(pytree.GetAttrKey(name), getattr(ragged, name)) for name in ("values", "offsets")],
        None,
    ),
)
torch.serialization.add_safe_globals([Ragged])
