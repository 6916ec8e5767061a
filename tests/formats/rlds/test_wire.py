import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold import DataError
from refold.formats.rlds import example
from refold.formats.rlds.tfrecord import TFRecordShard, masked_crc, write_record
from refold.storage import as_location
from tests.formats.rlds import records

INTS = st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), max_size=30)
LISTS = st.dictionaries(
    st.text(max_size=8),
    st.tuples(st.just("bytes"), st.lists(st.binary(max_size=200), max_size=4))
    | st.tuples(st.just("float"), st.lists(st.floats(width=32, allow_nan=False), max_size=40))
    | st.tuples(st.just("int"), INTS),
    max_size=5,
)
KINDS = {"bytes": example.BYTES, "float": example.FLOATS, "int": example.INTS}


def test_the_checksum_of_the_standard_check_string():
    assert masked_crc([b"1234", b"", b"56789"]) == 0xC78AB0E5


@given(LISTS, st.sampled_from([records.PACKED, records.UNPACKED]))
def test_we_parse_what_protobuf_writes(lists, example_class):
    features = example.parse_example(memoryview(records.serialize(lists, example_class)))
    assert features.keys() == lists.keys()
    for key, (kind, values) in lists.items():
        feature = features[key]
        assert feature.kind == KINDS[kind]
        if kind == "bytes":
            assert list(map(bytes, example.values_of(feature))) == values
        elif kind == "float":
            assert example.packed(feature).view("<f4").tolist() == values
        else:
            assert example.decode_varints(example.packed(feature)).tolist() == values


@given(LISTS)
def test_protobuf_parses_what_we_write(lists):
    pack = {
        "bytes": lambda values: values,
        "float": lambda values: [np.array(values, "<f4").tobytes()],
        "int": lambda values: [example.encode_varints(np.array(values, np.int64))],
    }
    features = {key: example.make_feature(KINDS[kind], pack[kind](values)) for key, (kind, values) in lists.items()}
    assert records.parse(b"".join(example.serialize_example(features))) == lists


@pytest.mark.parametrize("every", [1, 7, 100_003])
def test_groups_of_varints_are_found_across_blocks(every):
    numbers = np.random.default_rng(0).integers(-5, 70_000, 6 * 100_003 // every * every)
    data = np.frombuffer(example.encode_varints(numbers), np.uint8)
    offsets = example.varint_offsets(data, every)
    assert len(data) > 1 << 20 and len(offsets) - 1 == len(numbers) // every == example.count_varints(data) // every
    np.testing.assert_array_equal(example.decode_varints(data[offsets[-2] : offsets[-1]]), numbers[-every:])


@given(st.binary(max_size=60))
def test_arbitrary_bytes_parse_or_raise_a_data_error(data):
    try:
        features = example.parse_example(memoryview(data))
    except DataError as error:
        assert "not a tf.train.Example" in str(error)
    else:
        assert sum(len(piece) for feature in features.values() for piece in feature.body) <= len(data)


@given(st.lists(st.binary(max_size=50), max_size=4))
def test_a_record_is_framed_as_tensorflow_frames_it(pieces):
    file = io.BytesIO()
    write_record(file, pieces)
    assert file.getvalue() == records.frame(b"".join(pieces))


@given(payloads=st.lists(st.binary(max_size=40), min_size=1, max_size=4), data=st.data())
def test_any_flipped_bit_or_cut_is_noticed(tmp_path_factory, payloads, data):
    file = tmp_path_factory.getbasetemp() / "shard"

    def read_all(content):
        file.write_bytes(content)
        shard = TFRecordShard(as_location(file), len(content), len(payloads))
        return [bytes(shard.read(index)) for index in reversed(range(len(payloads)))][::-1]

    whole = bytearray(b"".join(map(records.frame, payloads)))
    assert read_all(whole) == payloads
    position = data.draw(st.integers(0, len(whole) - 1))
    with pytest.raises(DataError, match="truncated"):
        read_all(whole[:position])
    whole[position] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(DataError, match="checksum"):
        read_all(whole)
