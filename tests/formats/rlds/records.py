"""TFRecords and Examples by way of protobuf and google-crc32c, independent of refold's own code."""

import json
import struct

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

LISTS = {"bytes": "bytes_list", "float": "float_list", "int": "int64_list"}


def _example_class(syntax):
    """In proto2 the lists of numbers are not packed."""
    proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax=syntax)

    def message(name, *fields):
        added = file.message_type.add(name=name)
        for number, (field, kind, repeated) in enumerate(fields, 1):
            label = proto.LABEL_REPEATED if repeated else proto.LABEL_OPTIONAL
            typed = {"type": proto.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            added.field.add(name=field, number=number, label=label, **typed)

    for name, kind in zip(LISTS, (proto.TYPE_BYTES, proto.TYPE_FLOAT, proto.TYPE_INT64), strict=True):
        message(f"List_{name}", ("value", kind, True))
    message("Feature", *((field, f"List_{name}", False) for name, field in LISTS.items()))
    message("Entry", ("key", proto.TYPE_STRING, False), ("value", "Feature", False))
    message("Features", ("feature", "Entry", True))
    message("Example", ("features", "Features", False))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


PACKED, UNPACKED = _example_class("proto3"), _example_class("proto2")


def serialize(lists, example_class=PACKED):
    """`lists` maps a key to ("bytes" | "float" | "int", values)."""
    example = example_class()
    for key, (kind, values) in lists.items():
        target = getattr(example.features.feature.add(key=key).value, LISTS[kind])
        target.SetInParent()
        target.value.extend(values)
    return example.SerializeToString()


def parse(record):
    return {
        entry.key: (kind, list(getattr(entry.value, field).value))
        for entry in PACKED.FromString(record).features.feature
        for kind, field in LISTS.items()
        if entry.value.HasField(field)
    }


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def frame(payload):
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def payloads(shard):
    data, found = shard.read_bytes(), []
    while data:
        found.append(data[12 : 12 + struct.unpack_from("<Q", data)[0]])
        assert data.startswith(frame(found[-1]))
        data = data[len(found[-1]) + 16 :]
    return found


def shards(folder):
    return sorted(folder.glob("*.tfrecord-*"))


def examples(folder):
    return [parse(payload) for shard in shards(folder) for payload in payloads(shard)]


def packed_examples(folder):
    """Each list as its packed bytes, which compare bit for bit, NaN included."""
    return [{key: serialize({key: values}) for key, values in lists.items()} for lists in examples(folder)]


def edit_example(shard, index, change):
    """Call `change` on one record's lists, and store it with good checksums."""
    records = payloads(shard)
    lists = parse(records[index])
    change(lists)
    records[index] = serialize(lists)
    shard.write_bytes(b"".join(map(frame, records)))


def edit_json(file, change):
    data = json.loads(file.read_text())
    change(data)
    file.write_text(json.dumps(data))
