"""The `refold` command. Each module parses and prints for one command, and imports the rest when it runs."""

from __future__ import annotations

import atexit
import errno
import gc
import importlib
import os
import sys
from typing import Annotated

import typer

from refold._version import __version__
from refold.cli.printing import complain
from refold.errors import DataError, RefoldError, redirect_all_warnings

app = typer.Typer(
    help="One recipe for robot-learning data: rewrite a dataset, feed training, run on the robot.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for name in (
    "demo",
    "inspect",
    "check",
    "view",
    "run",
    "link",
    "mod",
    "fit",
    "invert",
    "cache",
    "transforms",
    "presets",
):
    app.command()(getattr(importlib.import_module(f"refold.cli.{name}"), name))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"refold {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 for success, 1 for bad data or failing storage, and 2 for a bad call or recipe."""
    if arguments is None:  # The process is the command's own, and not that of a program which calls it.
        arguments = sys.argv[1:]
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # A pool of BLAS threads would only slow the start.
        atexit.register(gc.freeze)  # Or else Python searches every module's objects for cycles as it ends.
    with redirect_all_warnings(lambda warning: complain("warning", str(warning))):
        try:
            app(arguments, prog_name="refold")
        except RefoldError as error:
            can_skip = "episode" in error.place and type(error) is DataError
            rewriting = {"run", "mod", "invert"} & set(arguments[:1])
            complain("error", f"{error}{' --skip-bad leaves such episodes out.' if can_skip and rewriting else ''}")
            sys.exit(1 if isinstance(error, DataError) else 2)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = " Make room and run the same command again: finished work is kept." if full else ""
            place = f"{error.filename}: " if error.filename else ""
            complain("error", f"{place}{error.strerror or error}.{remedy}")
            sys.exit(1)
