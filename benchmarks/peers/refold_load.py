"""Our own loader in a process like its peers': refold_load.py SETTINGS_JSON turns | epochs COUNT | a_while."""

import json
import os
import sys
import time

from turns import SECONDS, take_turns

import refold


def make_loader(source, steps, cache_folder, **options):
    os.environ["REFOLD_CACHE"] = cache_folder
    return refold.Loader(refold.open(source), refold.Recipe.from_dict(steps), **options)


def batch_sizes(loader):
    while True:
        for batch in loader:
            yield len(batch["action"])


def turns(loader):
    take_turns(batch_sizes(loader), burst=loader.state_dict()["order"]["batches_per_buffer"])


def epochs(loader, count):
    """Print a line when the loader is made, and the number of samples after each epoch."""
    print(0, flush=True)
    for _ in range(int(count)):
        print(sum(len(batch["action"]) for batch in loader), flush=True)


def a_while(loader):
    end = time.perf_counter() + SECONDS
    for _ in batch_sizes(loader):
        if time.perf_counter() > end:
            os._exit(0)  # A profile would count the interpreter's shutdown, all of it under the GIL.


settings, job, *arguments = sys.argv[1:]
globals()[job](make_loader(**json.loads(settings)), *arguments)
