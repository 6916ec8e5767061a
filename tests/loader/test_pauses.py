from itertools import groupby

import numpy as np
import pytest

import refold
from refold.errors import UsageError
from refold.testing import check_transform
from refold.transforms.time import skip_pauses
from tests.support import recipe

WINDOW = {"window": {"keys": ["action"], "future": 6}}
DROID = {"min_pause": 7, "min_motion": 16, "skip_last": 10}


def actions(seed):
    """Stretches of motion and of rest. Each episode begins and ends at 0, so that neighbours would run together."""
    rng = np.random.default_rng(seed)
    moves = np.repeat(np.arange(10) % 2, rng.integers(1, [12, 30] * 5))
    walk = (rng.uniform(0.1, 1, (len(moves), 2)) * moves[:, None]).cumsum(axis=0)
    return np.float32([*walk, *np.zeros((rng.integers(1, 9), 2))])


EPISODES = [{"action": (own := actions(seed)), "number": 1000 * seed + np.arange(len(own))} for seed in range(6)]


def dataset():
    return refold.from_episodes(EPISODES, fps=15)


def step(**options):
    return {"skip_pauses": {"keys": ["action"], **options}}


def starts(action, min_pause=7, min_motion=1, skip_last=0, rest="still"):
    before = [np.inf, *action[:-1]] if rest == "still" else np.zeros(len(action))
    idle = [max(abs(now - then)) < 1e-3 for now, then in zip(action, before, strict=True)]
    runs = [(is_idle, len(list(run))) for is_idle, run in groupby(idle)]
    paused = [is_idle and length >= min_pause for is_idle, length in runs for _ in range(length)]
    stretches = [list(run) for is_paused, run in groupby(range(len(action)), paused.__getitem__) if not is_paused]
    return [t for run in stretches if len(run) >= min_motion for t in run[: max(0, len(run) - skip_last)]]


def numbers(**options):
    return [episode["number"][t] for episode in EPISODES for t in starts(episode["action"], **options)]


def load(source, *steps, **options):
    loader = refold.Loader(source, recipe(*steps), batch_size=64, **options)
    batches = list(loader)
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


@pytest.mark.parametrize("options", [{}, DROID, {"rest": "zero", "min_pause": 5}, {"min_pause": 1, "skip_last": 3}])
def test_samples_start_outside_pauses_and_their_windows_are_whole(options, monkeypatch):
    monkeypatch.setattr(skip_pauses, "_CHUNK_BYTES", 400)
    every = load(dataset(), WINDOW, shuffle=False)
    chosen = np.isin(every["number"], numbers(**options))
    assert 0 < chosen.sum() < len(chosen)
    found = load(dataset(), step(**options), WINDOW, shuffle=False)
    np.testing.assert_equal(found, {key: values[chosen] for key, values in every.items()})


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_an_epoch_has_each_sample_once_even_without_the_watched_field(shuffle):
    found = load(dataset(), step(), step(rest="zero", min_pause=1), {"select": ["number"]}, shuffle=shuffle)
    assert sorted(found["number"]) == sorted({*numbers()} & {*numbers(rest="zero", min_pause=1)})


def test_fit_counts_only_the_samples():
    fitted = recipe(step(**DROID), WINDOW, {"normalize": ["action"]}).fit(dataset())
    chunks = load(dataset(), step(**DROID), WINDOW)["action"]
    np.testing.assert_allclose(fitted.statistics()["action"]["mean"], np.float64(chunks).mean(axis=(0, 1)))


def test_a_rewrite_leaves_it_to_the_loader(tmp_path):
    steps = [{"rescale": {"keys": ["action"], "scale": 2}}, step(), WINDOW]
    refold.rewrite(dataset(), tmp_path / "out", recipe(*steps), to="rlds")
    stored = refold.open(tmp_path / "out")
    assert [len(episode) for episode in stored] == [len(episode["number"]) for episode in EPISODES]
    assert load(stored, *steps, shuffle=False)["number"].tolist() == numbers()


def test_the_commands_take_it(cli, tmp_path):
    refold.rewrite(dataset(), tmp_path / "data", to="rlds")
    recipe(step(), {"normalize": ["action"]}).save(tmp_path / "recipe.json")
    fitted = cli("fit", tmp_path / "data", "--recipe", tmp_path / "recipe.json", "--out", tmp_path / "fitted.json")
    assert "round-trip error" in fitted.out
    checked = cli("check", tmp_path / "data", "--recipe", tmp_path / "fitted.json")
    assert "round-trip-error" in checked.out and "no-inverse" not in checked.out


def test_the_robot_ignores_it():
    for served in (recipe(step()), recipe(step()).fit(dataset())):
        for apply in (served.apply, served.stream()):
            for observation in ({"number": 3}, {"number": 3, "action": np.zeros(2, np.float32)}):
                np.testing.assert_equal(apply(observation)[0], observation)


def test_contract_and_refusals():
    check_transform(step())
    with pytest.raises(UsageError, match="every frame lies in a pause"):
        load(dataset(), step(min_motion=1000))
    with pytest.raises(UsageError, match="Move this step before"):
        load(dataset(), WINDOW, step())
