"""Resizing `png_with_depth`, beside tf.data on TensorFlow 2.13."""

from benchmarks.bench_rlds_resize import resize


def main():
    resize("png_with_depth")
