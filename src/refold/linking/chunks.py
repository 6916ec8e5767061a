"""Chunks must mean what the recipe means: which ones a link gives, and which it refuses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from refold.errors import UsageError, listing, located
from refold.recipe.plan import Plan
from refold.transforms.time.window import Window

Offsets = Sequence[int]
"""The frames of a chunk, counted from the present one."""


def refuse_what_no_trainer_takes(plan: Plan) -> None:
    for step in plan.steps:
        with located(step=step.label):
            if step.is_random:
                raise UsageError(
                    "a link gives the same item every time, so it takes no random step. Remove it, and let the "
                    "trainer augment the pictures: --dataset.image_transforms.enable=true"
                )
            if step.scope == "batch":
                raise UsageError("it needs a whole batch, and a link gives single items. Give it a fixed size.")
    for key, (early, _) in plan.stepwise.items():
        raise UsageError(
            f"it comes before the window on {key!r}, so each step of a chunk would be relative to its own state, "
            "while `invert` adds the present one. Move it after `window`.",
            step=early,
        )
    for key, field in plan.schema.items():
        label = plan.lineage[key].computed_by if key in plan.lineage else None
        if key in plan.whole_windows or len(field.window) > 1:
            raise UsageError(f"lerobot takes {key!r} as one chunk of numbers. Remove this step.", step=label)
        if label and field.kind == "image" and (field.channels_first or field.dtype != "uint8"):
            raise UsageError(f"lerobot takes {key!r} as bytes, and scales them itself. Remove `to_float`.", step=label)


def chunks_in(plan: Plan) -> dict[str, Offsets]:
    """For each output that has a window."""
    found: dict[str, Offsets] = {}
    for listed, step in zip(plan.listed, plan.steps, strict=True):
        for op in step.ops:
            if isinstance(window := listed.transform, Window):
                offsets = range(-window.history * window.stride, window.future * window.stride, window.stride)
                found |= dict.fromkeys(op.flows, offsets)
            else:
                found |= {key: found[read] for key, reads in op.flows.items() for read in reads[::-1] if read in found}
    for key, field in plan.schema.items():
        if field.window and (len(found.get(key, ())),) != field.window:
            raise UsageError(f"it is not known which frames the chunk of {key!r} holds. Make it with `window`.")
    return {key: found[key] for key, field in plan.schema.items() if field.window}


def refuse_other_chunks(
    asked: Mapping[str, Offsets], chunks: Mapping[str, Offsets], per_frame_deltas: Mapping[str, str]
) -> None:
    for key, offsets in chunks.items():
        if list(asked.get(key, ())) != list(offsets):
            theirs = f"the frames {_describe(asked[key])}" if key in asked else "no chunk"
            raise UsageError(
                f"the trainer asks for {theirs} of {key!r}, and the link's recipe and statistics are for the frames "
                f"{_describe(offsets)}. Give the policy that chunk, as with --policy.chunk_size, or change the "
                "recipe's `window` and link again."
            )
    for key, label in per_frame_deltas.items():
        if list(asked.get(key, [0])) != [0]:
            raise UsageError(
                f"the trainer asks for chunks of {key!r}, but {label} made each frame relative to its own state, so "
                f"the robot could not undo a chunk. Link the recordings with `window: {{keys: [action], future: "
                f"{len(asked[key])}}}` before `delta`."
            )


def _describe(offsets: Offsets) -> str:
    is_run = len(offsets) > 2 and list(offsets) == list(range(offsets[0], offsets[-1] + 1))
    return f"{offsets[0]} to {offsets[-1]}" if is_run else listing(offsets, 6)
