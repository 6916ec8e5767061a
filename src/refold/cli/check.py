from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from refold.cli import shared
from refold.cli.printing import say
from refold.errors import counted, printable
from refold.utils.progress import show_progress

if TYPE_CHECKING:
    from refold.check.findings import Finding
    from refold.data.dataset import Dataset

_LONGEST_FIX = 2000


def check(
    source: shared.Source,
    recipe: shared.RecipeFile = None,
    steps: shared.Steps = None,
    statistics: shared.Statistics = None,
    statistics_key: shared.StatisticsKey = None,
    trained_on: shared.TrainedOn = None,
    html: Annotated[
        str | None, typer.Option(metavar="REPORT.html", help="Also write a report, as one file that opens offline.")
    ] = None,
    as_json: shared.Json = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 for warnings too.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Decode every frame, and not only a sample.")] = False,
    split: shared.Split = None,
    fps: shared.Fps = None,
    workers: shared.Workers = None,
    read_options: shared.ReadOptions = None,
    anonymous: shared.Anonymous = False,
    plugins: shared.Plugins = None,
) -> None:
    """Find what is wrong with a dataset.

    It also shows what a recipe will do to the data, or whether the data fits a checkpoint. It exits with 1 if the
    data is damaged, or does not fit.
    """
    from refold.check.check import Check, check_source
    from refold.rewriting.planning import at_rate

    def open_dataset() -> Dataset:
        dataset = at_rate(shared.open_source(source, split, read_options, anonymous, fps), fps)
        if html:
            shared.check_outputs([html], dataset, recipe)
        return dataset

    built = shared.build_recipe(recipe, steps, statistics, statistics_key, trained_on)
    report = None
    if html:
        from refold.viewer.report import Report

        report = Report()
    with show_progress() as progress:
        result = check_source(open_dataset, built, full, workers, progress, report)
    if report and html:  # Before anything is printed, since whatever reads that may stop early.
        report.write(result, source, html)
    findings = result.findings if isinstance(result, Check) else [result]
    if as_json:
        counts = {"counts": result.counts} if isinstance(result, Check) else {}
        print(json.dumps({"findings": [finding.to_dict() for finding in findings], **counts}, indent=2))
    else:
        say_findings(findings)
        if isinstance(result, Check) and not result.is_table:
            say(describe_counts(result.counts))
        say(f"{describe_tally(findings)}{f' in {result.extent}' if isinstance(result, Check) else ''}.")
    if html:
        say(f"Wrote {html}.", sys.stderr if as_json else None)
    if any(finding.severity == "error" or (strict and finding.severity == "warning") for finding in findings):
        raise typer.Exit(1)


def describe_counts(counts: Mapping[str, Mapping[str, int]]) -> str:
    def amount(*parts: Mapping[str, int]) -> str:
        episodes, frames = (sum(part[name] for part in parts) for name in ("episodes", "frames"))
        return f"{counted(episodes, 'episode')} ({counted(frames, 'frame')})"

    fates = {"read": "read", "bad": "bad", "left_out": "left out by the reader"}
    parts = [f"{amount(counts[name])} {fate}" for name, fate in fates.items() if any(counts[name].values())]
    return f"The source has {amount(*counts.values())}{': ' + ', '.join(parts) if len(parts) > 1 else ''}."


def say_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        say(printable(f"{finding.severity} [{finding.code}] {finding.place}".rstrip()))
        say(printable(f"  {finding.message}"))
        if finding.fix:
            line = finding.fix.line if len(finding.fix.line) <= _LONGEST_FIX else "a long line, which --json gives"
            say(printable(f"  {finding.fix.advice}:  {line}"))
        say()


def describe_tally(findings: Sequence[Finding]) -> str:
    from refold.check.findings import tally

    errors, warnings, notes = tally(findings).values()
    return f"{counted(errors, 'error')}, {counted(warnings, 'warning')} and {counted(notes, 'note')}"
