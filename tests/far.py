"""`far://`: storage in memory that notes each request, and fails on demand. Real buckets are in `conformance/scale`."""

from pathlib import Path
from typing import ClassVar

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


class Far(MemoryFileSystem):
    protocol = "far"
    store: ClassVar[dict] = {}
    pseudo_dirs: ClassVar[list] = [""]
    reads: ClassVar[list] = []
    """The name and the size of each."""
    before_read: ClassVar[list] = []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("far://").rpartition("@host")[2])

    def cat_file(self, path, start=None, end=None, **options):
        for hook in self.before_read:
            hook(path)
        data = super().cat_file(path, start, end, **options)
        self.reads.append((path.rpartition("/")[2], len(data)))
        return data


fsspec.register_implementation("far", Far, clobber=True)


def upload(folder, url):
    for file in Path(folder).rglob("*"):
        if file.is_file():
            Far().pipe_file(f"{url}/{file.relative_to(folder)}", file.read_bytes())
    return url


def download(url):
    prefix = Far._strip_protocol(url) + "/"
    return {name.removeprefix(prefix): Far().cat_file(name) for name in Far().find(url)}


def empty():
    for state in (Far.store, Far.reads, Far.before_read):
        state.clear()
    del Far.pseudo_dirs[1:]
