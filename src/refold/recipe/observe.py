"""Turn the dicts that a user hands to `apply` into a schema and columns."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np

from refold.data.field import Field, Shape, describe_shape, shape_fits
from refold.data.kinds import infer_kind
from refold.data.values import Array, box
from refold.errors import DataError, UsageError, listing, located
from refold.transforms.keys.declare import FieldSpec
from refold.transforms.vector.cast import convert
from refold.utils import limits


def flatten(sample: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested dicts become keys with slashes, as in a dataset."""
    if not isinstance(sample, Mapping):
        raise UsageError(f"an observation is a dict of arrays and strings, not {type(sample).__name__}.")
    for key, value in sample.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def by_key(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each flat key's values, one per sample."""
    if set(map(type, samples)) == {dict} and len(set(map(len, samples))) == 1:
        # The usual batch is taken key by key, which runs no Python code per sample.
        with suppress(KeyError):
            found: dict[str, list[Any]] = {}
            for key in samples[0]:
                values = list(map(itemgetter(key), samples))
                if any(issubclass(cls, Mapping) for cls in set(map(type, values))):
                    break
                found[key] = values
            else:
                return found
    flat = [dict(flatten(sample)) for sample in samples]
    for number, sample in enumerate(flat):
        if sample.keys() != flat[0].keys():
            odd = listing(sorted(sample.keys() ^ flat[0].keys()))
            raise DataError(f"it differs from sample 0 in the keys {odd}. Give all the same.", sample=number)
    return {key: [sample[key] for sample in flat] for key in (flat[0] if flat else ())}


def to_array(value: Any) -> Array:
    """Numbers as an array, without a copy where possible. Text and None as an object array."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value
    if hasattr(value, "detach"):  # A tensor, of a framework that is not imported here.
        value = value.detach()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise DataError(f"it is neither an array nor text ({error}).") from None
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    return box((_text(cell) for cell in np.asarray(value, object).flat), array.shape)


def _text(cell: Any) -> str | None:
    cell = os.fspath(cell) if isinstance(cell, os.PathLike) else cell
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if cell is None or isinstance(cell, str):
        return cell and str(cell)
    raise DataError(f"it holds a {type(cell).__name__}. Pass arrays, numbers or strings.")


def observe(key: str, given: Sequence[Any], known: Field | None, spec: FieldSpec | None) -> tuple[Field, Array]:
    """One key of every sample, as a field and its values. `known` is the field that a fit recorded."""
    if known and len(given) == 1 and _is_as_fitted(given[0], known):
        return known, box(given) if known.is_picture else np.array(given)
    with located(field=key):
        if set(map(type, given)) == {str} and (known is None or (known.kind, known.shape) == ("text", ())):
            return known or _inferred(key, "string", (), spec), box(given)
        try:
            arrays = [None if value is None else to_array(value) for value in given]
        except DataError:
            if uneven := _uneven_text(key, given, known):
                return uneven
            raise
        present = [array for array in arrays if array is not None]
        if not present:
            return known or _inferred(key, "string", (), None), box(arrays)
        dtype, shape = _common_dtype(present, known, spec), _common_shape(present)
        field = _checked(known, dtype, shape) if known else _inferred(key, dtype, shape, spec)
        return field, _gathered(arrays, field)


def _is_as_fitted(value: Any, known: Field) -> bool:
    """A robot's usual frame, which needs no further look."""
    is_array = type(value) is np.ndarray and known.is_numeric and not known.window
    return is_array and value.shape == known.shape and value.dtype == known.dtype


def _uneven_text(key: str, given: Sequence[Any], known: Field | None) -> tuple[Field, Array] | None:
    """Lists of strings whose lengths differ make no array, but are text all the same."""
    level, depth = [value for value in given if value is not None], 0
    while level and all(isinstance(item, list) for item in level) and depth < limits.NESTING_DEPTH:
        level, depth = [inner for item in level for inner in item], depth + 1
    field = known or Field(key, "text", "string", (None,) * depth)
    is_text = all(item is None or isinstance(item, str) for item in level)
    return (field, box(given)) if is_text and (field.kind, field.shape) == ("text", (None,) * depth) else None


def _common_dtype(arrays: Sequence[Array], known: Field | None, spec: FieldSpec | None) -> str:
    # An empty list is float64 to numpy, but says nothing about the field.
    dtypes = {array.dtype for array in arrays if array.size}
    if not dtypes and (known or (spec and (spec.dtype or spec.kind == "text"))):
        return known.dtype if known else (spec and spec.dtype) or "string"
    dtypes = dtypes or {arrays[0].dtype}
    if np.dtype(object) not in dtypes:
        return str(np.result_type(*dtypes).name)
    if len(dtypes) > 1:
        raise DataError("it is text in some samples and numbers in others.")
    return "string"


def _common_shape(arrays: Sequence[Array]) -> Shape:
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1 and (0,) in shapes:
        shapes.remove((0,))
        shapes.add((0, *next(iter(shapes))[1:]))
    if len({len(shape) for shape in shapes}) > 1:
        raise DataError(f"the samples have the shapes {', '.join(map(describe_shape, shapes))}, which do not collate.")
    return tuple(sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=True))


