"""Warnings reach whoever started the work, and nobody else."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import refold
from refold.check.check import Check
from refold.errors import redirect_warnings, warn
from refold.testing import make_dataset
from refold.utils.prefetch import prefetch_map
from tests.support import recipe, write_rlds


def warning_step(before_warning, text):
    def function(value):
        before_warning()
        warn(text)
        return value

    return recipe({"map": {"keys": ["action"], "function": function}})


def test_two_checks_at_once_see_only_their_own_warnings_and_leave_python_s_settings_alone():
    seen, both = [], threading.Barrier(2, timeout=30)

    def meet():
        both.wait()
        seen.append((warnings.showwarning, list(warnings.filters)) == settings)

    def messages(text):
        findings = Check(make_dataset(), warning_step(meet, text)).run(workers=1).findings
        return [finding.message for finding in findings if finding.message.startswith("from ")]

    Check(make_dataset()).run()  # Libraries add filters as they are imported.
    settings = (warnings.showwarning, list(warnings.filters))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(messages, ["from a", "from b"])) == [["from a"], ["from b"]]
    assert seen and all(seen)


def test_the_threads_of_a_rewrite_a_loader_and_a_prefetch_warn_their_caller_once(tmp_path):
    dataset, heard = refold.open(write_rlds(tmp_path / "in")), []
    with redirect_warnings(heard.append):
        next(iter(refold.Loader(dataset, warning_step(int, "loader"), batch_size=2, workers=2)))
        refold.rewrite(dataset, tmp_path / "out", warning_step(int, "rewrite"), workers=2)
        list(prefetch_map(warn, ["prefetch"] * 3, 2))
    assert [text for text in map(str, heard) if " " not in text] == ["loader", "rewrite", "prefetch"]
    with pytest.warns(refold.RefoldWarning, match="ordinary"):
        list(prefetch_map(warn, ["ordinary"], 2))


def test_the_command_prints_a_plugin_s_own_warning_once(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "grumbling.py").write_text(
        "import refold, warnings\n@refold.register('grumble')\nclass Grumble(refold.FieldTransform):\n"
        "    def forward(self, value, field):\n"
        "        warnings.warn(refold.RefoldWarning('it creaks'))\n        return value\n"
    )
    source, flags = write_rlds(tmp_path / "in"), ["--plugin", tmp_path / "grumbling.py", "-t", "grumble: [action]"]
    assert cli("run", source, tmp_path / "out", *flags).err.count("warning: it creaks\n") == 1
    assert cli("check", source, *flags).out.count("it creaks") == 1
    assert sys.path.count(str(tmp_path)) == 1
