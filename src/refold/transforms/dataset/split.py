"""Set episodes aside for validation."""

from __future__ import annotations

import hashlib

from refold.data.dataset import Dataset
from refold.errors import UsageError, suggest
from refold.transforms.base import DatasetStep, transform
from refold.transforms.options import option


@transform("split")
class Split(DatasetStep):
    """Move whole episodes, chosen by a seed, into the splits `val` and `test` of a rewrite's output. It has no inverse.

    They are chosen among the source's episodes, before any filter or fit, wherever the step stands.

    Example:
        split: {val: 0.2, seed: 0}
    """

    val: float = option(0.1, "The share of the episodes for `val`, or from 1 on their number.", ge=0)
    test: float = option(0, "The same for `test`.", ge=0)
    seed: int = option(0, "The same seed chooses the same episodes, in every release.")
    source: str | None = option(None, "The split to take them from. By default `train`, or the only one.", alias="from")

    def assign(self, dataset: Dataset) -> tuple[str, dict[str, list[int]]]:
        if not self.val and not self.test:
            raise UsageError("it would move no episode. Give `val` or `test` a share.")
        sizes = dataset.splits
        source = self.source or (next(iter(sizes)) if len(sizes) == 1 else "train")
        if source not in sizes:
            raise UsageError(f"no split {source!r} to take them from. {suggest(source, sizes)}")
        total = sizes[source]
        # A hash, since numpy does not promise its generators' streams.
        order = sorted(range(total), key=lambda position: hashlib.sha256(f"{self.seed}/{position}".encode()).digest())
        moves = {}
        for name, share in (("val", self.val), ("test", self.test)):
            if share and name in sizes:
                raise UsageError(f"there is a split {name!r} already. Leave it out with --split, or set `{name}: 0`.")
            if share:
                count = max(1, round(share * total if share < 1 else share))
                moves[name], order = order[:count], order[count:]
        if not order:
            raise UsageError(f"none of the {total} episodes of {source!r} would be left. Choose a smaller share.")
        return source, moves
