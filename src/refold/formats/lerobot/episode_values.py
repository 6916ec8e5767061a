"""Episode-level values as columns of the table of episodes, in the types that they had.

All tables of a dataset must agree, so the types are settled before any is written. They travel to the tasks as text.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from refold.data.episode import Episode
from refold.data.field import EPISODE_PREFIX, Field
from refold.errors import DataError
from refold.formats.base import Output
from refold.formats.lerobot import arrow, layout

_MISFITS = (pa.ArrowException, OverflowError, UnicodeError)
_MIXED = ""


def column_name(key: str) -> str:
    name = key.removeprefix(EPISODE_PREFIX)
    return key if layout.is_bookkeeping_of_episodes(name) or name.startswith(EPISODE_PREFIX) else name


def parsed(value: Any, field: Field) -> Any:
    """What the reader gave as JSON text goes back to being a structure."""
    if field.encoding == "json" and value is not None:
        with suppress(ValueError):
            return json.loads(value)
    return value


def _as_text(kind: Any) -> str:
    return str(pa.schema([("", kind)]).serialize().to_pybytes().hex())


def _from_text(text: str) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text)))


def types_in(episode: Episode) -> dict[str, str]:
    """Of the values whose fields do not tell their type."""
    types = {}
    for key, field in episode.schema.items():
        if field.per_episode and (field.encoding == "json" or field.dtype == "opaque"):
            value, types[key] = parsed(arrow.plain(episode.read_once(key)[0], field), field), _MIXED
            with suppress(*_MISFITS):
                if (array := pa.array([value])).to_pylist() == [value] or "nan" in str(value):
                    types[key] = _as_text(array.type)
    return types


def common_type(types: Iterable[str]) -> str | None:
    """The one that holds them all as they are. Without one, the values stay JSON text."""
    distinct = list(dict.fromkeys(types))
    if _MIXED in distinct:
        return None
    schemas = [_from_text(text) for text in distinct]
    try:
        common = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except _MISFITS:
        return None
    return _as_text(common) if all(_has_same_keys(schema[0].type, common) for schema in schemas) else None


def _has_same_keys(kind: Any, common: Any) -> bool:
    """Parquet would give a dict the keys of all others, and cannot hold one without any."""
    if pa.types.is_struct(kind):
        is_alike = 0 < kind.num_fields == common.num_fields
        return is_alike and all(_has_same_keys(own.type, common.field(own.name).type) for own in kind)
    return not pa.types.is_list(kind) or _has_same_keys(kind.value_type, common.value_type)


def stated_types(output: Output) -> dict[str, str]:
    """Those in the source's own tables, for the fields that no step has touched."""
    sources, before = output.source.reader.sources, output.source.reader.schema
    keys = [key for key, field in output.schema.items() if field.per_episode and key not in output.computed]
    keys = [key for key in keys if key in before and before[key].describe() == output.schema[key].describe()]
    found: dict[str, list[str]] = {key: [] for key in keys}
    for source in sources if keys else ():
        tables = [name for name in source.files if name.startswith(f"{layout.EPISODES_FOLDER}/")]
        if source.format != "lerobot" or not tables:
            return {}
        for name in tables:
            with suppress(DataError), arrow.parquet(source.locate(name)) as file:  # The reader tells of damage.
                schema = file.schema_arrow
                for key in (key for key in keys if column_name(key) in schema.names):
                    found[key].append(_as_text(schema.field(column_name(key)).type))
    return {key: common for key, types in found.items() if types and (common := common_type(types))}


def column_of(values: Sequence[Any], field: Field, stated: str | None) -> Any:
    if stated is None:
        kind = arrow.arrow_type(field.dtype.replace("float16", "float32"), (None,) * len(field.shape))
        return arrow.list_to_arrow(values, kind)
    kind = _from_text(stated)[0].type
    values = values if pa.types.is_string(kind) else [parsed(value, field) for value in values]
    try:
        return arrow.list_to_arrow(values, kind)
    except _MISFITS:  # A date or a decimal has been through text.
        return arrow.list_to_arrow(values, None).cast(kind)
