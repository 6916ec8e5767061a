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
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from refold._version import __version__
from refold.data.dataset import Reader
from refold.engines.base import Worker
from refold.engines.user_modules import UserModules
from refold.errors import RefoldError, RefoldWarning, UsageError, redirect_all_warnings, redirect_warnings
from refold.storage.access import access_environment
from refold.utils.fingerprint import fingerprint
from refold.utils.threads import keep_freed_memory

_unpacked: dict[Any, Any] = {}


class Shipment(NamedTuple):
    version: str
    environment: Mapping[str, str]
    """Not in Ray's `runtime_env`, which Ray writes to its logs."""
    code: UserModules
    work: bytes


class Reply(NamedTuple):
    result: Any = None
    episodes: int = 0
    warnings: Sequence[Warning] = ()
    error: Exception | None = None


class _TrackingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Records the modules and the datasets that the pickle refers to."""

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


def pack(work: Any) -> Shipment:
    file = io.BytesIO()
    pickler = _TrackingPickler(file)
    try:
        pickler.dump(work)
        pickler.dump([(reader, _fingerprint_of(reader)) for reader in pickler.readers])
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"the work cannot be sent to Ray's workers ({error}). Define your own steps in a module, and import that."
        ) from None
    return Shipment(__version__, access_environment(), UserModules.of(pickler.modules), file.getvalue())


def _unpack(shipment: Shipment) -> Any:
    if shipment.version != __version__:
        raise UsageError(f"it has refold {__version__}, not {shipment.version}. Install the same on every node.")
    if "AWS_ACCESS_KEY_ID" in shipment.environment:  # The node's token would belong to another key.
        os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(shipment.environment)
    if fsspec_config := sys.modules.get("fsspec.config"):  # It reads the environment as it is imported.
        fsspec_config.set_conf_env(fsspec_config.conf)
    keep_freed_memory()
    try:
        shipment.code.install()
        with redirect_warnings():  # The user was told when the work was planned.
            unpickler = pickle.Unpickler(io.BytesIO(shipment.work))
            work, readers = unpickler.load(), unpickler.load()
    except ImportError as error:
        raise UsageError(f"your own steps cannot be imported ({error}). Install that on every node.") from None
    for reader, expected in readers:
        if _fingerprint_of(reader) != expected:
            raise UsageError(f"{reader.folder} holds other data here. Use a bucket, or a folder that all nodes share.")
    return work


def _fingerprint_of(reader: Reader) -> str:
    sizes = [reader.files.get(name, (None,))[0] for own in reader.shards.values() for s in own for name in s.files]
    return fingerprint([reader.shards, sizes])


def _work_of(reference: Any) -> Any:
    if reference not in _unpacked:
        _unpacked.clear()
        try:
            _unpacked[reference] = _unpack(ray.get(reference))
        except RefoldError as error:
            raise UsageError(f"on the Ray node {socket.gethostname()}: {error}") from None
    return _unpacked[reference]


def do_nothing(work: Any, task: None, worker: Worker) -> None:
    """A task for which it is enough to have unpacked the shipment."""


def serve(shipment: Sequence[Any], do: Callable[[Any, Any, Worker], Any], task: Any) -> Reply:
    """Errors and warnings go back as values, so that the user sees them as the local engine shows them."""
    worker = Worker()
    caught: list[Warning] = []
    with redirect_all_warnings(caught.append):
        try:
            reply = Reply(do(_work_of(shipment[0]), task, worker), worker.episodes)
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
    # Another library's class may not exist where the reply is read.
    return reply._replace(warnings=[w if type(w) is RefoldWarning else UserWarning(str(w)) for w in caught])
