"""The loader on `jpeg_two_cameras` beside tf.data, each with its cache and without.

A sample is two cameras at 224x224, the state and one action, in batches of 32.
"""

from benchmarks.contenders import RESIZE, compare, refold_command, tfdata_command, warmed_up
from benchmarks.harness import fresh, interleaved, warm
from benchmarks.workloads import workload

BATCH_SIZE = 32
STEPS = [{"select": ["observation/image", "observation/wrist_image", "observation/state", "action"]}, RESIZE]


def main():
    source, folder = workload("jpeg_two_cameras"), fresh("loader")
    warm(source)
    ours = [[*refold_command(source, STEPS, folder, batch_size=BATCH_SIZE, cache=on), "turns"] for on in (False, True)]
    theirs = [tfdata_command(source, BATCH_SIZE, mode) for mode in ("plain", "cached")]
    with warmed_up(*ours, *theirs) as contenders:
        plain, cached, their_plain, their_cached = interleaved(contenders)
    what = "jpeg_two_cameras, later epochs with the cache"
    compare(what, cached, "times tf.data without cache()", {"tf.data": their_plain}, at_least=10)
    compare(what, cached, "times tf.data with cache()", {"tf.data": their_cached})
    compare("jpeg_two_cameras, no cache", plain, "times tf.data without cache()", {"tf.data": their_plain})
    fresh(folder.name)
