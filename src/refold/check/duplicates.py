"""Episodes with the same content, in one split or in two."""

from __future__ import annotations

from array import array
from collections.abc import Iterator

import numpy as np

from refold.check.block import BlockResult
from refold.check.findings import Finding


class Duplicates:
    """Holds 16 bytes for each episode."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._seen: dict[str, tuple[array[int], array[int]]] = {}

    def add(self, result: BlockResult) -> None:
        digests, episodes = self._seen.setdefault(result.span.split, (array("Q"), array("q")))
        digests.extend(result.digests.tolist())
        episodes.extend(result.locate(np.arange(len(result.digests)))[0].tolist())

    def findings(self) -> Iterator[Finding]:
        # Training data comes first, so that the copy to leave out is the other split's.
        splits = sorted(self._seen, key=lambda split: split != "train")
        if not splits:
            return
        digests, episodes = (np.concatenate([self._seen[split][part] for split in splits]) for part in (0, 1))
        owners = np.repeat(np.arange(len(splits)), [len(self._seen[split][0]) for split in splits])
        _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
        for copy in np.flatnonzero(firsts[groups] != np.arange(len(digests))).tolist():
            first = firsts[groups[copy]]
            split, original = splits[owners[copy]], f"{self._noun} {episodes[first]}"
            if owners[first] != owners[copy]:
                message = f"It equals {original} of {splits[owners[first]]!r}, so a score on {split!r} will flatter."
                yield Finding("split-leak", message, split, int(episodes[copy]))
            elif episodes[first] != episodes[copy]:  # Or else `--split` has named it twice.
                yield Finding("duplicate-episode", f"It equals {original}.", split, int(episodes[copy]))
