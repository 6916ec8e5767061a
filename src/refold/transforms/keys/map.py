"""Run a user's function as a step."""

from __future__ import annotations

import reprlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from pydantic import JsonValue, NonNegativeInt, PrivateAttr, field_serializer

from refold.data.field import Field, Kind, describe_shape, shape_fits
from refold.data.kinds import infer_kind
from refold.data.schema import Schema
from refold.data.values import Array, box, unbox
from refold.errors import DataError, UsageError
from refold.media.codecs import with_fitting_encoding
from refold.transforms.base import Transform, require_unused, transform
from refold.transforms.keys.declare import unmet_need
from refold.transforms.ops import Compute, Part
from refold.transforms.options import AnyDtype, Keys, option
from refold.transforms.vector.cast import convert
from refold.utils.registry import Registry

FUNCTIONS: Registry[Callable[..., Any]] = Registry("function")

_UNSAVED = "unsaved function "


@transform("map")
class Map(Transform):
    """Run your own function on fields, one sample or one batch at a time. It has no inverse.

    The result is planned to be like the input, unless `dtype`, `shape` or `kind` says otherwise.

    Example:
        map: {keys: [language_instruction], function: count_words, into: words, dtype: int64}
    """

    keys: Keys = option(about="Names or globs. Each is replaced by the function's result, unless there is `into`.")
    function: str | Callable[..., Any] = option(
        about="The name given to `@refold.register`. In Python also a bare callable, which cannot be saved."
    )
    arguments: Mapping[str, JsonValue] | None = option(None, "Keyword arguments for the function.")
    into: str | None = option(None, "Call the function with all of `keys` at once, and write this field.", min_length=1)
    batch: bool = option(False, "Call it once per batch, with an array or a list, and take one result per sample.")
    dtype: AnyDtype | None = option(None, "Of the result, such as `float32` or `string`.")
    shape: tuple[NonNegativeInt | None, ...] | None = option(None, "Of one result, with null for a side that varies.")
    kind: Kind | None = option(None, "Of the result.")

    # Two bare callables may look alike and do different things, so each step gets an identity of its own.
    _unique: str = PrivateAttr(default_factory=partial(secrets.token_hex, 8))

    @field_serializer("function")
    def _name(self, function: str | Callable[..., Any]) -> str:
        if isinstance(function, str):
            return function
        registered = next((name for name in FUNCTIONS if FUNCTIONS[name] is function), None)
        return registered or f"{_UNSAVED}{getattr(function, '__name__', type(function).__name__)} {self._unique}"

    def to_dict(self) -> dict[str, Any]:
        if callable(self.function) and self._name(self.function).startswith(_UNSAVED):
            raise UsageError(
                f"the `map` of {self.keys[0]!r} has a bare callable, which cannot be saved. "
                'Decorate it with @refold.register("NAME"), and write `function: NAME`.'
            )
        return self.to_record()

    def to_record(self) -> dict[str, Any]:
        return super().to_dict()

    def identity(self) -> Any:
        return self.to_record()

    @property
    def is_repeatable(self) -> bool:
        return isinstance(self.function, str)  # A bare callable may hold any state.

    def code(self) -> Sequence[Any]:
        return [self._callable()]

    def bind(self, schema: Schema) -> Iterable[Part]:
        function = partial(self._callable(), **self.arguments or {})
        fields = schema.match(self.keys)
        if self.into is not None and self.into not in [field.key for field in fields]:
            require_unused(schema, self.into)
        calls = [fields] if self.into else [[field] for field in fields]
        for reads in calls:
            result = self._result(reads)
            if self.batch:
                yield Compute(
                    result, reads, partial(_on_batch, function, reads, result), takes="columns", scope="batch"
                )
            else:
                yield Compute(result, reads, partial(_on_sample, function, result))

    def _callable(self) -> Callable[..., Any]:
        if not isinstance(self.function, str):
            return self.function
        if self.function.startswith(_UNSAVED) and self.function not in FUNCTIONS:
            return _gone
        return FUNCTIONS[self.function]

    def _result(self, reads: Sequence[Field]) -> Field:
        first = next((field for field in reads if field.key == self.into), reads[0])
        key, dtype = self.into or first.key, self.dtype or ("string" if self.kind == "text" else first.dtype)
        shape = first.shape if self.shape is None else self.shape
        widest = max(reads, key=lambda field: len(field.window))
        window = widest.window
        if any(field.window != window[: len(field.window)] for field in reads):
            raise UsageError("its fields have different time axes. Window them alike.")
        stays = (dtype == "string") == (first.dtype == "string") and len(shape) == len(first.shape)
        if stays and self.kind in (None, first.kind):
            names = first.names if shape == first.shape and key == first.key else None
            parts = first.parts if shape == first.shape and key == first.key else ()
            result = with_fitting_encoding(first.replace(key=key, dtype=dtype, shape=shape, names=names, parts=parts))
        else:
            result = Field(key, self.kind or infer_kind(key, dtype, shape), dtype, shape)
        if need := unmet_need(result):
            raise UsageError(f"kind {result.kind} needs {need}, but the result is {result.describe()}. Set `kind`.")
        return result.replace(window=window, ahead=widest.ahead)


