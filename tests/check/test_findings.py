import json
import pickle
from typing import ClassVar

import numpy as np
import pytest

import refold
from refold import Field
from refold.check.check import Check
from refold.check.findings import CODES, Finding
from refold.testing import make_dataset
from scripts.environments import ROOT
from tests.check.planting import (
    FIELDS,
    IMAGE,
    STATE,
    TEXT,
    assert_fixes,
    findings,
    places,
    sound_episode,
    sound_splits,
    write,
)


def put(key, where, value):
    def plant(episode, _):
        episode[key] = np.array(episode[key], object if key == TEXT else None)
        episode[key][where] = value(episode) if callable(value) else value

    return plant


def hold(frames, like):
    def plant(episode, _):
        for key in (STATE, "action"):
            episode[key][frames] = episode[key][like]

    return plant


EVERY = slice(None)
PLANTED = [
    ("not-finite", put("action", (5, 1), np.nan), "action", 5),
    ("not-finite", put(STATE, (23, 0), -np.inf), STATE, 23),
    ("timestamp-gap", put("timestamp", slice(9, None), lambda e: e["timestamp"][9:] + 0.3), "timestamp", 9),
    ("black-camera", put(IMAGE, EVERY, 0), IMAGE, 0),
    ("black-camera", put(IMAGE, slice(11, 13), 0), IMAGE, 11),
    ("constant-camera", put(IMAGE, EVERY, (40, 200, 90)), IMAGE, 0),
    ("frozen-camera", put(IMAGE, EVERY, lambda e: e[IMAGE][0]), IMAGE, 0),
    ("frozen-camera", put(IMAGE, slice(10, None), lambda e: e[IMAGE][10]), IMAGE, 10),
    ("outlier", put("action", (7, 2), 500), "action", 7),
    ("outlier", put(STATE, (EVERY, 1), lambda e: -1000 - np.arange(24)), STATE, 23),
    ("action-copies-state", put("action", EVERY, lambda e: e[STATE]), "action", None),
    ("idle-start", hold(slice(12), 0), "action", 0),
    ("idle-end", hold(slice(14, None), 14), "action", 14),
    ("empty-instruction", put(TEXT, EVERY, ""), TEXT, 0),
    ("empty-instruction", put(TEXT, slice(20, None), " "), TEXT, 20),
    ("duplicate-episode", lambda episode, splits: episode.update(splits["train"][0]), None, None),
    ("empty-episode", lambda episode, _: episode.update(sound_episode(0, length=0)), None, None),
]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write(tmp_path_factory.mktemp("sound"), sound_splits())


def test_sound_data_has_no_findings(cli, sound):
    assert findings(cli, sound, "--full", "--strict") == []


@pytest.mark.parametrize(("code", "plant", "field", "frame"), PLANTED, ids=[row[0] for row in PLANTED])
def test_a_planted_fault_is_found_at_its_place_and_fixed(cli, tmp_path, code, plant, field, frame):
    splits = sound_splits()
    plant(splits["train"][3], splits)
    source = write(tmp_path / "source", splits)
    (finding,) = found = findings(cli, source)
    assert places(found, code) == [("train", 3, field, frame)]
    assert cli("check", source, "--strict").status == 1
    assert_fixes(cli, source, finding, tmp_path)


def test_one_trim_cuts_all_idle_starts_and_no_motion(cli, tmp_path):
    episodes = [sound_episode(seed) for seed in range(5)]
    for number, episode in enumerate(episodes):
        hold(slice(10), 0)(episode, None)
        episode["action"][1:10] += 2e-4 * number
    source = write(tmp_path / "source", episodes)
    (finding,) = findings(cli, source)
    assert_fixes(cli, source, finding, tmp_path)
    assert [len(episode) for episode in refold.open(tmp_path / "fixed")] == [15] * 5


