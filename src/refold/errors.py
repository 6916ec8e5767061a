"""Errors that say where they happened. Each layer adds the part of the place that it knows."""

from __future__ import annotations

import difflib
import importlib
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from types import TracebackType
from typing import Any, Literal

Cause = Literal[
    "checksum", "undecodable", "mismatch", "out of step", "constant", "enlarged", "truncated", "clamped", "skipped"
]
"""The kind of a fault, so that `refold check` need not read messages. A mismatch is one of data and metadata."""

_PLACE_FORMATS = {
    "source": "source {!r}",
    "file": "{}",
    "line": "line {}",
    "split": "split {!r}",
    "episode": "episode {}",
    "rows": "rows {0[0]} to {0[1]}",
    "sample": "sample {}",
    "step": "{}",
    "field": "field {!r}",
    "frame": "frame {}",
}


def describe_place(**place: Any) -> str:
    return ", ".join(form.format(place[name]) for name, form in _PLACE_FORMATS.items() if place.get(name) is not None)


class RefoldError(Exception):
    """Base of refold's errors. `place` holds whichever of file, split, episode, step, field, frame apply."""

    def __init__(self, message: str, *, cause: Cause | None = None, **place: Any) -> None:
        super().__init__(message)
        self.message = message
        self.cause = cause
        self.place = place

    def __str__(self) -> str:
        where = describe_place(**self.place)
        return f"{where}: {self.message}" if where else self.message


class DataError(RefoldError, ValueError):
    """The data is damaged, or is not what its schema says. The command exits with 1."""


class MetadataError(DataError):
    """A fault of the dataset as a whole, which skipping episodes would not fix."""


class UsageError(RefoldError, ValueError):
    """The call or the recipe is wrong. The command exits with 2."""


class MissingKeyError(UsageError, KeyError):
    """Also a KeyError, so that schemas and episodes behave as mappings do."""


class ChoiceNeeded(UsageError):
    """A source that opens only once the user has chosen from it. The message lists what there is, as do `facts`."""

    facts: Any = None


class RefoldWarning(UserWarning):
    """Something that the user should know, and that does not stop the work. Its text names its own place."""

    def __init__(self, message: str, *, cause: Cause | None = None, **place: Any) -> None:
        super().__init__(message)
        self.cause = cause
        self.place = place


class located:
    """Add to the place of any refold error raised inside. What an inner layer said is kept."""

    __slots__ = ("place",)

    def __init__(self, **place: Any) -> None:
        self.place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, RefoldError):
            error.place = {**self.place, **error.place}


Listener = Callable[[Warning], object]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def warn(message: str | Warning, *, cause: Cause | None = None, **place: Any) -> None:
    """Tell the user of something that does not stop the work, as a `RefoldWarning`."""
    warning = message if isinstance(message, Warning) else RefoldWarning(message, cause=cause, **place)
    if listener := _listener.get():
        listener(warning)
    else:
        warnings.warn(warning, stacklevel=3)


@contextmanager
def redirect_warnings(listener: Listener | None = None) -> Iterator[Listener]:
    """Hand each different warning from `warn` to `listener`, or drop it if there is none.

    This holds for the calling thread and the work that it gives to a `ThreadPool`, and for no other thread.
    """
    heard: dict[str, Warning] = {}

    def once(warning: Warning) -> None:
        if listener and heard.setdefault(str(warning), warning) is warning:
            listener(warning)

    token = _listener.set(once)
    try:
        yield once
    finally:
        _listener.reset(token)


@contextmanager
def overhear_warnings(listener: Listener) -> Iterator[None]:
    """Like `redirect_warnings`, but each also goes where it would have gone."""
    outside = copy_context()

    def both(warning: Warning) -> None:
        listener(warning)
        outside.copy().run(warn, warning)

    with redirect_warnings(both):
        yield


@contextmanager
def redirect_all_warnings(listener: Listener) -> Iterator[None]:
    """The same for `warnings.warn` too, which plugins and libraries call.

    Python has only a process-wide hook for that, so this is for code that owns its process: the command, a Ray worker.
    """
    with redirect_warnings(listener) as outermost, warnings.catch_warnings():

        def show(message: Any, *_: Any, **__: Any) -> None:
            (_listener.get() or outermost)(message)

        warnings.simplefilter("always", RefoldWarning)
        warnings.showwarning = show
        yield


def describe_exception(error: BaseException) -> str:
    """For an error in a user's code, whose traceback the command does not show."""
    line = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (raised at {line.filename}:{line.lineno})"


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short where there are many."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str, keep: str = "") -> str:
    """With control characters spelt out, so that text from data cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice closest to `word`, or else lists the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    wanted = str(word).lower()
    # A key given without its folders, or with the `steps/` that RLDS stores, is closer than any misspelling.
    close = [c for c in by_lower_case if c.endswith((f"/{wanted}", f".{wanted}")) or wanted == f"steps/{c}"]
    close = close or difflib.get_close_matches(wanted, by_lower_case, n=1)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"Choose from: {listing(by_lower_case.values(), 40)}." if by_lower_case else "There are none."


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs the '{extra}' extra ({error}). In refold's folder, run: pip install '.[{extra}]'"
        ) from error
