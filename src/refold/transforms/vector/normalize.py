"""Scale numbers by their statistics, fitted or imported."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from refold.data.field import Field, Role, describe_shape, mask_key, shape_fits
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, RefoldError, UsageError, listing, warn
from refold.transforms.base import FittedTransform, Scan, transform
from refold.transforms.limits import ComputeWithLimits
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import option
from refold.transforms.vector.dimensions import (
    OnDimensions,
    as_vectors,
    float_field,
    require_finite,
    restore,
    width_of,
)
from refold.transforms.vector.pooling import pool, require_fixed_shape, state_of
from refold.transforms.vector.poses import normalized_parts
from refold.transforms.vector.scaling import Forward, Scaling, quantile_name
from refold.transforms.vector.statistics_files import Entry, entries_of, read_statistics, usual_names

_USUAL_QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99)


@transform("normalize")
class Normalize(Scaling, OnDimensions, FittedTransform):
    """Scale each dimension by statistics that are fitted, or taken from a checkpoint's file.

    `mean_std` gives a mean of 0 and a deviation of 1. `min_max` maps the extremes to -1 and 1, and `quantile`
    maps q01 and q99 there. The inverse is exact but for rounding, and for what clipping cut off.

    Example:
        normalize: {keys: [action, observation/state], method: quantile}
    """

    per_step: bool = option(False, "After `window`: each step of the chunk has statistics of its own.")
    skip_padding: bool = option(False, "After `window`: fit without the positions that are false in `KEY_mask`.")
    dtype: Literal["float32", "float64"] | None = option(
        None, "Of the result. By default float32, or float64 for a field that is."
    )
    statistics: str | Mapping[str, Mapping[str, Any]] | None = option(
        None, "In place of fitting: a file of OpenVLA, openpi, GR00T or LeRobot, or its content, which is saved."
    )
    dataset: str | None = option(None, "Which dataset's or embodiment's statistics, where the file has several.")
    entries: Mapping[str, str] | None = option(None, "A field's name in `statistics`, by key, where it is unusual.")

    @model_validator(mode="before")
    @classmethod
    def _embed_statistics(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or not isinstance(given.get("statistics"), str | os.PathLike | Mapping):
            return given
        options = dict(given)
        source, dataset = options["statistics"], options.pop("dataset", None)
        try:
            found = entries_of(source, dataset) if isinstance(source, Mapping) else read_statistics(source, dataset)
        except RefoldError as error:
            raise ValueError(f"in `statistics`: {error}") from None
        keys, renamed = options.get("keys"), options.get("entries")
        keys = [str(key) for key in (keys if isinstance(keys, list | tuple) else [keys])]
        renamed = renamed if isinstance(renamed, Mapping) else {}
        used = [_entry_name(key, found, renamed) for key in keys]
        # A dataset's file describes far more than these fields. A glob, or an error's message, needs all of it.
        return {**options, "statistics": found if None in used else {name: found[str(name)] for name in used}}

    @model_validator(mode="after")
    def _choices_need_statistics(self) -> Any:
        if self.statistics is None and (self.dataset or self.entries):
            raise ValueError("`dataset` and `entries` choose from `statistics`, so give that too")
        return self

    @property
    def needs_data(self) -> bool:
        return self.statistics is None

    def fields(self, schema: Schema) -> list[Field]:
        fields = super().fields(schema)
        if (self.per_step or self.skip_padding) and not any(field.window for field in fields):
            raise UsageError(f"`per_step` and `skip_padding` need a `window` on {listing(self.keys)} before this step.")
        for key in self.entries or ():
            if key not in [field.key for field in fields]:
                raise UsageError(f"`entries` names {key!r}, which is not among `keys`. Write it as {{FIELD: NAME}}.")
        # A file's one `state` is not that of a field which is only a part of the state. The plan keeps the roles.
        return [f.replace(role=None) if f.role and len(schema.with_role(f.role)) > 1 else f for f in fields]

    def fit(self, schema: Schema, scan: Scan) -> Any:
        fields = self.fields(schema)
        for field in fields:
            require_fixed_shape(field)
            if self.skip_padding and field.window:
                schema.match([mask_key(field.key)])  # Refuses a field without a mask.
        treated = {field.key: self.treated(field, width_of(field) or 0) for field in fields}
        # Quantiles that only an export would use are not worth a window's copies of every frame on the disk.
        sorted_keys = [field.key for field in fields if self.method == "quantile" or not field.window]
        pooled = pool(
            scan, fields, treated, quantiles=sorted_keys, per_step=self.per_step, skip_padding=self.skip_padding
        )
        fractions = sorted({*_USUAL_QUANTILES, *self.quantiles})
        state = {}
        for field in fields:
            moments = pooled[field.key].moments()
            found = {"min": moments.min, "max": moments.max, "mean": moments.mean, "std": moments.std}
            if field.key in sorted_keys:
                found.update(zip(map(quantile_name, fractions), pooled[field.key].quantiles(fractions), strict=True))
            found = {name: np.where(moments.n > 0, values, 0) for name, values in found.items()}
            state[field.key] = {"count": int(moments.n.max()), **{name: v.tolist() for name, v in found.items()}}
            for note in self.nearly_constant(field, found, treated[field.key]):
                warn(note.text, cause=note.cause)
        return state

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in self.fields(schema):
            found, treated = self.statistics_of(field)
            field = field.replace(shape=(*field.shape[:-1], len(treated))) if field.shape else field
            scaled = float_field(field.replace(dtype=self.dtype or field.dtype)).replace(unit=None)
            forward, backward = self.maps(found, treated)
            steps = self.per_step and bool(field.window)
            scaled = scaled.replace(parts=normalized_parts(field, treated))
            run = partial(_run, field=field, treated=treated, steps=steps)
            limits = partial(self.limits, forward, treated)
            yield ComputeWithLimits(
                scaled, [field], partial(run, forward, output=scaled), takes="arrays", limits=limits
            )
            undo = Compute(field, [scaled], partial(run, backward, output=field), takes="arrays")
            bound = self.bound(field, scaled, found, forward, backward)
            yield Undo(undo, bound if field.shape else bound[..., 0])
            if not self.needs_data:
                yield from self.nearly_constant(field, found, treated)

    def entry(self, field: Field) -> Entry:
        key = field.key
        if not isinstance(self.statistics, Mapping):
            return dict(state_of(self.state, key))
        if name := _entry_name(key, self.statistics, self.entries or {}, field.role):
            return self.statistics[name]
        raise UsageError(
            f"the statistics are of {listing(self.statistics)}, not of {key!r}. "
            f"If one of those is this field, add `entries: {{{key}: NAME}}`."
        )

    def statistics_of(self, field: Field) -> tuple[dict[str, Array], Array]:
        """The field's statistics, checked against it, and the dimensions to treat."""
        entry = self.entry(field)
        remedy = "Fit the recipe again." if self.needs_data else "Use this field's own, or remove `statistics` and fit."
        needed = [*self.ends, *(("min", "max") if self.constant == "zero_unused" else ())]
        if missing := [name for name in needed if name not in entry]:
            raise UsageError(f"the statistics of {field.key!r} lack {listing(missing)}. {remedy}")
        try:
            found = {
                name: np.array(v, np.float64, ndmin=1) for name, v in entry.items() if name not in ("count", "mask")
            }
            stacked = np.stack(list(found.values()))
        except (ValueError, TypeError):
            raise UsageError(f"the statistics of {field.key!r} are not equal lists of numbers. {remedy}") from None
        width = width_of(field) or stacked.shape[-1]
        if "min" not in found and not stacked[..., width:].any():  # openpi once fitted after padding with zeros.
            found = {name: values[..., :width] for name, values in found.items()}
        shape = found[needed[0]].shape
        steps = field.window[-1:] if self.per_step else ()
        expected = (*steps, *(field.shape or (1,)))
        if not shape_fits(shape, expected if self.per_step else expected[-len(shape) :]):
            raise UsageError(
                f"the statistics of {field.key!r} have the shape {describe_shape(shape)}, "
                f"but it needs {describe_shape(expected)}. {remedy}"
            )
        if not all(np.isfinite(values).all() for values in found.values()) or (self.span(found)[1] < 0).any():
            raise UsageError(f"the statistics of {field.key!r} hold NaN, infinity or a negative spread. {remedy}")
        treated = self.chosen(field, width)
        treated = np.array(entry.get("mask", [True] * width), bool) if treated is None else treated
        if treated.shape != (width,):
            raise UsageError(f"the mask in the statistics of {field.key!r} is not {width} long. {remedy}")
        return found, treated


def _entry_name(
    key: str, statistics: Mapping[str, Entry], renamed: Mapping[str, str], role: Role | None = None
) -> str | None:
    names = [str(renamed[key])] if key in renamed else usual_names(key, role)
    return next((name for name in names if name in statistics), None)


def _run(affine: Forward, values: Array, *, field: Field, output: Field, treated: Array, steps: bool) -> Array:
    vectors = as_vectors(values, field)
    if vectors.shape[-1] != len(treated):
        raise DataError(f"it has {vectors.shape[-1]} dimensions, and its statistics {len(treated)}. Pass as many.")
    if steps:
        most, axis = affine.terms.shape[1], vectors.ndim - (affine.terms.ndim - 1)
        if axis < 1 or vectors.shape[axis] > most:
            raise DataError(f"its statistics are by step. Pass a chunk from its start, of at most {most} steps.")
        affine = affine._replace(terms=affine.terms[:, : vectors.shape[axis]])
    require_finite(field, vectors, treated)
    return restore(affine.of(vectors), output).reshape(np.shape(values))
