"""Code a table's columns, or each dimension of a robot's vectors, as tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import field_validator

from refold.data.field import Field, describe_shape, dimension_name, element_names
from refold.data.schema import Schema
from refold.data.values import Array, Frames, box, dense, elements, is_boxed, lead_shape
from refold.errors import DataError, UsageError, listing, located, suggest, warn
from refold.transforms.base import FittedTransform, Scan, transform
from refold.transforms.limits import ComputeWithLimits, IdRanges, Limit, ValueRange
from refold.transforms.ops import Compute, Note, Part, Undo
from refold.transforms.options import Keys, option
from refold.transforms.vector.cast import convert

if TYPE_CHECKING:
    from refold.tokens.column_codes import ColumnCodes
    from refold.tokens.columns import ColumnSpec

_MANY_CATEGORIES = 10_000


@transform("column_codes")
class CodeColumns(FittedTransform):
    """Replace each cell, or each dimension of a vector, by a fixed run of token ids in NeMo's layout.

    A field becomes one int64 vector. The inverse gives back integers, categories and missing cells exactly, and
    floats in the fitted range within a bound. It refuses an id outside its position's range.

    Example:
        column_codes: {keys: [action]}
    """

    keys: Keys | None = option(
        None, "Names or globs. By default those in `columns`, or else every field of numbers, text or categories."
    )
    columns: tuple[dict[str, Any], ...] | None = option(
        None,
        "A list of `{name, code_type, args}`. A name is a key, or one dimension, as in `action.6`. "
        "Whatever it leaves out is proposed from the data.",
    )
    rounding: Literal["nearest", "floor"] = option("nearest", "For floats. `floor` gives NeMo's ids.")

    @field_validator("columns")
    @classmethod
    def _are_columns(cls, columns: Any) -> Any:
        from refold.tokens.column_codes import parse_columns

        if columns is not None:
            parse_columns(columns)
        return columns

    def fit(self, schema: Schema, scan: Scan) -> Any:
        from refold.tokens.cells import as_floats, as_ints
        from refold.tokens.column_codes import ColumnCodes, parse_columns
        from refold.tokens.fitting import fit_coders

        stated = {spec.name: spec for spec in parse_columns(self.columns)} if self.columns else {}
        fields = self._fields(schema, list(stated))
        specs = [_spec(field, name, stated) for field in fields for name in element_names(field)]
        if len({spec.name for spec in specs}) < len(specs):
            raise UsageError("a field has the name of another's dimension, such as `action.0`. Rename it first.")
        by_name = {spec.name: spec for spec in specs}

        def checked(name: str, cells: Array) -> Array:
            if cells.dtype.kind == "f":  # Here an error still names its episode, which can then be skipped.
                with located(field=name):
                    (as_ints if by_name[name].code_type == "int" else as_floats)(cells)
            return cells

        def checked_by_column(chunk: Mapping[str, Array], _: Frames) -> dict[str, Array]:
            by_column = {name: cells for field in fields for name, cells in _by_column(chunk[field.key], field)}
            for field in fields:
                _each_column(checked, field, map(by_column.__getitem__, element_names(field)))
            return by_column

        chunks = scan([field.key for field in fields], checked_by_column)
        codes = ColumnCodes(fit_coders(specs, chunks, self.rounding))
        return {"shapes": {field.key: field.shape for field in fields}, "codes": codes.to_dict()}

    def bind(self, schema: Schema) -> Iterable[Part]:
        from refold.tokens.column_codes import ColumnCodes

        codes = ColumnCodes.from_dict(self.state["codes"])
        columns, sizes = {column["name"]: column for column in self.state["codes"]["columns"]}, codes.sizes
        for key, shape in self.state["shapes"].items():
            field, names = schema[key], element_names(schema[key].replace(shape=shape))
            if list(field.shape) != shape:
                raise UsageError(
                    f"{key!r} is {field.describe()}, but was fitted as {describe_shape(shape)}. Fit again."
                )
            lengths = [sizes[name] for name in names]
            tokens = field.derive(kind="tokens", dtype="int64", shape=(sum(lengths),))
            bounds = [_bound(codes, columns[name], field) for name in names]
            clamped = {
                name: columns[name]["fitted"]["range"]
                for name in names
                if columns[name].get("args", {}).get("transform") == "quantile"
            }
            limits = partial(_limits, codes, [columns[name] for name in names], field)
            yield ComputeWithLimits(
                tokens, [field], partial(_encode, codes, field, clamped), takes="columns", limits=limits
            )
            decode = partial(_decode, codes, field, lengths)
            yield Undo(Compute(field, [tokens], decode, takes="columns"), np.reshape(bounds, shape))
            for name in names:
                start, stop = codes.ranges(name)[0]
                if columns[name]["code_type"] == "category" and stop - start > _MANY_CATEGORIES:
                    yield Note(f"{name!r} takes {stop - start:,} ids. If it is free text, leave it out of `keys`.")
            if field.shape and not self.columns and any(columns[name].get("args", {}).get("hasnan") for name in names):
                yield Note(f"{key!r} has missing or NaN values, so some of its ids decode to NaN. Fix the data.")

    def _fields(self, schema: Schema, stated: Sequence[str]) -> list[Field]:
        """In the order of their ids: as `columns` lists them, and then the rest."""
        codable = [field for field in schema.values() if _is_codable(field)]
        owners = {name: field for field in codable for name in element_names(field)} | dict(schema)
        for name in stated:
            if name not in owners:
                raise UsageError(f"`columns` names {name!r}, which is no field. {suggest(name, schema)}")
        fields = [*(owners[name] for name in stated), *schema.match(self.keys or ())]
        fields = fields or [field for field in codable if field.kind in ("array", "text", "category")]
        if not fields:
            raise UsageError(f"there is nothing to code among {listing(schema)}. Remove the step.")
        for field in fields:
            if not _is_codable(field):
                raise UsageError(
                    f"{field.key!r} is {field.describe()}, and the step takes single values or arrays of a fixed "
                    "shape. Leave it out of `keys`."
                )
        return list({field.key: field for field in fields}.values())


def _is_codable(field: Field) -> bool:
    holds_cells = field.is_numeric or (field.dtype == "string" and not field.shape)
    return holds_cells and not (field.is_picture or field.is_ragged or 0 in field.shape)


def _spec(field: Field, name: str, stated: Mapping[str, ColumnSpec]) -> ColumnSpec:
    from refold.tokens.columns import ColumnSpec

    if spec := stated.get(name) or stated.get(field.key):
        if not field.is_numeric and spec.code_type != "category":
            raise UsageError(
                f"{field.key!r} holds text, so it cannot be coded as {spec.code_type}. Make it a category, or, if "
                "a word such as `unknown` marks its missing numbers, open the table with `--read missing=unknown`."
            )
        return spec.replace(name=name)
    if field.kind == "category" or field.dtype in ("string", "bool"):
        return ColumnSpec(name, "category")
    # A table may lack any cell. A robot's vector must not get an id that decodes to NaN without cause.
    return ColumnSpec(name, "float" if "float" in field.dtype else "int", hasnan=None if field.shape else True)


def _by_column(values: Array, field: Field) -> Iterator[tuple[str, Array]]:
    """The cells of each dimension, with frames and time pooled."""
    names, cells = element_names(field), elements(values, field)
    if is_boxed(cells) and field.shape:
        absent = np.full(field.fixed_shape, None)
        cells = np.array([absent if cell is None else cell for cell in cells])
    return zip(names, cells.reshape(len(cells), len(names)).T, strict=True)


def _each_column(function: Callable[[str, Array], Array], field: Field, columns: Iterable[Array]) -> list[Array]:
    results = []
    for dim, (name, cells) in enumerate(zip(element_names(field), columns, strict=True)):
        try:
            results.append(function(name, cells))
        except DataError as error:
            if field.dimension_names:  # The column's name has only its number.
                error.message = f"in dimension {dimension_name(field, dim)}, {error.message}"
            raise
    return results


def _encode(codes: ColumnCodes, field: Field, clamped: Mapping[str, Sequence[float]], values: Array) -> Array:
    by_column = dict(_by_column(values, field))
    ids = np.concatenate(_each_column(codes.encode, field, by_column.values()), axis=1)
    for name, (least, most) in clamped.items():
        numbers = by_column[name].astype(np.float64, copy=False)
        if ((numbers < least) | (numbers > most)).any():
            warn(
                f"column_codes: {name!r} has values outside {least:.6g} to {most:.6g}, the range of the fit. They get "
                "the code of its nearer end, so the bound does not hold for them."
            )
    return ids.reshape(*lead_shape(values, field), ids.shape[1])


def _decode(codes: ColumnCodes, field: Field, lengths: Sequence[int], values: Array) -> Array:
    ids = dense(values, Field(field.key, dtype="int64", shape=(sum(lengths),)))
    if ids is None or ids.ndim < 2 or ids.shape[-1] != sum(lengths):
        found = "some ids are missing" if ids is None else f"it has {ids.shape[-1] if ids.ndim > 1 else 1} ids"
        raise DataError(f"{found}, but each value takes {sum(lengths)}. Pass that many, with any other axes in front.")
    cells = np.split(ids.reshape(-1, ids.shape[-1]), np.cumsum(lengths[:-1], dtype=int), axis=1)
    by_column = _each_column(lambda name, own: _as_stored(codes.decode(name, own), field), field, cells)
    rows = np.stack(by_column, axis=1)
    if not is_boxed(rows):
        return rows.reshape(*ids.shape[:-1], *field.fixed_shape)
    if not field.shape:
        return rows.reshape(ids.shape[:-1])
    absent = np.equal(rows, np.array(None))
    if (absent.any(axis=1) != absent.all(axis=1)).any():
        raise DataError(f"the ids leave some dimensions missing, which {field.dtype} cannot hold. Discard the value.")
    shape = field.fixed_shape
    return box((None if row[0] is None else row.astype(field.dtype).reshape(shape) for row in rows), ids.shape[:-1])


def _as_stored(cells: Array, field: Field) -> Array:
    """Decoded cells in the field's dtype, boxed if it has no NaN for those that are missing."""
    if not field.is_numeric:
        return cells
    if "float" in field.dtype:
        return convert(cells.astype(np.float64), field.dtype)
    present = np.not_equal(cells, np.array(None)) if is_boxed(cells) else ~np.isnan(cells)
    numbers = cells[present].astype(field.dtype) if is_boxed(cells) and field.dtype == "uint64" else cells[present]
    numbers = convert(numbers.astype(np.int64) if is_boxed(numbers) else numbers, field.dtype, "nearest")
    if present.all():
        return numbers
    stored = np.full(len(cells), None)
    stored[present] = box(numbers)
    return stored


def _limits(codes: ColumnCodes, columns: Sequence[Mapping[str, Any]], field: Field) -> list[Limit]:
    ends = np.array([c["fitted"]["range"] if c["code_type"] == "float" else (np.nan, np.nan) for c in columns], float)
    low, high = ends.T.reshape(2, *field.fixed_shape)
    ranges = [(place, ids) for place, column in enumerate(columns) for ids in codes.ranges(column["name"])]
    sizes = [stop - start for _, (start, stop) in ranges]
    return [ValueRange(low, high, True), IdRanges(sizes, [place for place, _ in ranges])]


def _bound(codes: ColumnCodes, column: Mapping[str, Any], field: Field) -> float:
    bound = codes.bound(column["name"])
    if column["code_type"] != "float":
        return bound
    if "float" not in field.dtype:
        return math.floor(bound + 0.5)
    # The field's dtype rounds too, and at worst to a value twice as far from the one that was coded.
    largest: float = max(map(abs, column["fitted"]["range"]))
    return bound + min(bound, (largest + bound) * float(np.finfo(field.dtype).eps) / 2)
