"""One Arrow type for each kind of value, whichever of Arrow's layouts it arrived in."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

# How many large decimals of one array are compared with their floats.
_CHECKED_DECIMALS = 64


def canonical_type(kind: pa.DataType) -> pa.DataType:
    """The type that `canonical` gives an array of this type."""
    if isinstance(kind, pa.BaseExtensionType):
        return canonical_type(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return canonical_type(kind.value_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if types.is_decimal(kind):
        fits = 0 <= kind.scale <= kind.precision <= 38
        return pa.decimal128(kind.precision, kind.scale) if fits else pa.float64()
    if types.is_map(kind):
        return pa.map_(canonical_type(kind.key_type), canonical_type(kind.item_type))
    if types.is_fixed_size_list(kind):
        return pa.list_(canonical_type(kind.value_type), kind.list_size)
    if _is_list(kind):
        return pa.large_list(canonical_type(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, canonical_type(field.type)) for field in kind])
    return kind


def canonical(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The same values in one array: no dictionaries, views, extensions or 32-bit offsets."""
    kind, target = array.type, canonical_type(array.type)
    if isinstance(array, pa.ChunkedArray):
        chunks = [canonical(chunk) for chunk in array.chunks if len(chunk)] or [pa.nulls(0, target)]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if kind == target and not types.is_nested(kind):
        return array
    if not len(array):
        return pa.nulls(0, target)
    if isinstance(kind, pa.BaseExtensionType):
        storage = canonical(array.storage)
        return _in_logical_order(storage, kind) if _permutation(kind) else storage
    if types.is_dictionary(kind):
        if not len(array.dictionary):  # under null structs, the indices are mere placeholders
            return pa.nulls(len(array), target)
        return canonical(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(kind):
        return canonical(pc.run_end_decode(array))
    if types.is_decimal(kind) and types.is_floating(target):
        return decimal_to_float(array)
    if types.is_struct(kind):
        children = [canonical(array.field(i)) for i in range(kind.num_fields)]
        return assemble(target, len(array), null_mask(array), [], children)
    if types.is_fixed_size_list(kind):
        return assemble(target, len(array), null_mask(array), [], [canonical(fixed_items(array))])
    if types.is_map(kind) or _is_list(kind):
        offsets, items = list_parts(array)
        return assemble_list(target, null_mask(array), offsets, canonical(items))
    return array.cast(target)


def is_permuted(kind: pa.DataType) -> bool:
    """Whether a type has tensors whose dimensions are stored in another order than is meant."""
    fields = map(kind.field, range(kind.num_fields))
    return bool(_permutation(kind)) or any(is_permuted(field.type) for field in fields)


def _permutation(kind: pa.DataType) -> list[int]:
    order = list(kind.permutation or ()) if isinstance(kind, pa.FixedShapeTensorType) else []
    return [] if order == sorted(order) else order


def _in_logical_order(storage: pa.Array, kind: pa.FixedShapeTensorType) -> pa.Array:
    order = _permutation(kind)
    if order != np.argsort(order).tolist():
        warnings.warn(
            f"a tensor column has the permutation {order}, which is read as Arrow's specification "
            "says. pyarrow's from_numpy_ndarray has written the inverse instead. If it made this "
            "column, write it again from np.ascontiguousarray(values).",
            stacklevel=2,
        )
    return _rearranged(storage, _logical_places(kind))


def in_stored_order(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """A canonical array as an extension type stores it, with a tensor's permutation undone."""
    return _rearranged(array, np.argsort(_logical_places(kind))) if _permutation(kind) else array


def _logical_places(kind: pa.FixedShapeTensorType) -> NDArray[np.int64]:
    places = np.arange(kind.storage_type.list_size, dtype=np.int64)
    return places.reshape(kind.shape).transpose(_permutation(kind)).ravel()


def _rearranged(storage: pa.Array, places: NDArray[np.int64]) -> pa.Array:
    size = len(places)
    items = fixed_items(storage).take((np.arange(len(storage))[:, None] * size + places).ravel())
    return assemble(storage.type, len(storage), null_mask(storage), [], [items])


def null_mask(array: pa.Array) -> NDArray[np.bool_] | None:
    """True where a value is null, or None if none is."""
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def fixed_items(array: pa.Array) -> pa.Array:
    """A fixed-size list's items, null rows included. `.values` alone ignores slicing."""
    size = array.type.list_size
    return array.values.slice(array.offset * size, len(array) * size)


def list_parts(array: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """A list's or map's offsets, from 0, and just the items that they cover. Null is empty."""
    if types.is_map(array.type):
        array = pa.Array.from_buffers(
            pa.list_(array.values.type),
            len(array),
            array.buffers()[:2],
            offset=array.offset,
            children=[array.values],
        )
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy(), out=offsets[1:])
    return offsets, array.flatten()


def assemble(
    kind: pa.DataType,
    length: int,
    nulls: NDArray[np.bool_] | None,
    buffers: list[NDArray[np.generic]],
    children: list[pa.Array] | None = None,
) -> pa.Array:
    """An array over existing memory."""
    validity = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    wrapped = [pa.py_buffer(buffer) for buffer in buffers]
    return pa.Array.from_buffers(kind, length, [validity, *wrapped], children=children)


def assemble_list(
    kind: pa.DataType, nulls: NDArray[np.bool_] | None, offsets: NDArray[np.int64], items: pa.Array
) -> pa.Array:
    """The inverse of `list_parts`."""
    if not types.is_map(kind):
        return assemble(kind, len(offsets) - 1, nulls, [offsets], [items])
    mask = None if nulls is None else pa.array(nulls)
    narrow = pa.array(offsets).cast(pa.int32())
    return pa.MapArray.from_arrays(narrow, items.field(0), items.field(1), type=kind, mask=mask)


def decimal_to_float(array: pa.Array) -> pa.Array:
    """The nearest float64 to each decimal. Arrow's own cast can be one bit off."""
    kind = array.type
    if types.is_decimal128(kind) and 0 <= kind.scale <= 22 and len(array):
        words = np.frombuffer(array.buffers()[1], np.int64, 2 * len(array), 16 * array.offset)
        low, high = words[::2], words[1::2]
        # One division of two exact floats rounds correctly.
        if (high == low >> 63).all() and low.min() >= -(2**53) and low.max() <= 2**53:
            return assemble(pa.float64(), len(array), null_mask(array), [low / 10.0**kind.scale])
    return array.cast(pa.large_string()).cast(pa.float64())


def check_whole_numbers(name: str, decimals: pa.Array, floats: pa.Array) -> None:
    """Warn if whole numbers, which are usually ids, changed when they became `floats`."""
    large = np.flatnonzero(np.abs(floats.to_numpy(zero_copy_only=False)) >= 2**53)
    if not len(large):
        return
    sample = large[:: len(large) // _CHECKED_DECIMALS | 1]
    exact = decimals.take(sample).to_pylist()
    if any(value == int(value) != int(float(value)) for value in exact):
        remedy = (
            f"Cast it with pl.col({name!r}).cast(pl.Int64), or take it as it is with tl.arrow"
            if decimals.type.precision <= 38
            else "polars has no wider decimal, so store it as an integer or as text"
        )
        warnings.warn(
            f"column {name!r} ({decimals.type}) has whole numbers that float64 cannot hold, so "
            f"distinct ids can merge. {remedy}.",
            stacklevel=2,
        )


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType)
