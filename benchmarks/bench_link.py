"""lerobot's own DataLoader and trainer on a link, beside the same on the dataset. It needs REFOLD_SAMPLES."""

import json
import os
import re
import shutil
import statistics
import subprocess

from benchmarks.contenders import PEERS, RESIZE, compare_with_lerobot, lerobot_commands, warmed_up
from benchmarks.harness import REFOLD, fresh, interleaved, report, run_process, warm
from benchmarks.workloads import lance_copy, lerobot_workload
from scripts.environments import OFFLINE, trainer_python

SMALL_ACT = (
    "--dataset.repo_id=local/x --policy.type=act --policy.push_to_hub=false --policy.device=cpu "
    "--policy.pretrained_backbone_weights=null --policy.dim_model=64 --policy.dim_feedforward=64 "
    "--policy.chunk_size=50 --policy.n_action_steps=50 --trackio.enable=false --save_checkpoint=false "
    "--batch_size=8 --num_workers=2 --steps=40 --log_freq=10"
)
# The trainer's own way to shrink the pictures.
RESIZING = {"resize": {"type": "Resize", "kwargs": {"size": [224, 224]}}}


def beside_lerobot(program, cache):
    python, variables = trainer_python()
    variables |= {"REFOLD_CACHE": cache, "HF_HOME": cache}
    return ["env", *(f"{name}={value}" for name, value in variables.items()), python.with_name(program)]


def loading(name, batch_size, at_least, *flags):
    source, link, cache = lerobot_workload(name), fresh(f"link-{name}"), fresh("link-cache")
    warm(source)
    warm(lance_copy(source))
    made = run_process(REFOLD, "link", source, link, *flags, env={"REFOLD_CACHE": str(cache)})
    report(f"{name}, making the link", made.seconds, "s", f"{made.megabytes:.0f} MB")
    ours = [*beside_lerobot("python", cache), PEERS / "lerobot_load.py", link, batch_size, "link"]
    with warmed_up(ours, *lerobot_commands(source, batch_size, cache)) as contenders:
        compare_with_lerobot(f"{name}, lerobot's DataLoader on a link", *interleaved(contenders), at_least=at_least)
    return link, cache


def training(what, cache, *flags):
    command = [*beside_lerobot("lerobot-train", cache), *SMALL_ACT.split(), f"--output_dir={fresh()}", *flags]
    log = subprocess.run([OFFLINE, *command], capture_output=True, text=True, check=True).stderr
    # The first line includes the workers' start.
    waiting, updating = (
        statistics.mean(map(float, re.findall(rf"{name}_s:([\d.]+)", log)[1:])) for name in ("data", "updt")
    )
    report(
        f"lerobot-train on {what}, waiting for data", 1000 * waiting, "ms a step", f"updating: {1000 * updating:.0f} ms"
    )


def main():
    loading("numbers", 256, 1)
    link, cache = loading("desk", 32, 5, "--cache", "-t", json.dumps(RESIZE))
    training("the link of desk", cache, f"--dataset.root={link}", "--dataset.discover_packages_path=refold.lerobot")
    resizing = [f"--dataset.image_transforms.{own}" for own in ("enable=true", f"tfs={json.dumps(RESIZING)}")]
    desk = shutil.copytree(lerobot_workload("desk"), fresh("desk"), copy_function=os.link)
    shutil.copy(link / "meta/stats.json", desk / "meta")  # The trainer needs some, and the workload has none.
    training("desk", cache, f"--dataset.root={desk}", *resizing)
