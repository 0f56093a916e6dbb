"""The shape that Arrow, Ray or Hugging Face recorded for a column of tensors."""

import json
import pickletools
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

#: One row's dimensions. The first is None if it varies from row to row.
Shape = tuple[int | None, ...]
#: Stands for the shape of a column whose files or datasets record different ones.
CONFLICTING: Shape = ()

_ARROW = "arrow.fixed_shape_tensor"
_RAY = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_HUGGING_FACE = [f"datasets.features.features.Array{n}DExtensionType" for n in (2, 3, 4, 5)]
_INTEGER_OPCODES = {"BININT", "BININT1", "BININT2"}


def field_shape(field: pa.Field) -> Shape | None:
    """What a field's type in polars leaves out, whether or not its writer has been imported."""
    kind, metadata = field.type, field.metadata or {}
    if isinstance(kind, pa.FixedShapeTensorType):
        # One dimension is the size of the Array already.
        return _permuted(kind.shape, kind.permutation) if len(kind.shape) > 1 else None
    if isinstance(kind, pa.ExtensionType):
        is_tensor = kind.extension_name in (*_RAY, *_HUGGING_FACE)
        return _checked(getattr(kind, "shape", None)) if is_tensor else None
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return extension_shape(name, metadata.get(b"ARROW:extension:metadata", b""))


def extension_shape(name: str, metadata: bytes) -> Shape | None:
    """None for another extension type, or for metadata that cannot be understood."""
    try:
        if name == _ARROW:
            described = json.loads(metadata)
            return _permuted(described["shape"], described.get("permutation"))
        if name in _HUGGING_FACE:
            return _checked(json.loads(metadata)[0])
        if name in _RAY and metadata.startswith(b"\x80"):
            # Some releases pickle the tuple. Its numbers can be read without running anything.
            opcodes = pickletools.genops(metadata)
            return _checked([value for op, value, _ in opcodes if op.name in _INTEGER_OPCODES])
        if name in _RAY:
            return _checked(json.loads(metadata))
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    return None


def shared_shape(shapes: Iterable[Shape | None]) -> Shape | None:
    """The shape of a column that comes in parts, of which some may record none."""
    known = {shape for shape in shapes if shape is not None}
    return CONFLICTING if len(known) > 1 else next(iter(known), None)


def _permuted(shape: list[int], permutation: list[int] | None) -> Shape | None:
    return _checked([shape[axis] for axis in permutation] if permutation else shape)


def _checked(sizes: Any) -> Shape | None:
    if not isinstance(sizes, list | tuple):
        return None
    fixed = sizes[1:] if sizes and sizes[0] is None else sizes
    is_sound = fixed and all(type(size) is int and 0 < size < 2**31 for size in fixed)
    return tuple(sizes) if is_sound else None
