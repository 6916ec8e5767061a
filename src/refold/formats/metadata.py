from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from refold.errors import MetadataError, RefoldError, located
from refold.storage import Location


@contextmanager
def reading(file: Location, written_by: str) -> Iterator[None]:
    """Metadata of the wrong structure shows up as Python's own errors, wherever it is first touched."""
    with located(file=file):
        try:
            yield
        except RefoldError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise MetadataError(f"this is not what {written_by} writes ({cause}). Restore the file.") from None
