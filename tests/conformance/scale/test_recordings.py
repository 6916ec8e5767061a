"""Raw recordings give from a bucket, and on a cluster, the episodes that they give locally."""

import shutil

import pytest

import refold
from tests.formats.recordings.test_zarr import write
from tests.recorded import arm_options, write_aloha, write_arm
from tests.support import assert_same_episodes


def write_recordings(kind, folder):
    if kind == "zarr":
        return write(folder / "buffer.zarr").parent, {}
    if kind == "zip":
        shutil.make_archive(folder / "buffer.zarr", "zip", write(folder.parent / "buffer.zarr"))
        return folder, {}
    for number, container in enumerate(["mcap-storage", "db3", "db3-file", "bag"]):
        if kind == "bag":
            write_arm(folder / f"take_{number}", container, 200)
        else:
            write_aloha(folder / f"episode_{number}.hdf5", 10 * number, compress=True)
    return folder, arm_options() if kind == "bag" else {}


@pytest.mark.parametrize("kind", ["hdf5", "zarr", "zip", "bag"])
def test_from_a_bucket_and_on_ray(s3, cluster, tmp_path, dest, kind):
    folder, options = write_recordings(kind, tmp_path / "source")
    remote = refold.open(s3.upload(folder, f"s3://data/{tmp_path.name}/source"), **options)
    refold.rewrite(refold.open(folder, **options), tmp_path / "here", to="rlds")
    refold.rewrite(remote, dest, to="rlds", engine="ray", address=cluster.address)
    assert_same_episodes(refold.open(dest), refold.open(tmp_path / "here"))
