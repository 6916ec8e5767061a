import json

import pytest

import refold
from refold import RefoldError, RefoldWarning
from tests.manual import ROOT
from tests.recorded import write_aloha, write_demos
from tests.support import recipe

EXPECTED = [("pick, then place", True, 1.5), ("öffnen", False, 2), ("wipe", True, 3)]
TABLES = {
    "by number": b'episode,task,success,weight\n0,"pick, then place",1,1.5\n1,\xc3\xb6ffnen,0,2\n2,wipe,1,3\n',
    "by file, in any order": (
        b'File Name,Instruction,Success,weight\nepisode_10.hdf5,wipe,1,3\nEPISODE_1,"pick, then place",1,1.5\n'
        b"./episode_2.hdf5,\xc3\xb6ffnen,0,2\n"
    ),
    "from a spreadsheet": (
        b"\xef\xbb\xbfLabels of March;;;\r\n\r\nEpisode;Task;Success;weight\r\n0;pick, then place;Yes;1.5\r\n;;;\r\n"
        b"1; \xc3\xb6ffnen ;NO;2\r\n2;wipe;yes;3\r\n"
    ),
}


@pytest.fixture
def source(tmp_path):
    for number in (1, 2, 10):
        write_aloha(tmp_path / f"aloha/episode_{number}.hdf5", number, 2, cameras=())
    return tmp_path / "aloha"


def labelled(source, table, **options):
    (file := source.parent / "labels.csv").write_bytes(table)
    return rewritten(source, recipe({"label": {"table": str(file), **options}}))


def rewritten(source, steps):
    refold.rewrite(source, source.parent / "out", steps, to="lerobot", overwrite=True)
    return list(refold.open(source.parent / "out"))


def values_of(episodes):
    return [(episode["task"][0], episode["episode/success"], episode["episode/weight"]) for episode in episodes]


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_each_episode_gets_its_row(source, table):
    assert values_of(labelled(source, table)) == EXPECTED


def test_groups_within_a_file_are_named_too(tmp_path):
    episodes = labelled(write_demos(tmp_path / "demos.hdf5", 2), b"demo,task\ndemo_1,second\ndata/demo_0,first\n")
    assert [episode["task"][0] for episode in episodes] == ["first", "second"]


def test_stray_rows_and_episodes_without_a_row_are_named(source):
    table = b"file,task\nepisode_1,a\nepisode_3,b\nepisode_10,c\n"
    with pytest.raises(
        RefoldError, match=r"no row for the episodes train 1 \(episode_2.hdf5\).*match no episode: episode_3"
    ):
        labelled(source, table)
    with pytest.warns(RefoldWarning, match="match no episode: episode_3"):
        assert [episode["task"][0] for episode in labelled(source, table, unlabelled="drop")] == ["a", "c"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"episode,task\n0,a\n1,b\n2,c\n1,d\n", "more than one row"),
        (b"episode,success\n0,yes\n1,maybe\n2,no\n", "'maybe'.*neither yes nor no"),
        (b"episode,task\n0,a\n1,b\n2,c\n10,d\n", "number 1 in .* may mean episode_1.hdf5, which is the episode 0"),
        (b"take,task\n0,a\n1,b\n2,c\n", "Say which with `by`"),
    ],
)
def test_a_table_that_is_ambiguous_is_refused(source, table, message):
    with pytest.raises(RefoldError, match=message):
        labelled(source, table)


def test_a_saved_recipe_holds_its_table(source):
    frozen = ROOT / "tests/frozen/labels_v1.json"
    assert json.loads(frozen.read_text())["assets"]["labels.csv"]["version"] == 1
    assert values_of(rewritten(source, refold.Recipe.load(frozen))) == EXPECTED
