from __future__ import annotations

from refold.cli import shared
from refold.cli.printing import say, say_table
from refold.cli.running import run_and_report


def invert(
    source: shared.Source,
    dest: shared.Dest,
    to: shared.To = None,
    anonymous: shared.Anonymous = False,
    workers: shared.Workers = None,
    plugins: shared.Plugins = None,
    overwrite: shared.Overwrite = False,
    skip_bad: shared.SkipBad = False,
    allow_loss: shared.AllowLoss = False,
) -> None:
    """Undo a rewrite, as far as its steps allow.

    SOURCE is an output of `refold run`. It prints how closely each field came back, and what stayed.
    """
    from refold.engines.threads import Threads
    from refold.formats import opening
    from refold.rewriting.invert import plan_inversion
    from refold.storage import as_location

    job, undone, stayed = plan_inversion(opening.open(source, anonymous=anonymous), as_location(dest), to, skip_bad)
    job.announce(allow_loss)
    run_and_report(job, Threads(workers), overwrite, allow_loss=allow_loss)
    say("Undone:")
    say_table(undone)
    say("Stayed:" if stayed else "Stayed: nothing")
    say_table(stayed)
