"""One recording: the messages of its files, in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from refold.errors import DataError, located, warn
from refold.formats.bags import mcap, ros1, sqlite
from refold.formats.bags.container import ZSTD_MAGIC, Address, Channel, Container, TemporaryFolder, corrupt
from refold.formats.bags.finding import Bag
from refold.formats.bags.messages import Decoded, decode
from refold.storage import Location

_CONTAINERS: dict[bytes, Callable[[Location, Location], Container]] = {
    mcap.MAGIC: mcap.McapFile,
    ros1.MAGIC: ros1.Ros1File,
    sqlite.MAGIC: sqlite.SqliteFile,
}


class Stored(NamedTuple):
    """A message that can be read again."""

    container: Container
    channel: Channel
    address: Address

    def decode(self) -> Decoded:
        with located(file=self.container.origin):
            return decode(self.channel, self.container.fetch(self.address))


class Topic(NamedTuple):
    type: str
    messages: int
    rate: float | None


def plain_topic(name: str) -> str:
    return name.lstrip("/")


class Recording:
    def __init__(self, folder: Location, bag: Bag) -> None:
        self._folder, self._bag = folder, bag
        self.containers: list[Container] = []

    def _open(self, name: str) -> Container:
        origin = self._folder / name
        if not origin.exists():
            raise DataError("this part of the recording is missing. Restore it, or pass --skip-bad.")
        file, scratch = origin, None
        if origin.read(0, len(ZSTD_MAGIC)) == ZSTD_MAGIC:
            scratch = TemporaryFolder()
            file = scratch.copy(origin, is_compressed=True)
        head = file.read(0, 16)
        for magic, container in _CONTAINERS.items():
            if head.startswith(magic):
                opened = container(file, origin)
                opened.held = scratch
                return opened
        raise corrupt("it begins like no MCAP, SQLite or ROS 1 file")

    def messages(
        self, is_wanted: Callable[[Channel], bool], *, with_data: bool = True
    ) -> Iterator[tuple[int, Any, Stored]]:
        """Each with its log time and its bytes. Go through them once."""
        is_wanted = functools.cache(is_wanted)
        for name in self._bag.parts:
            with located(file=self._folder / name):
                self.containers.append(container := self._open(name))
                for channel, time, data, address in container.messages(is_wanted, with_data=with_data):
                    yield time, data, Stored(container, channel, address)
            if container.attachments:
                warn(f"{container.origin}: its attachments ({', '.join(container.attachments)}) are left out.")

    @property
    def types(self) -> dict[str, str]:
        """By topic, once the messages have been gone through."""
        return {channel.topic: channel.type for own in self.containers for channel in own.channels.values()}

    @property
    def metadata(self) -> dict[str, Any]:
        found: dict[str, Any] = {name: own for part in self.containers for name, own in part.metadata.items()}
        found.pop("rosbag2", None)  # It repeats metadata.yaml.
        custom = self._bag.about.get("custom_data")
        plain = (
            {str(k): str(v) for k, v in custom.items() if not isinstance(v, dict | list)}
            if isinstance(custom, dict)
            else {}
        )
        return found | ({"custom_data": plain} if plain else {})

    def topics(self) -> dict[str, Topic]:
        spans: dict[str, list[int]] = {}
        for time, _, stored in self.messages(lambda _: True, with_data=False):
            span = spans.setdefault(stored.channel.topic, [0, time, time])
            span[:] = span[0] + 1, min(span[1], time), max(span[2], time)
        topics = {}
        for topic, name in sorted(self.types.items()):
            count, first, last = spans.get(topic, (0, 0, 0))
            topics[topic] = Topic(name, count, (count - 1) * 1e9 / (last - first) if last > first else None)
        return topics