def _split(shape: Shape, rank: int) -> tuple[tuple[int, ...], Shape]:
    lead = shape[: max(0, len(shape) - rank)]
    if None in lead:
        raise DataError(f"the samples differ in their time axes {describe_shape(lead)}. Give each as many frames.")
    return tuple(side or 0 for side in lead), shape[len(lead) :]


@functools.lru_cache(maxsize=1024)
def _inferred(key: str, dtype: str, shape: Shape, spec: FieldSpec | None) -> Field:
    spec = spec or FieldSpec()
    if shape == (0,) and (spec.kind in ("boxes", "points") or key.endswith("boxes")):
        shape = (0, 2 if spec.kind == "points" else 4)
    rank = len(shape)
    if spec.shape is not None:
        rank = len(spec.shape)
    elif dtype == "string" and None not in shape and not spec.rows:
        rank = 0
    window, element = _split(shape, rank)
    dtype = spec.dtype if spec.dtype and "string" not in (dtype, spec.dtype) else dtype
    return Field(key, infer_kind(key, dtype, element), dtype, element, window=window)


@functools.lru_cache(maxsize=1024)
def _checked(known: Field, dtype: str, shape: Shape) -> Field:
    if shape == (0,) and known.shape[:1] == (None,):
        shape = (0, *known.shape[1:])
    window, element = _split(shape, len(known.shape))
    expected = known.with_size(None) if known.is_picture else known
    same_sort = (dtype == "string") == (known.dtype == "string")
    # Pixels of another dtype are usually on another scale, too.
    same_scale = not known.is_picture or known.kind == "mask" or np.dtype(dtype).kind == np.dtype(known.dtype).kind
    if not (same_sort and same_scale and shape_fits(element, expected.shape)):
        raise DataError(
            f"it is {dtype} {describe_shape(shape)}, but the recipe was fitted to {expected.describe()}. "
            "Pass it as the dataset held it."
        )
    if known.is_picture:
        known = known.with_size(known.replace(shape=element).size)
    return known.replace(window=window)


def _gathered(arrays: Sequence[Array | None], field: Field) -> Array:
    lead = (len(arrays), *field.window)
    if field.is_numeric:
        arrays = [
            array if array is None or array.dtype == field.dtype else convert(array, field.dtype) for array in arrays
        ]
        if not (field.is_ragged or field.is_picture or any(array is None for array in arrays)):
            return np.array(arrays).reshape(lead + field.fixed_shape)
    cells = (_cell(array, index, field) for array in arrays for index in np.ndindex(field.window))
    return box(cells, lead)


def _cell(array: Array | None, index: tuple[int, ...], field: Field) -> Any:
    if array is None:
        return None
    if not field.is_numeric:
        return array[index].tolist() if field.shape else array[index]
    if array.shape == (0,):
        return array.reshape(0, *(side or 0 for side in field.shape[1:]))
    return array[index]