def _gone(*_: Any, **__: Any) -> Any:
    """Stands for a bare callable in `refold.json`, so that the steps around it can still be planned and undone."""
    raise UsageError("its function was a bare callable, which was not saved. Register it, and use its name.")


def _on_sample(function: Callable[..., Any], result: Field, *arguments: Any) -> Any:
    return _checked(function(*map(_own_lists, arguments)), result)


def _on_batch(function: Callable[..., Any], reads: Sequence[Field], result: Field, *columns: Array) -> Array:
    count = len(columns[0])
    lead = (count, *result.window)
    if not count:
        return box([], lead)
    results = function(*(_own_lists(unbox(column, field)) for column, field in zip(columns, reads, strict=True)))
    cells = [results]
    for side in lead:
        if any(isinstance(cell, str | Mapping) or not hasattr(cell, "__len__") or len(cell) != side for cell in cells):
            raise UsageError(
                f"the function returned {reprlib.repr(results)} for {describe_shape(lead)} samples. "
                "With `batch`, return one result for each."
            )
        cells = [item for cell in cells for item in cell]
    return box((_checked(cell, result) for cell in cells), lead)


def _own_lists(value: Any) -> Any:
    """Arrays come read-only, but a list of strings could be edited under its other readers."""
    return [_own_lists(item) for item in value] if isinstance(value, list) else value


def _checked(value: Any, field: Field) -> Any:
    """One result, in the form that its field is held in."""
    if value is None:
        raise UsageError("the function returned None. Return the new value.")
    array = np.asarray(value)
    is_text = array.dtype.kind == "U" or (array.dtype == object and all(isinstance(cell, str) for cell in array.flat))
    if not is_text and array.dtype.kind not in "biuf":
        raise UsageError(f"the function returned {reprlib.repr(value)}. Return an array, numbers or text.")
    if not shape_fits(array.shape, field.shape) or (array.size and is_text == field.is_numeric):
        dtype = "string" if is_text else array.dtype.name
        raise UsageError(
            f"the function returned {dtype} {describe_shape(array.shape)}, but {field.describe()} was planned. "
            f"If that is meant, add `dtype: {dtype}, shape: {list(array.shape)}`, with null for a side that varies."
        )
    if not field.is_numeric:
        return np.asarray(value, object).tolist()
    try:
        return array if array.dtype == field.dtype else convert(array, field.dtype)
    except DataError:
        raise UsageError(
            f"the function returned {array.dtype} values that {field.dtype} cannot hold. Add `dtype: {array.dtype}`."
        ) from None
