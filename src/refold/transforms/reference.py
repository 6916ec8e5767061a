"""A transform's documentation, read from its class, for the command and the manual."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from refold.transforms.base import Transform

_WORDS = {bool: "true or false", int: "integer", float: "number", str: "text", tuple: "list", list: "list"}


class OptionReference(NamedTuple):
    name: str
    values: str
    default: str
    about: str


class Reference(NamedTuple):
    text: str
    example: str
    options: list[OptionReference]

    @property
    def headline(self) -> str:
        return self.text.split("\n")[0].split(". ")[0].rstrip(".")


def describe(cls: type[Transform]) -> Reference:
    text, _, example = inspect.cleandoc(cls.__doc__ or "").partition("Example:")
    # `keys`, then the class's own options, then those that it inherits.
    order = ["keys", *(name for base in cls.__mro__ for name in inspect.get_annotations(base))]
    options = []
    for name, info in sorted(cls.model_fields.items(), key=lambda item: order.index(item[0])):
        default = "optional" if info.default in (None, ()) else f"default {json.dumps(info.default, default=str)}"
        default = "required" if info.is_required() else default.replace('"', "")
        options.append(OptionReference(info.alias or name, _values(info.annotation), default, info.description or ""))
    return Reference(text.strip(), example.strip(), options)


def _values(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return ", ".join(map(str, arguments))
    if origin is Annotated:
        return _values(arguments[0])
    if origin in (tuple, list):
        return f"list of {_values(arguments[0])}" if get_origin(arguments[0]) is Literal else "list"
    if origin in (dict, Mapping) or hasattr(annotation, "model_fields"):
        return "mapping"
    if arguments:
        return " or ".join(dict.fromkeys(_values(argument) for argument in arguments if argument is not type(None)))
    return _WORDS.get(annotation, "any")
