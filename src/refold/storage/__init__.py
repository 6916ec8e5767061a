"""All file access goes through `Location`: a path on a disk, or a URL. Callers can do only what a bucket can."""

from refold.storage.location import FileInfo, Location, Lock, PathLike, Ranges, final_name
from refold.storage.paths import as_location

__all__ = ["FileInfo", "Location", "Lock", "PathLike", "Ranges", "as_location", "final_name"]
