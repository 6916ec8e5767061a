"""The transform between two named frames, from the tree that `/tf` and `/tf_static` describe."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from refold import rotations
from refold.data.field import last_name
from refold.data.values import Array
from refold.errors import DataError, suggest
from refold.formats.bags.container import corrupt
from refold.formats.bags.messages import POSE_NAMES, Decoded, frame_of, pose_in, stamp_of
from refold.formats.bags.streams import Stream


def holds_transforms(type_name: str) -> bool:
    return last_name(type_name) in ("TFMessage", "tfMessage", "FrameTransform", "FrameTransforms")


class FrameTree:
    def __init__(self) -> None:
        self._edges: dict[str, dict[str, Stream]] = {}
        """By child and then by parent: the child's pose in the parent."""

    def add(self, topic: str, log: int, message: Decoded) -> None:
        for each in message.get("transforms", [message]):
            pose = pose_in(each.get("transform", each))
            if pose is None or "child_frame_id" not in each:
                raise corrupt(f"a message of {topic} holds no transform")
            child, parent = (
                name.lstrip("/") for name in (each["child_frame_id"], each.get("parent_frame_id") or frame_of(each))
            )
            parents = self._edges.setdefault(child, {})
            if parent not in parents:
                label = f"{topic} ({parent} to {child})"
                parents[parent] = Stream(label, label, POSE_NAMES, is_constant=topic.endswith("tf_static"))
            parents[parent].add(log, stamp_of(each), np.array(pose[1], np.float64))

    def chain(self, base: str, frame: str) -> tuple[list[Stream], list[Stream]]:
        """The edges from their nearest common ancestor down to each."""
        known = {*self._edges, *(parent for parents in self._edges.values() for parent in parents)}
        for name in (name for name in (base, frame) if name not in known):
            raise DataError(f"no transform names the frame {name!r}. {suggest(name, sorted(known))}")
        ours, theirs = dict(self._ancestors(base)), dict(self._ancestors(frame))
        common = next((name for name in ours if name in theirs), None)
        if common is None:
            raise DataError(f"no chain of transforms joins {base!r} and {frame!r}. Choose frames of one tree.")
        return self._edges_of(ours[common]), self._edges_of(theirs[common])

    def _ancestors(self, frame: str) -> Iterator[tuple[str, list[str]]]:
        """Each with the frames below it on the way."""
        below: list[str] = []
        while frame not in below:
            yield frame, below
            below, frame = [frame, *below], next(iter(self._edges.get(frame, [frame])))

    def _edges_of(self, children: Sequence[str]) -> list[Stream]:
        for child in (child for child in children if len(self._edges[child]) > 1):
            raise DataError(f"the frame {child!r} has more than one parent: {', '.join(self._edges[child])}.")
        edges = [next(iter(self._edges[child].values())) for child in children]
        for edge in edges:  # Foxglove has no topic for what is static, and sends that once.
            edge.is_constant |= len(edge.values) == 1
        return edges


def relative_pose(to_base: Sequence[Array], to_frame: Sequence[Array], length: int) -> Array:
    """Of the frame in the base, from the poses along both chains, each with a row for every time."""
    (origin, turn), (position, rotation) = _composed(to_base, length), _composed(to_frame, length)
    back = rotations.inverse(turn)
    return np.concatenate([rotations.rotate(back, position - origin), rotations.multiply(back, rotation)]).T


def _composed(poses: Sequence[Array], length: int) -> tuple[Array, Array]:
    position, rotation = np.zeros((3, length)), np.tile([[0.0], [0], [0], [1]], length)
    for pose in poses:
        position = position + rotations.rotate(rotation, pose.T[:3])
        rotation = rotations.multiply(rotation, rotations.to_quaternions(pose.T[3:], "quat_xyzw"))
    return position, rotation
