"""The messages of a ROS 2 bag's SQLite file."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from refold.formats.bags.container import Address, Channel, Container, Message, TemporaryFolder, corrupt
from refold.storage import Location
from refold.storage.disk import OnDisk

MAGIC = b"SQLite format 3\0"


class SqliteFile(Container):
    def __init__(self, file: Location, origin: Location) -> None:
        super().__init__(file, origin)
        log = file.parent / f"{file.name}-wal"
        has_log = bool((info := log.info()) and info.size)
        # SQLite needs a disk, and folds a killed recorder's log into the file, which must not happen to the source.
        if has_log or not isinstance(file, OnDisk):
            self._scratch = TemporaryFolder()
            file = self._scratch.copy(file)
        self._address = f"{file.path.absolute().as_uri()}?mode=ro&immutable=1"
        if has_log:
            self._scratch.copy(log)
            with self._connected(str(file.path.as_uri())) as database:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def _connected(self, address: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(address, uri=True)) as database:
                yield database
        except sqlite3.DatabaseError as error:
            raise corrupt(error) from None

    def messages(self, is_wanted: Callable[[Channel], bool], *, with_data: bool = True) -> Iterator[Message]:
        with self._connected(self._address) as database:
            # A view under such a name would be a query from the dataset.
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not tables >= {"topics", "messages"}:
                raise corrupt("it lacks the tables `topics` and `messages`")
            definitions = {}
            if "message_definitions" in tables:
                rows = database.execute(
                    "SELECT topic_type, encoding, encoded_message_definition FROM message_definitions"
                )
                definitions = {name: (language, str(text).encode()) for name, language, text in rows}
            for number, topic, name, encoding in database.execute(
                "SELECT id, name, type, serialization_format FROM topics"
            ):
                self.channels[number] = Channel(str(topic), str(name), str(encoding), *definitions.get(name, ("", b"")))
            wanted = ", ".join(str(int(number)) for number, channel in self.channels.items() if is_wanted(channel))
            payload = "data" if with_data else "NULL"
            query = f"SELECT id, topic_id, timestamp, {payload} FROM messages WHERE topic_id IN ({wanted})"
            for row, number, time, data in database.execute(query):
                yield self.channels[number], time, data or b"", (None, row, 0)

    def fetch(self, address: Address) -> Any:
        with self._connected(self._address) as database:
            return database.execute("SELECT data FROM messages WHERE id = ?", [address[1]]).fetchone()[0]
