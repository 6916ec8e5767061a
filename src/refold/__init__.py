"""One recipe for robot-learning data: rewrite a dataset, feed training, run on the robot, and run backwards.

The names below, and `refold.testing`, are the public surface. Each is imported when it is first used, so that
the command starts quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from refold._version import __version__ as __version__

if TYPE_CHECKING:
    from refold.data.column import Column as Column
    from refold.data.dataset import Dataset as Dataset
    from refold.data.dataset import Reader as Reader
    from refold.data.dataset import Shard as Shard
    from refold.data.episode import Episode as Episode
    from refold.data.field import Field as Field
    from refold.data.schema import Schema as Schema
    from refold.errors import DataError as DataError
    from refold.errors import RefoldError as RefoldError
    from refold.errors import RefoldWarning as RefoldWarning
    from refold.errors import UsageError as UsageError
    from refold.errors import warn as warn
    from refold.formats.base import Format as Format
    from refold.formats.base import Writer as Writer
    from refold.formats.memory import from_episodes as from_episodes
    from refold.formats.opening import open as open
    from refold.loader.loader import Loader as Loader
    from refold.plugins import register as register
    from refold.recipe.mixture import Mixture as Mixture
    from refold.recipe.recipe import Recipe as Recipe
    from refold.rewriting.rewrite import rewrite as rewrite
    from refold.storage.location import Location as Location
    from refold.tokens.column_codes import ColumnCodes as ColumnCodes
    from refold.transforms.across_frames import AcrossFrames as AcrossFrames
    from refold.transforms.base import FieldTransform as FieldTransform
    from refold.transforms.base import FittedTransform as FittedTransform
    from refold.transforms.base import Transform as Transform
    from refold.transforms.ops import Compute as Compute
    from refold.transforms.ops import Keep as Keep
    from refold.transforms.ops import Move as Move
    from refold.transforms.ops import Note as Note
    from refold.transforms.ops import Undo as Undo
    from refold.transforms.ops import scratch as scratch

_MODULES = {
    "AcrossFrames": "transforms.across_frames",
    "Column": "data.column",
    "ColumnCodes": "tokens.column_codes",
    "Compute": "transforms.ops",
    "DataError": "errors",
    "Dataset": "data.dataset",
    "Episode": "data.episode",
    "Field": "data.field",
    "FieldTransform": "transforms.base",
    "FittedTransform": "transforms.base",
    "Format": "formats.base",
    "Keep": "transforms.ops",
    "Loader": "loader.loader",
    "Location": "storage.location",
    "Mixture": "recipe.mixture",
    "Move": "transforms.ops",
    "Note": "transforms.ops",
    "Reader": "data.dataset",
    "Recipe": "recipe.recipe",
    "RefoldError": "errors",
    "RefoldWarning": "errors",
    "Schema": "data.schema",
    "Shard": "data.dataset",
    "Transform": "transforms.base",
    "Undo": "transforms.ops",
    "UsageError": "errors",
    "Writer": "formats.base",
    "from_episodes": "formats.memory",
    "open": "formats.opening",
    "register": "plugins",
    "rewrite": "rewriting.rewrite",
    "scratch": "transforms.ops",
    "warn": "errors",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name == "testing":
            return importlib.import_module("refold.testing")
        if name not in _MODULES:
            raise AttributeError(f"module 'refold' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"refold.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*_MODULES, "testing", "__version__"]
