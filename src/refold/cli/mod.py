from __future__ import annotations

from typing import Annotated

import typer

from refold.cli import shared
from refold.cli.running import run_and_report


def mod(
    dataset: Annotated[str, typer.Option(metavar="NAME", help="NAME[/CONFIG][:VERSION], as TFDS takes it.")],
    target_dir: Annotated[
        str,
        typer.Option("--target_dir", "--target-dir", metavar="FOLDER", help="Gets NAME[/CONFIG]/VERSION."),
    ],
    mods: Annotated[
        str,
        typer.Option(
            metavar="A,B",
            help="In order: resize_and_jpeg_encode, filter_success, flip_image_channels, "
            "flip_wrist_image_channels, a recipe file, or a transform's name.",
        ),
    ],
    data_dir: Annotated[
        str,
        typer.Option("--data_dir", "--data-dir", metavar="FOLDER", envvar="TFDS_DATA_DIR", help="Holds NAME."),
    ] = "~/tensorflow_datasets",
    n_workers: Annotated[
        int | None,
        typer.Option("--n_workers", "--n-workers", metavar="N", min=1, help="Threads, at most one a core."),
    ] = None,
    max_episodes_in_memory: Annotated[
        int | None,
        typer.Option(
            "--max_episodes_in_memory",
            "--max-episodes-in-memory",
            metavar="N",
            min=1,
            help="Default: one a thread.",
        ),
    ] = None,
    anonymous: shared.Anonymous = False,
    plugins: shared.Plugins = None,
    dry_run: shared.DryRun = False,
    overwrite: shared.Overwrite = False,
    skip_bad: shared.SkipBad = False,
) -> None:
    """Do what rlds_dataset_mod does, with its flags."""
    from refold.engines.threads import Threads
    from refold.rewriting.mods import copy_default_config, mod_job
    from refold.storage import as_location
    from refold.utils.threads import usable_cores

    names = [name.strip() for name in mods.split(",") if name.strip()]
    source, target = as_location(data_dir, anonymous=anonymous).as_source(), as_location(target_dir)
    job = mod_job(dataset, source, target, names, skip_bad)
    workers = n_workers and min(n_workers, usable_cores() * (2 if job.is_remote else 1))
    run_and_report(job, Threads(workers, max_episodes_in_memory), overwrite, dry_run)
    if not dry_run:
        copy_default_config(dataset, source, target)