def test_a_validation_episode_that_is_also_trained_on(cli, tmp_path):
    splits = sound_splits()
    splits["val"][1] = splits["train"][4]
    source = write(tmp_path / "source", {"val": splits["val"], "train": splits["train"]})
    (finding,) = found = findings(cli, source)
    assert places(found, "split-leak") == [("val", 1, None, None)]
    assert "episode 4 of 'train'" in finding["message"]
    assert_fixes(cli, source, finding, tmp_path)


@pytest.mark.parametrize(("key", "where", "value"), [("action", (EVERY, 1), 2), (STATE, EVERY, 2), (IMAGE, EVERY, 0)])
def test_a_fault_of_every_episode_is_one_finding(cli, tmp_path, key, where, value):
    splits = sound_splits()
    for episode in (*splits["train"], *splits["val"]):
        put(key, where, value)(episode, splits)
    source = write(tmp_path / "source", splits)
    (finding,) = findings(cli, source)
    assert (finding["code"], finding["field"]) == ("black-camera" if key == IMAGE else "constant-dimension", key)
    assert_fixes(cli, source, finding, tmp_path)


def test_repeats_are_folded_and_every_episode_is_still_named(cli, tmp_path):
    episodes = [sound_episode(seed, 6) for seed in range(30)]
    for number in (2, 3, 4, 5, 17):
        episodes[number][TEXT] = [""] * 6
    source = write(tmp_path / "source", episodes)
    (finding,) = findings(cli, source)
    assert finding["episodes"] == {"train": [2, 3, 4, 5, 17]}
    assert "5 of 30 episodes (train 2..5, 17)" in finding["message"]
    assert_fixes(cli, source, finding, tmp_path)
    assert len(refold.open(tmp_path / "fixed")) == 25


def test_a_gripper_a_rare_reward_and_a_long_tail_are_no_outliers():
    rng = np.random.default_rng(0)

    def episode():
        gripper = 100 * (np.arange(200) > 180) + rng.normal(0, 0.01, 200)
        return {"action": np.stack([gripper, rng.laplace(size=200)], 1), "reward": np.arange(200) == 199}

    dataset = make_dataset([Field("action", shape=(2,)), Field("reward")], [episode() for _ in range(100)])
    assert Check(dataset).run().findings == []


def test_a_single_outlier_is_found_among_more_frames_than_are_sampled():
    episodes = [{"action": np.random.default_rng(seed).normal(size=(400, 1))} for seed in range(400)]
    episodes[7]["action"][123] = -900
    (finding,) = Check(make_dataset([Field("action", shape=(1,))], episodes)).run().findings
    assert (finding.code, finding.episode, finding.frame) == ("outlier", 7, 123)


