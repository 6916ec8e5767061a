"""Drive the Chromium on PATH. Run under scripts/offline, since Chromium looks up outside hosts when it starts."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def new_page(**options):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        raise SystemExit("This needs Chromium on PATH. On Debian: apt-get install chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(**options)
        page.set_default_timeout(120_000)  # A busy machine takes long over the first page.
        yield page


@contextmanager
def viewing(source, *flags, folder):
    """`refold view` as a process that runs in `folder`, with the `address` that it printed."""
    command = [sys.executable, "-m", "refold", "view", *map(str, [source, "--no-browser", *flags])]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.address = process.stdout.readline().strip()
            assert process.address, "it did not start"
            yield process
        finally:
            process.terminate()
