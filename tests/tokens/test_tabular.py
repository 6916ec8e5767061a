import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold import ColumnCodes, DataError, UsageError

NUMBER = {"name": "n", "code_type": "int", "args": {"code_len": 2, "base": 10}}
KIND = {"name": "kind", "code_type": "category"}
CODES = ColumnCodes.fit([NUMBER, KIND], {"n": [0, 99], "kind": ["x", "y", "p,q", " z"]})
TOKENIZER = CODES.tokenizer()


@pytest.mark.parametrize(
    "text", ["1,x<|endoftext|>2,y\n", "<|endoftext|>1,x\n", "y<|endoftext|>2,y\n3", "nan,x\n<|endoftext|>"]
)
def test_either_marker_ends_a_row(text):
    assert TOKENIZER.decode(TOKENIZER.encode(text)) == text


@pytest.mark.parametrize("text", ["1,x,2,y\n", "1,x\n2\n3,y\n", "<|endoftext|>x\n", "1,x\n2,y,3"])
def test_a_row_of_the_wrong_width_is_refused(text):
    with pytest.raises(DataError, match="line .*cells, and the table 2"):
        TOKENIZER.encode(text)


def test_a_table_of_one_column_round_trips():
    tokenizer = ColumnCodes.fit([NUMBER], {"n": [1, 3]}).tokenizer()
    assert tokenizer.decode(tokenizer.encode("1\n2\n3\n")) == "1\n2\n3\n"


@pytest.mark.parametrize("delimiter", [",", "|", "\t", " "])
def test_any_delimiter_and_awkward_categories_round_trip(delimiter):
    tokenizer = CODES.tokenizer(delimiter)
    text = f'1{delimiter}"p,q"\n2{delimiter}" z"<|endoftext|>'
    assert tokenizer.encode(text).tolist() == [10, 1, 22, 26, 10, 2, 21, 25]
    assert tokenizer.decode(tokenizer.encode(text)) == (text if delimiter == "," else text.replace('"p,q"', "p,q"))


@given(st.lists(st.none() | st.sampled_from(["nan", "", "<|endoftext|>"]) | st.text('a ,"\n\r'), min_size=1))
def test_any_categories_survive_their_text(values):
    codes = ColumnCodes.fit([KIND], {"kind": values})
    tokenizer = codes.tokenizer()
    ids = [id for cell in codes.encode("kind", values) for id in (cell[0], tokenizer.end_of_row)]
    assert tokenizer.encode(tokenizer.decode(ids)).tolist() == ids


def test_a_window_loses_only_the_cells_that_its_edges_cut():
    ids = TOKENIZER.encode("12,x\n34,y\n56,x\n")
    assert TOKENIZER.decode(ids[1:9]) == "x\n34,y\n"
    assert TOKENIZER.decode(ids[3:10]) == "\n34,y\n56"


def test_a_special_token_gets_an_id_of_its_own():
    tokenizer = CODES.tokenizer(special_tokens=["<pad>"])
    assert (tokenizer.special_ids, tokenizer.vocab_size) == ({"<|endoftext|>": 25, "\n": 26, "<pad>": 27}, 28)
    assert tokenizer.decode(tokenizer.encode("1,x\n<pad><pad>")) == "1,x\n<pad><pad>"
    with pytest.raises(UsageError, match="new"):
        CODES.tokenizer(special_tokens=["<|endoftext|>"])


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([26, 10, 1, 26], "has 2 ids"),
        ([10, 1, 23, 10, 1, 23], "has 6 ids"),
        ([27], "id 27 is outside"),
        ([23, 23, 26], "'n'.*id 23"),
        ([26, 1, 10, 23, 26], "'n'.*id 1 "),
    ],
)
def test_a_broken_stream_never_decodes(ids, cause):
    with pytest.raises(DataError, match=cause):
        TOKENIZER.decode(ids)


def test_the_next_range_follows_the_row():
    ids = TOKENIZER.encode("12,x\n").tolist()
    assert [TOKENIZER.next_range(ids[:count]) for count in range(5)] == [*CODES.ranges(), (25, 27), (10, 21)]
