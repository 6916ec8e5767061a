"""The plugin through which lerobot reads a link: `--dataset.discover_packages_path=refold.lerobot`.

In a program of your own, `import refold.lerobot` before you open the link. Nothing else in refold imports lerobot.
"""

from refold.errors import UsageError
from refold.linking.metadata import STORAGE_FORMAT

try:
    from lerobot.datasets.storage import register_dataset_reader
except ImportError as error:
    raise UsageError(
        f"links need lerobot 0.7.1 or later ({error}). Run: pip install 'lerobot[training]>=0.7.1'"
    ) from error

register_dataset_reader(STORAGE_FORMAT, "refold.lerobot.reader")
