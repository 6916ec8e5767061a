"""The feature tree for an output schema. What did not change is declared exactly as the source declared it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

from refold.data.field import EPISODE_PREFIX, Field, Shape
from refold.data.schema import Schema
from refold.errors import UsageError
from refold.formats.rlds.layout import STEPS, Leaf, leaves_of
from refold.formats.rlds.tree import Node, make_node, shape_node
from refold.media.codecs import IMAGE_FORMATS, can_hold


def _group(children: Node | None = None) -> Node:
    return make_node("FeaturesDict", {"features": children or {}})


def build_tree(schema: Schema, source_tree: Node | None) -> Node:
    tree = copy.deepcopy(source_tree) or _group({STEPS: make_node("Dataset", {"feature": _group(), "length": "-1"})})
    declared = {key: _leaf_node(field) for key, field in schema.items()}
    in_place = {
        leaf.path: declared.pop(leaf.key)[0]
        for leaf in leaves_of(tree)
        if leaf.key in declared and declared[leaf.key][1] == leaf.lists
    }
    steps = tree["featuresDict"]["features"][STEPS]
    _update(tree, (), in_place)
    tree["featuresDict"]["features"][STEPS] = steps
    if not any(path[0] == STEPS for path in in_place) or "featuresDict" not in steps["sequence"]["feature"]:
        steps["sequence"]["feature"] = in_place.get((STEPS,), _group())
    # Shorter keys first, so that `a` is a leaf before `a/b` asks for a group of that name.
    for key, (node, lists) in sorted(declared.items()):
        for length in reversed(lists):
            node = make_node("Sequence", {"feature": node, "length": str(-1 if length is None else length)})
        if key.startswith(EPISODE_PREFIX):
            names = key.removeprefix(EPISODE_PREFIX).split("/")
            if names[0] == STEPS:
                raise UsageError(f"in RLDS, {key!r} would collide with the steps. Rename it.")
            _insert(tree, names, node)
        else:
            _insert(steps["sequence"]["feature"], key.removeprefix(f"{STEPS}/").split("/"), node)
    return tree


def _update(node: Node, path: tuple[str, ...], leaves: Mapping[tuple[str, ...], Node]) -> Node | None:
    """Swap in the given leaves and remove the others, along with the groups that this empties."""
    if "sequence" in node:
        node["sequence"]["feature"] = (inner := _update(node["sequence"]["feature"], path, leaves)) or _group()
        return node if inner else None
    if "featuresDict" not in node:
        return leaves.get(path)
    before = node["featuresDict"]["features"]
    updated = {name: _update(child, (*path, name), leaves) for name, child in before.items()}
    node["featuresDict"]["features"] = after = {name: child for name, child in updated.items() if child}
    return node if after or not before else None


def _insert(group: Node, names: Sequence[str], node: Node) -> None:
    if "featuresDict" not in group:
        raise UsageError("the steps of this dataset are a single value, so no field can be added beside it.")
    children = group["featuresDict"]["features"]
    if len(names) > 1 and "featuresDict" in children.setdefault(names[0], _group()):
        _insert(children[names[0]], names[1:], node)
        return
    # Where a name is taken by something that is no group, the rest of the key stays one name with slashes.
    name = "/".join(names)
    if name in children and children[name].get("featuresDict", {}).get("features") != {}:
        raise UsageError(f"in RLDS, {name!r} cannot be both a field and a group of fields. Rename one of them.")
    children[name] = node


def _leaf_node(field: Field) -> tuple[Node, Shape]:
    """The node of one item, and the lengths of the sequences around it."""
    native = field.native.get("rlds", {})
    old: Node = native.get("node", {})
    old_lists = tuple(native.get("lists", ()))
    if old:
        was = Leaf(("x",) if field.per_episode else (STEPS, "x"), old, old_lists).field()
        same = (was.dtype, was.shape, native["encoding"]) == (field.dtype, field.shape, field.encoding)
        declared = was.encoding if "encodingFormat" in old.get("image", {}) else None
        same = same and (declared == field.encoding or not field.encoding_chosen)
        if same and (field.kind == "category" or "classLabel" not in old):
            return old, old_lists
    lists = field.shape[: len(old_lists)] if len(field.shape) >= len(old_lists) else ()
    if field.dtype == "string" and field.is_ragged:
        lists = (None,) * len(field.shape)
    elif not field.per_episode:
        lists = (None,) * len(lists)  # TFDS cannot read a sequence of fixed length inside the steps.
    node = _new_node(field.replace(shape=field.shape[len(lists) :]), old)
    return {**node, **{key: old[key] for key in ("description",) if key in old}}, lists


def _new_node(item: Field, old: Node) -> Node:
    tensor = old.get("tensor", {})
    if item.encoding in IMAGE_FORMATS and can_hold(item.encoding, item):
        shape = item.shape + (1,) * (3 - len(item.shape))
        return make_node("Image", {"shape": shape_node(shape), "dtype": item.dtype, "encodingFormat": item.encoding})
    if item.dtype == "string" and not item.shape and not tensor:
        return make_node("Text", {})
    if item.kind == "category" and item.names and (item.dtype, item.shape) == ("int64", ()):
        return make_node("ClassLabel", {"numClasses": str(len(item.names))})
    encoding = item.encoding if item.encoding in ("zlib", "bytes") else "none"
    # Plain lists hold float32 only. Values that came from one lose nothing by going back to one.
    would_round = item.dtype == "float64" and not tensor.get("dtype", "").startswith("float")
    if encoding == "none" and (item.is_ragged or would_round):
        encoding = "bytes"
    body: Node = {"shape": shape_node(item.shape), "dtype": item.dtype, "encoding": encoding}
    if tensor.get("optional") and encoding == "none":
        body["optional"] = True
    return make_node("Tensor" if item.shape or encoding != "none" else "Scalar", body)
