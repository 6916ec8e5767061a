"""`features.json`, brought to one spelling. Class names are only compared, never imported."""

from __future__ import annotations

import json
import re
from typing import Any

from refold.errors import MetadataError
from refold.utils import limits

Node = dict[str, Any]

_PACKAGE = "tensorflow_datasets.core.features."
CLASSES = {
    "FeaturesDict": ("features_dict", "featuresDict"),
    "Dataset": ("dataset_feature", "sequence"),
    "Sequence": ("sequence_feature", "sequence"),
    "Tensor": ("tensor_feature", "tensor"),
    "Scalar": ("scalar", "tensor"),
    "Image": ("image_feature", "image"),
    "Video": ("video_feature", "video"),
    "Text": ("text_feature", "text"),
    "ClassLabel": ("class_label_feature", "classLabel"),
    "BBoxFeature": ("bounding_boxes", "boundingBox"),
}


def make_node(class_name: str, body: Node) -> Node:
    module, body_name = CLASSES[class_name]
    return {"pythonClassName": f"{_PACKAGE}{module}.{class_name}", body_name: body}


def shape_node(shape: Any) -> Node:
    return {"dimensions": [str(-1 if side is None else side) for side in shape]} if shape else {}


def camel_case(mapping: Node) -> Node:
    """Protobuf's JSON readers take both spellings of a key."""
    return {re.sub(r"_([a-z])", lambda match: match[1].upper(), key): value for key, value in mapping.items()}


def normalise(node: Node, depth: int = 0) -> Node:
    """The tree in the current form, whichever of the legacy forms it came in."""
    if depth > limits.NESTING_DEPTH:
        raise MetadataError(f"the schema is nested deeper than the limit of {limits.NESTING_DEPTH} levels.")
    node = camel_case(_from_legacy(node) if "type" in node else node)
    node = {key: camel_case(value) if isinstance(value, dict) else value for key, value in node.items()}
    if "featuresDict" in node:
        children = node["featuresDict"].get("features", {})
        node["featuresDict"]["features"] = {name: normalise(child, depth + 1) for name, child in children.items()}
    elif "sequence" in node:
        node["sequence"]["feature"] = normalise(node["sequence"]["feature"], depth + 1)
        # Absent means 0 to TFDS, which then cannot load the dataset. No writer means that.
        node["sequence"]["length"] = str(int(node["sequence"].get("length") or -1))
    return node


def _from_legacy(node: Node) -> Node:
    class_name, content = node["type"].rpartition(".")[2], node["content"]
    if class_name not in CLASSES:
        text = content if isinstance(content, str) else json.dumps(content)
        return {"pythonClassName": node["type"], "jsonFeature": {"json": text}}
    if node.get("proto_cls"):
        return make_node(class_name, json.loads(content) if isinstance(content, str) else content)
    if class_name == "FeaturesDict":
        return make_node(class_name, {"features": content})
    body = {key: value for key, value in content.items() if value is not None and value is not False}
    if class_name == "Text":
        body = {}
    elif "shape" in body:
        body["shape"] = shape_node(body["shape"])
    return make_node(class_name, body)
