"""What decides how a rewrite scales: Ray's and a bucket's overhead, planning, the GIL, and the cost of a frame."""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import refold
from benchmarks.harness import REFOLD, Run, fresh, median_runs, report, run_process, warm
from benchmarks.workloads import workload
from refold import Field
from refold.testing import make_dataset
from scripts.environments import OFFLINE, seaweedfs

RESIZE = "resize: {size: [256, 256]}"
PY_SPY = Path(sys.executable).with_name("py-spy")
DROID_FRAMES = 27_630_375


def many_shards(count):
    """An RLDS dataset of so many shards, each of one small episode."""
    one, folder = fresh("one"), fresh("many")
    refold.rewrite(make_dataset([Field("action", shape=(7,))], [{"action": np.zeros((10, 7))}]), one, to="rlds")
    info, record = json.loads((one / "dataset_info.json").read_text()), next(one.glob("*.tfrecord-*")).read_bytes()
    folder.mkdir()
    for number in range(count):
        (folder / f"{info['name']}-train.tfrecord-{number:0{max(5, len(str(count)))}}-of-{count:05}").write_bytes(
            record
        )
    info["splits"][0]["shardLengths"] *= count
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_bytes((one / "features.json").read_bytes())
    return folder


# It opens, plans, claims the destination and looks for finished work, and stops where the first task would start.
UNTIL_THE_FIRST_TASK = """
import os, sys, refold
refold.rewrite(sys.argv[1], sys.argv[2], progress=lambda done, total: os._exit(0))
sys.exit("no task was reached")
"""


def planning():
    for count in (10_000, 100_000):
        run = run_process(sys.executable, "-c", UNTIL_THE_FIRST_TASK, many_shards(count), fresh())
        report(f"planning {count:,} shards", run.seconds, "s", f"{run.megabytes:.0f} MB", at_most=10)


def droid_shaped(episodes):
    """Episodes of DROID's mean length with its three 180x320 JPEG cameras, cut from the workload's photographs."""
    pictures = refold.open(workload("jpeg_two_cameras"))[0]["observation/image"][:, 60:420:2, ::2]
    cameras = [Field(f"observation/image_{n}", "image", "uint8", (180, 320, 3), "jpeg") for n in range(3)]
    episode = {camera.key: np.resize(pictures, (289, 180, 320, 3)) for camera in cameras}
    fields = [*cameras, Field("action", shape=(7,)), Field("language_instruction", "text", "string")]
    episode |= {"action": np.zeros((289, 7)), "language_instruction": ["pick"] * 289}
    folder = fresh("droid")
    refold.rewrite(make_dataset(fields, [episode] * episodes), folder, to="rlds")
    return folder, 289 * episodes


def cpu_seconds(*command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run_process(*command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def samples(*command, flags=(), aside=()):
    """How often py-spy finds a thread running, outside imports and the functions named in `aside`."""
    profile = fresh("profile")
    spy = [PY_SPY, "record", "--nonblocking", "--rate=400", "--format=raw", f"--output={profile}", *flags, "--"]
    subprocess.run([*spy, *map(str, command)], capture_output=True)  # It fails at times as its child ends.
    stacks = (line.rpartition(" ") for line in profile.read_text().splitlines())
    return sum(int(count) for stack, _, count in stacks if not any(f in stack for f in ("_find_and_load", *aside)))


def cost(what, source, frames, *flags):
    """On one worker, where nothing waits for the GIL."""

    def command():
        return [REFOLD, "run", source, fresh(), "--workers=1", *flags]

    warm(source)
    start_up = cpu_seconds(sys.executable, "-c", "import sys, refold, refold.cli; refold.open(sys.argv[1])", source)
    seconds = (cpu_seconds(*command()) - start_up) / frames
    size = sum(file.stat().st_size for file in source.iterdir()) / frames
    detail = (
        f"{size / seconds / 1e6:.0f} MB/s of source, {seconds * DROID_FRAMES / 3600:.0f} core-hours for 27.6 million"
    )
    report(f"{what}, CPU for each frame", seconds * 1e3, "ms", detail)
    share = samples(*command(), flags=["--gil"]) / samples(*command())
    report(f"{what}, time under the GIL", 100 * share, "%", f"one process can use at most {1 / share:.0f} cores")


def beside_the_local_engine():
    """In a namespace of its own. It prints the seconds of each contender, as JSON."""
    import ray

    from scripts.services import RayCluster, S3Server

    source, recipe = workload("jpeg_two_cameras"), refold.Recipe.from_dict([{"resize": {"size": [256, 256]}}])

    def timed(source, dest, **options):
        began = time.perf_counter()
        refold.rewrite(source, dest, recipe, overwrite=True, **options)
        return Run(time.perf_counter() - began, 0)

    figures = {}
    with RayCluster() as cluster:
        os.environ.update(cluster.environment)
        for count in (1_000, 10_000):
            run = run_process(REFOLD, "run", many_shards(count), fresh(), "--engine=ray", "--address", cluster.address)
            figures[count] = run
        ray.init(cluster.address, log_to_driver=False)
        warm(source)
        timed(refold.open(source, "train[:1]+train[1:2]+train[2:3]"), fresh(), engine="ray")  # Starts the workers.
        contenders = [lambda: timed(source, fresh(), workers=2), lambda: timed(source, fresh(), engine="ray")]
        figures["ray"] = median_runs(contenders, rounds=3)
        ray.shutdown()
    with S3Server() as server:
        os.environ.update(server.environment)
        url, dests = server.upload(source, "s3://data/in"), (f"s3://data/out-{number}" for number in range(3))
        figures["s3"] = median_runs([contenders[0], lambda: timed(url, next(dests))], rounds=3)
    print(json.dumps(figures))


def main():
    planning()
    cost("jpeg_two_cameras to 256x256", workload("jpeg_two_cameras"), 4000, "-t", RESIZE)
    source, frames = droid_shaped(10)
    cost("DROID's shape to 224x224", source, frames, "-t", "resize: {size: [224, 224], fit: pad}")
    cost("DROID's shape to LeRobot", source, frames, "--to=lerobot", "--fps=15")

    seaweedfs()
    inside = [OFFLINE, sys.executable, "-m", __name__]
    figures = json.loads(subprocess.run(inside, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    (local, _), (ray, _) = figures["ray"]
    detail = f"{ray:.1f} s on two nodes against {local:.1f} s on two threads"
    report("jpeg_two_cameras on Ray", ray / local, "times the local engine", detail, at_most=1.2)
    (local, _), (bucket, _) = figures["s3"]
    detail = f"{bucket:.1f} s against {local:.1f} s, with the server on the same cores"
    report("jpeg_two_cameras from bucket to bucket", bucket / local, "times from disk to disk", detail)
    for count in (1_000, 10_000):
        seconds, megabytes = figures[str(count)]
        report(
            f"Ray's driver for {count:,} tasks, peak memory", megabytes, "MB", f"{count / seconds:.0f} tasks a second"
        )


if __name__ == "__main__":
    beside_the_local_engine()
