"""The one module that imports PyTorch, and only when `Loader.torch_iterable` is called."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.utils.data import IterableDataset, get_worker_info


class _Loader(Protocol):
    def __len__(self) -> int: ...

    def state_dict(self) -> dict[str, Any]: ...

    def _batches(self, epoch: int, numbers: Sequence[int]) -> Iterator[dict[str, Any]]: ...


class Batches(IterableDataset):  # type: ignore[misc]
    """Each worker process makes every n-th batch, so a DataLoader yields them in the loader's own order.

    It starts where the loader stood. Call `set_epoch` before each further epoch, as with a DistributedSampler.
    """

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader
        state = loader.state_dict()
        # In shared memory, so that persistent workers see it change.
        self._position = torch.tensor([state["epoch"], state["batches"]]).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._position[0]:
            self._position[:] = torch.tensor([epoch, 0])

    def state_dict(self, batches: int) -> dict[str, Any]:
        """The loader's state once the training loop has taken this many batches of the current iteration."""
        epoch, first = self._position.tolist()
        return {**self._loader.state_dict(), "epoch": epoch, "batches": first + batches}

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        offset, step = (worker.id, worker.num_workers) if worker else (0, 1)
        epoch, first = self._position.tolist()
        return self._loader._batches(epoch, range(first + offset, len(self._loader), step))
