"""The statistics that older checkpoints keep among their weights.

The safetensors library reads a whole file, or maps one on this disk. Here only the header and a few short tensors are
read, so the weights need not be fetched.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from refold.errors import DataError
from refold.storage import Location
from refold.transforms.vector.statistics_files import Entry
from refold.utils import limits

WEIGHTS_FILE = "model.safetensors"

# A base model that was trained on several robots puts each one's name before `buffer`.
_BUFFER = re.compile(r"(?:.*\.)?(?:normalize_inputs|unnormalize_outputs)\.(?:(.+)[._])?buffer[._](.+)\.(\w+)")
_DTYPES = {"F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8"}


def statistics_among_weights(file: Location, features: Iterable[str]) -> dict[str, Entry]:
    """By feature, and as `ROBOT.buffer.FEATURE` where they are filed under a robot."""
    if (info := file.info()) is None:
        raise DataError("it has neither processor files nor weights to take statistics from. Restore them.", file=file)
    keys = {key.replace(".", "_"): key for key in features}
    entries: dict[str, dict[str, Any]] = {}
    try:
        start = 8 + int.from_bytes(file.read(0, 8), "little")
        if start > min(info.size, limits.METADATA_BYTES):
            raise ValueError("its header is longer than the file")
        header = json.loads(file.read(8, start - 8))
        header.pop("__metadata__", None)
        if start + max(about["data_offsets"][1] for about in header.values()) > info.size:
            raise ValueError("it is cut short")
        for name, about in header.items():
            if match := _BUFFER.fullmatch(name):
                robot, key, statistic = match.groups()
                first, stop = about["data_offsets"]
                values = np.frombuffer(file.read(start + first, stop - first), _DTYPES[about["dtype"]])
                values = (values.astype("<u4") << 16).view("<f4") if about["dtype"] == "BF16" else values
                entry = entries.setdefault(f"{robot}.buffer." * bool(robot) + keys.get(key, key), {})
                entry[statistic] = values.reshape(about["shape"]).tolist()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"this is no whole safetensors file ({error}). Restore it.", file=file) from None
    return dict(entries)
