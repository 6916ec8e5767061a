"""What a cluster's worker is told about the work, and how it answers.

The work pickles as data: where the dataset lies, and the steps as a recipe file holds them. The worker opens
and plans for itself. Beside that go the user's own modules, and the variables that give access to storage.
"""

from __future__ import annotations

import io
import os
import pickle
import socket
import sys
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from refold._version import __version__
from refold.data.dataset import Reader
from refold.engines.base import Worker
from refold.engines.own_code import OwnCode
from refold.errors import RefoldError, RefoldWarning, UsageError
from refold.storage.access import access_environment
from refold.utils.fingerprint import fingerprint
from refold.utils.threads import keep_freed_memory

_briefed: dict[Any, Any] = {}


class Shipment(NamedTuple):
    version: str
    environment: Mapping[str, str]
    """Not in Ray's `runtime_env`, which Ray writes to its logs."""
    code: OwnCode
    work: bytes


class Reply(NamedTuple):
    result: Any = None
    episodes: int = 0
    warnings: Sequence[tuple[str, type[Warning]]] = ()
    error: Exception | None = None


class _NotingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the modules and the datasets that the pickle refers to."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.modules: set[str] = set()
        self.readers: list[Reader] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, type | types.FunctionType):
            self.modules.add(obj.__module__)
        elif isinstance(obj, Reader):
            self.readers.append(obj)
        return super().reducer_override(obj)


def write_briefing(work: Any) -> Shipment:
    file = io.BytesIO()
    pickler = _NotingPickler(file)
    try:
        pickler.dump(work)
        pickler.dump([(reader, _outline(reader)) for reader in pickler.readers])
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"the work cannot be sent to Ray's workers ({error}). Define your own steps in a module, and import that."
        ) from None
    return Shipment(__version__, access_environment(), OwnCode.of(pickler.modules), file.getvalue())


def _read_briefing(briefing: Shipment) -> Any:
    if briefing.version != __version__:
        raise UsageError(f"it has refold {__version__}, not {briefing.version}. Install the same on every node.")
    if "AWS_ACCESS_KEY_ID" in briefing.environment:  # The node's token would belong to another key.
        os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(briefing.environment)
    if fsspec_config := sys.modules.get("fsspec.config"):  # It reads the environment as it is imported.
        fsspec_config.set_conf_env(fsspec_config.conf)
    keep_freed_memory()
    try:
        briefing.code.install()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user was told when the work was planned.
            unpickler = pickle.Unpickler(io.BytesIO(briefing.work))
            work, readers = unpickler.load(), unpickler.load()
    except ImportError as error:
        raise UsageError(f"your own steps cannot be imported ({error}). Install that on every node.") from None
    for reader, outline in readers:
        if _outline(reader) != outline:
            raise UsageError(f"{reader.folder} holds other data here. Use a bucket, or a folder that all nodes share.")
    return work


def _outline(reader: Reader) -> str:
    sizes = [reader.files.get(name, (None,))[0] for own in reader.shards.values() for s in own for name in s.files]
    return fingerprint([reader.shards, sizes])


def _work_of(reference: Any) -> Any:
    if reference not in _briefed:
        _briefed.clear()
        try:
            _briefed[reference] = _read_briefing(ray.get(reference))
        except RefoldError as error:
            raise UsageError(f"on the Ray node {socket.gethostname()}: {error}") from None
    return _briefed[reference]


def stand_by(work: Any, task: None, worker: Worker) -> None:
    """A task for which it is enough to have read the briefing."""


def serve(briefing: Sequence[Any], do: Callable[[Any, Any, Worker], Any], task: Any) -> Reply:
    """Errors and warnings go back as values, so that the user sees them as the local engine shows them."""
    worker = Worker()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", RefoldWarning)
        try:
            reply = Reply(do(_work_of(briefing[0]), task, worker), worker.episodes)
        except PermissionError as error:
            message = f"on the Ray node {socket.gethostname()}, {error.strerror}"
            hint = (
                ". Nodes get your AWS_* keys, but no profile or credentials file"
                if "://" in str(error.filename)
                else ""
            )
            reply = Reply(error=PermissionError(error.errno, message + hint, error.filename))
        except (RefoldError, OSError) as error:
            reply = Reply(error=error)
    ours = [(str(each.message), RefoldWarning if each.category is RefoldWarning else UserWarning) for each in caught]
    return reply._replace(warnings=ours)
