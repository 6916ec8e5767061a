"""A lock for storage that has none: a file that its holder keeps changing.

A newcomer watches the file, and takes it over if it stays the same. No clocks are compared. A holder that
stalls for that long has lost the lock, and finds out when it next asks.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from contextlib import suppress

from refold.errors import UsageError
from refold.storage.location import Location

BEAT_SECONDS = 2.0  # Google Cloud Storage takes one write a second to an object.
_MISSED_BEATS = 4


class Lease:
    def __init__(self, file: Location) -> None:
        self._file = file
        self._holder = os.urandom(8).hex().encode()
        self._beats = itertools.count()
        self._is_taken = False
        self._ending = threading.Event()
        self._heart = threading.Thread(target=self._keep, name="refold-lease", daemon=True)

    def __enter__(self) -> Lease:
        if self._is_free():
            try:
                self._beat()
            except PermissionError as error:  # The first write, so this is a wrong key and no passing fault.
                raise UsageError(f"{error.strerror}.", file=self._file) from None
            self._is_taken = True
            self._heart.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._ending.set()
        # Where the storage has failed, asking it again would only keep the user waiting.
        if self._is_taken and not isinstance(error, OSError):
            self._heart.join()
            if self.is_held():
                self._file.remove()

    def is_held(self) -> bool:
        self._is_taken = self._is_taken and (self._content() or b"").startswith(self._holder)
        return self._is_taken

    def _content(self) -> bytes | None:
        try:
            return self._file.read()
        except FileNotFoundError:
            return None

    def _is_free(self) -> bool:
        first = content = self._content()
        deadline = time.monotonic() + BEAT_SECONDS * _MISSED_BEATS
        while content == first and content is not None and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            content = self._content()
        return content in (None, first)

    def _beat(self) -> None:
        self._file.write(b"%s %012d\n" % (self._holder, next(self._beats)))

    def _keep(self) -> None:
        while self._is_taken and not self._ending.wait(BEAT_SECONDS):
            with suppress(OSError):  # The work itself meets any fault that lasts.
                if self.is_held():
                    self._beat()