def test_a_bad_checksum_does_not_hide_what_is_wrong_with_later_episodes(cli, tmp_path):
    splits = sound_splits()
    splits["train"][4]["action"][2, 0] = np.nan
    source = write(tmp_path / "source", splits)
    (shard,) = source.glob("*-train.tfrecord-*")
    data = bytearray(shard.read_bytes())
    data[len(data) // 4] ^= 1
    shard.write_bytes(data)
    found = findings(cli, source, "-t", "normalize: [action]", "--html", tmp_path / "report.html")
    assert places(found, "bad-checksum") == [("train", 1, None, None)]
    assert places(found, "not-finite") == [("train", 4, "action", 2)]
    assert "--skip-bad" in found[0]["message"]
    assert found[0]["fix"] is None


@pytest.mark.parametrize(
    ("cause", "code"), [(None, "unreadable"), ("checksum", "bad-checksum"), ("undecodable", "undecodable-frame")]
)
def test_a_code_follows_the_errors_cause_and_not_its_words(cause, code):
    error = refold.DataError("the image is corrupt, or its checksum is.", cause=cause, episode=3)
    finding = Finding.of_error(pickle.loads(pickle.dumps(error)))
    assert (finding.code, finding.episode) == (code, 3)


def test_a_cut_shard_names_each_lost_episode(cli, tmp_path):
    source = write(tmp_path / "source", sound_splits())
    (shard,) = source.glob("*-train.tfrecord-*")
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size * 3 // 4])
    assert places(findings(cli, source), "unreadable") == [("train", 4, None, None), ("train", 5, None, None)]


def test_metadata_that_cannot_be_read_is_a_finding_too(cli, tmp_path):
    source = write(tmp_path / "source", sound_splits())
    (source / "features.json").write_text("{")
    (finding,) = findings(cli, source, "--html", tmp_path / "report.html")
    assert "features.json" in finding["message"]
    assert "features.json" in (tmp_path / "report.html").read_text("utf-8")


def test_stored_statistics_are_compared_with_the_data(cli, tmp_path):
    splits = sound_splits()
    source = write(tmp_path / "source", splits)
    actions = np.concatenate([episode["action"] for episode in splits["train"]])
    stored = {"mean": actions.mean(0).tolist(), "std": actions.std(0).tolist()}
    (source / "dataset_statistics.json").write_text(json.dumps({"action": stored}))
    assert findings(cli, source) == []
    stored["std"][2] *= 2
    (source / "dataset_statistics.json").write_text(json.dumps({"action": stored}))
    (finding,) = findings(cli, source)
    assert (finding["code"], finding["field"]) == ("stale-statistics", "action")
    assert "std of dimension 2" in finding["message"]
    assert findings(cli, source, "--split", "train[:2]") == []


def test_a_tables_findings_name_its_rows(cli, tmp_path):
    rows = [f"{'ab'[n % 2]},{n / 7},{n}" for n in range(60)]
    rows[9], rows[20], rows[33], rows[41], rows[50] = "a,,9", "b,1e9,20", rows[2], ",1.5,41", "a,inf,50"
    source = tmp_path / "table.csv"
    source.write_text("\n".join(["kind,size,count", *rows]))
    found = findings(cli, source, "--html", tmp_path / "report.html")
    assert [(f["code"], f["episode"], f["field"]) for f in found] == [
        ("not-finite", 50, "size"),
        ("outlier", 20, "size"),
        ("missing-values", 41, "kind"),
        ("missing-values", 9, "size"),
        ("duplicate-episode", 33, None),
    ]
    for finding in found:
        assert_fixes(cli, source, finding, tmp_path)


@pytest.mark.parametrize(
    ("code", "step", "field"),
    [
        ("values-clipped", {"discretize": {"keys": ["action"], "range": [-0.5, 0.5], "bins": 8}}, "action"),
        ("values-clipped", {"normalize": {"keys": ["action"], "clip": True}}, "action"),
        ("tokens-barely-used", {"discretize": {"keys": ["action"], "range": [-50, 50]}}, "action"),
        ("image-enlarged", {"resize": {"size": [32, 32]}}, IMAGE),
    ],
)
def test_what_a_step_does_to_the_data_is_found_and_fixed(cli, sound, tmp_path, code, step, field):
    (finding,) = [f for f in findings(cli, sound, "-t", json.dumps(step)) if f["severity"] != "info"]
    assert (finding["code"], finding["field"]) == (code, field)
    assert_fixes(cli, sound, finding, tmp_path, [step])


def test_the_clipped_share_and_the_round_trip_error_are_those_of_the_data(cli, sound):
    splits = sound_splits()
    train, val = (np.concatenate([episode["action"] for episode in splits[name]]) for name in splits)
    found = findings(cli, sound, "-t", "discretize: {keys: [action], range: [-0.5, 0.5], bins: 4}")
    clipped, trip = (finding["message"] for finding in found)
    assert f"clips {100 * (np.abs(np.concatenate([train, val])) > 0.5).mean():.3g}%" in clipped
    assert ", ".join(f"{error:.2g}" for error in np.abs(train).max(0) - 0.375) in trip


def test_clipping_is_measured_through_a_window(cli, sound):
    steps = ["window: {keys: [action], future: 3}", "normalize: {keys: [action], clip: true, per_step: true}"]
    assert places(findings(cli, sound, *(f"--transform={step}" for step in steps)), "values-clipped")


def test_truncated_text(cli, sound, tmp_path):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "?": 1, "open": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = {"tokenizer": str(tmp_path / "tokenizer.json"), "max_length": 3, "padding": "max_length"}
    step = {"tokenize": {"keys": [TEXT], **options}}
    (finding,) = findings(cli, sound, "-t", json.dumps(step), "--html", tmp_path / "report.html")
    assert "cuts 8 of 8 texts (100%) to 3 tokens. The longest has 4." in finding["message"]
    assert (tmp_path / "report.html").read_text("utf-8").count('class="cut"') == 1
    assert_fixes(cli, sound, finding, tmp_path, [step])


def test_steps_without_an_inverse_are_noted_and_do_not_fail_a_strict_check(cli, sound):
    assert places(findings(cli, sound, "-t", f"lowercase: [{TEXT}]", "--strict"), "no-inverse") == [
        (None, None, TEXT, None)
    ]


def test_a_step_that_fails_on_one_episode(cli, tmp_path):
    splits = sound_splits()
    splits["train"][2]["action"][4, 0] = 1.5
    source = write(tmp_path / "source", splits)
    step = {"discretize": {"keys": ["action"], "range": [-1, 1], "above": "error", "bins": 8}}
    finding = findings(cli, source, "-t", json.dumps(step))[0]
    assert (finding["code"], finding["episode"]) == ("recipe-fails", 2)
    assert_fixes(cli, source, finding, tmp_path, [step])


def test_no_line_is_offered_that_would_break_the_recipe(cli, tmp_path):
    episodes = [{**sound_episode(seed), TEXT: [""] * 24} for seed in range(2)]
    source = write(tmp_path / "source", episodes)
    assert findings(cli, source, "-t", "normalize: [action]")[0]["fix"] == f"drop: {{keys: [{TEXT}]}}"
    assert findings(cli, source, "-t", "normalize: [action]", "-t", f"lowercase: [{TEXT}]")[0]["fix"] is None


def test_frames_keep_the_sources_numbers_after_prepare_has_dropped_some():
    class SkipFive(refold.Transform):
        step_name: ClassVar[str] = "skip_five"

        def bind(self, schema):
            yield refold.Keep(lambda episode: np.arange(5, len(episode)))

    episode = sound_episode(0)
    episode["action"][[2, 9], 0] = np.nan
    (finding,) = Check(make_dataset(FIELDS, [episode]), refold.Recipe(prepare=(SkipFive(),))).run().findings
    assert (finding.code, finding.frame) == ("not-finite", 9)


def test_a_wrong_recipe_or_output_is_a_wrong_call(cli, sound):
    assert cli("check", sound, "-t", "normalize: [acton]").status == 2
    before = (sound / "features.json").read_bytes()
    assert cli("check", sound, "--html", sound / "features.json").status == 2
    assert (sound / "features.json").read_bytes() == before


def test_escape_codes_and_markup_in_data_are_printed_as_text(cli, tmp_path):
    key = "[red]\x1b[2J\nforce"
    source = write(tmp_path / "source", [{**sound_episode(0), key: [np.nan] * 24}], [*FIELDS, Field(key)])
    out = cli("check", source).out
    assert r"[red]\x1b[2J\nforce" in out
    assert "\x1b" not in out
    assert_fixes(cli, source, findings(cli, source)[0], tmp_path)


def test_the_manual_lists_every_code_with_its_severity():
    manual = (ROOT / "docs" / "check.md").read_text("utf-8")
    assert [code for code in CODES if f"| `{code}` | {CODES[code].severity}" not in manual] == []
