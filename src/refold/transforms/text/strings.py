"""Steps that turn text into other text. Each treats every string of a field alike, and reads None as ""."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import StringConstraints

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, box, elements, lead_shape, resolve
from refold.errors import DataError, UsageError
from refold.transforms.base import Transform, pick, transform
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import Keys, option

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


def pick_text(schema: Schema, keys: Sequence[str]) -> list[Field]:
    """The text fields that `keys` means. An empty list counts too, though it looked like numbers."""
    empty = [field for field in schema.values() if field.key in keys and field.kind == "array" and 0 in field.shape]
    as_text = (Field(field.key, "text", "string", window=tuple(n or 0 for n in field.shape)) for field in empty)
    return pick(schema.with_fields(as_text), keys, ["text"])


def _each_string(function: Callable[[str], str], cell: Any) -> Any:
    if cell is None or isinstance(cell, str):
        return function(cell or "")
    return [_each_string(function, item) for item in cell]


class _TextTransform(Transform):
    keys: Keys = option(about="Names or globs.")

    @property
    def is_idempotent(self) -> bool:
        return isinstance(self, Lowercase | Strip | RemovePunctuation | EnsureSuffix)

    @abstractmethod
    def change(self, text: str) -> str: ...

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in pick_text(schema, self.keys):
            yield Compute(field, [field], self._change_all, takes="columns")

    def _change_all(self, values: Array) -> Array:
        return box((_each_string(self.change, cell) for cell in values.flat), values.shape)


@transform("lowercase")
class Lowercase(_TextTransform):
    """Put text in lower case. It has no inverse.

    Example:
        lowercase: {keys: [language_instruction]}
    """

    def change(self, text: str) -> str:
        return text.lower()


@transform("strip")
class Strip(_TextTransform):
    """Trim white space, or other characters, from both ends of text. It has no inverse.

    Example:
        strip: {keys: [language_instruction]}
    """

    characters: str | None = option(None, "The characters to remove, in place of white space.", min_length=1)

    def change(self, text: str) -> str:
        return text.strip(self.characters)


@transform("replace")
class Replace(_TextTransform):
    """Replace pieces of text with others. It has no inverse.

    Example:
        replace: {keys: [language_instruction], pairs: {_: " ", "\\n": " "}}
    """

    pairs: Mapping[Annotated[str, StringConstraints(min_length=1)], str] = option(
        about="Old text to new, taken literally. All are replaced in one pass, the longest match first.", min_length=1
    )

    def change(self, text: str) -> str:
        # In turn, the result would depend on their order, which neither JSON nor a fingerprint keeps.
        pattern = "|".join(map(re.escape, sorted(self.pairs, key=len, reverse=True)))
        return re.sub(pattern, lambda match: self.pairs[match[0]], text)


@transform("remove_punctuation")
class RemovePunctuation(_TextTransform):
    """Remove all but letters, digits, underscores and white space, in any script. It has no inverse.

    Example:
        remove_punctuation: {keys: [language_instruction]}
    """

    def change(self, text: str) -> str:
        return re.sub(r"[^\w\s]", "", text)


@transform("remove_prefix")
class RemovePrefix(_TextTransform):
    """Remove a label such as `task: ` from the start of text. Text without one is kept. It has no inverse.

    Example:
        remove_prefix: {keys: [language_instruction]}
    """

    through: Literal["first", "last"] = option(
        "first", "Which separator ends the prefix. GR00T's checkpoints were trained with `last`."
    )
    separator: str = option(": ", "What ends a prefix: by default a colon and a space.", min_length=1)

    def change(self, text: str) -> str:
        return text.split(self.separator, 1 if self.through == "first" else -1)[-1]


@transform("ensure_suffix")
class EnsureSuffix(_TextTransform):
    """Add an ending to text that does not have it yet. It has no inverse.

    Example:
        ensure_suffix: {keys: [language_instruction], suffix: "\\n"}
    """

    suffix: str = option(about="The ending.", min_length=1)

    def change(self, text: str) -> str:
        return text.removesuffix(self.suffix) + self.suffix


@transform("template")
class Template(Transform):
    """Put text into a prompt, perhaps beside the values of other fields. It has no inverse.

    Example:
        template: {keys: [language_instruction], text: "In: What action should the robot take to {}?\\nOut:"}
    """

    keys: Keys = option(about="Names or globs.")
    text: str = option(
        about="`{}` stands for the field's text, and `{KEY}` for any field, with spaces between its values. "
        "Write `{{` and `}}` for braces."
    )

    def bind(self, schema: Schema) -> Iterable[Part]:
        names = self._names(schema)
        fields = pick_text(schema, self.keys)
        for position, field in enumerate(fields):
            others = [schema[name] for name in names if name not in ("", field.key)]
            for other in others:
                if other.is_picture or other.dtype == "opaque":
                    raise UsageError(f"{other.key!r} is {other.describe()}, which cannot be written into a prompt.")
                if other.window not in ((), field.window):
                    raise UsageError(f"{other.key!r} has other time axes than {field.key!r}. Window both alike.")
                if other in fields[:position]:
                    raise UsageError(f"{other.key!r} is both filled in and changed. Give each key a step of its own.")
            yield Compute(field, [field, *others], partial(self._fill_all, field, others), takes="columns")

    def _names(self, schema: Schema) -> list[str]:
        matches = [match for match in _PLACEHOLDER.finditer(self.text) if match[0] not in ("{{", "}}")]
        if any(match[1] is None for match in matches):
            raise UsageError("the text has a brace without its partner. Write {{ or }} for a brace itself.")
        if not matches:
            raise UsageError("the text has no {}, so the field's own text would be lost. Say where it goes.")
        return list(dict.fromkeys(match[1] for match in matches))

    def _fill_all(self, field: Field, others: Sequence[Field], values: Array, *beside: Array) -> Array:
        columns = {other.key: elements(column, other) for other, column in zip(others, beside, strict=True)}
        filled = []
        for position, cell in enumerate(values.flat):
            written = {key: _write(column[position * len(column) // values.size]) for key, column in columns.items()}
            filled.append(_each_string(partial(self._fill, written), cell))
        return box(filled, values.shape)

    def _fill(self, written: Mapping[str, str], own: str) -> str:
        return _PLACEHOLDER.sub(
            lambda match: match[0][0] if match[1] is None else written.get(match[1], own), self.text
        )


def _write(element: Any) -> str:
    if element is None or isinstance(element, str):
        return element or ""
    return " ".join(map(_write, element) if isinstance(element, list) else map(str, np.ravel(resolve(element))))


@transform("decode_text")
class DecodeText(Transform):
    """Read text that is stored as UTF-8 bytes padded with zeros, as in language_table. The inverse is exact.

    Example:
        decode_text: {keys: [observation/instruction]}
    """

    keys: Keys = option(about="Names or globs of integer fields, with the bytes on their last axis.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in schema.match(self.keys):
            if "int" not in field.dtype or not field.shape:
                raise UsageError(f"{field.key!r} is {field.describe()}, and the step takes rows of integers.")
            text = field.derive(kind="text", dtype="string", shape=field.shape[:-1])
            yield Compute(text, [field], _from_bytes)
            yield Undo(Compute(field, [text], partial(_all_to_bytes, field), takes="columns"))


def _from_bytes(values: Array) -> Any:
    if values.ndim > 1:
        return [_from_bytes(row) for row in values]
    if values.dtype.itemsize > 1 and len(odd := values[(values < 0) | (values > 255)]):
        raise DataError(f"it holds {odd[0]}, which is no byte. Are these token ids?")
    try:
        return values.astype(np.uint8).tobytes().rstrip(b"\0").decode()
    except UnicodeDecodeError as error:
        raise DataError(f"byte {error.start} is not valid UTF-8 ({error.reason}). Decode it with `map`.") from None


def _all_to_bytes(field: Field, values: Array) -> Array:
    return box((_to_bytes(field, cell) for cell in values.flat), lead_shape(values, field))


def _to_bytes(field: Field, cell: Any) -> Array:
    if isinstance(cell, list):
        return np.array([_to_bytes(field, item) for item in cell], field.dtype)
    data = (cell or "").encode()
    width = field.shape[-1] or len(data)
    if len(data) > width:
        raise DataError(f"the text takes {len(data)} bytes, and the field holds {width}. Shorten it.")
    return np.frombuffer(data.ljust(width, b"\0"), np.uint8).astype(field.dtype)
