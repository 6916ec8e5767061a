"""These tests drive Chromium, so `make conformance` runs them in a namespace with only a loopback."""

from contextlib import ExitStack

import pytest

from scripts.browser import new_page, viewing
from scripts.services import require_loopback_only


@pytest.fixture
def page():
    """The test fails if the page throws, opens a dialog, or asks for anything outside itself."""
    require_loopback_only()
    complaints, own = [], ("data:", "blob:", "file:", "http://127.0.0.1:")
    with new_page(viewport={"width": 1280, "height": 900}) as page:
        page.set_default_timeout(30_000)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda said: "Failed to load resource" in said.text or complaints.append(said.text))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(own) or complaints.append(request.url))
        yield page
    assert complaints == []


@pytest.fixture
def view(tmp_path):
    with ExitStack() as stack:
        yield lambda source, *flags: stack.enter_context(viewing(source, "--port=0", *flags, folder=tmp_path))
