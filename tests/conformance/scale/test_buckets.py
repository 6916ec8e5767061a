"""Every command, and the loader, on a real S3 server."""

import json
import time

import numpy as np
import pytest

import refold
from scripts.services import KEY, READER, SECRET, free_port
from tests.support import contents, recipe, sample_folders

RESIZE = "resize: {size: [48, 64]}"


@pytest.mark.parametrize("source", ["rlds", "lerobot"])
@pytest.mark.parametrize("to", ["rlds", "lerobot", "lerobot-v2.1"])
def test_from_bucket_to_bucket_gives_the_bytes_of_a_local_run(cli, s3, local, sources, dest, tmp_path, source, to):
    flags = ["--to", to, "--fps", 10, "-t", RESIZE]
    assert cli("run", local / source, tmp_path / "out", *flags).status == 0
    assert cli("run", f"{sources}/{source}", dest, *flags).status == 0
    assert s3.contents(dest) == contents(tmp_path / "out")
    assert "is complete" in cli("run", f"{sources}/{source}", dest, *flags).out


@pytest.mark.parametrize(
    "name",
    sample_folders("dataset_info.json", "rlds", "rlds-schemas/kitchen_sink_array_record")
    + sample_folders("meta/info.json", "lerobot"),
)
def test_real_datasets_copy_alike(cli, s3, samples, dest, tmp_path, name):
    url = s3.upload(samples / "data" / name, f"s3://data/samples/{name}")
    local, remote = cli("run", samples / "data" / name, tmp_path / "out"), cli("run", url, dest)
    assert local.status == remote.status == 0, remote.err
    assert s3.contents(dest) == contents(tmp_path / "out")


def test_a_table_goes_there_and_back(cli, s3, dest, tmp_path):
    s3.client.pipe_file("data/tables/rows.csv", b"a,b\n1,x\n2,y\n")
    assert cli("run", "s3://data/tables/rows.csv", dest, "--to", "parquet").status == 0
    assert cli("run", dest, tmp_path / "back", "--to", "csv").status == 0
    assert (tmp_path / "back/data.csv").read_text().replace('"', "").split() == ["a,b", "1,x", "2,y"]


@pytest.mark.parametrize("source", ["rlds", "lerobot"])
def test_inspect_check_and_fit_say_the_same(cli, s3, local, sources, dest, tmp_path, source):
    url, path = f"{sources}/{source}", local / source
    for verb in ("inspect", "check"):
        there, here = cli(verb, url, "--json"), cli(verb, path, "--json")
        assert there.status == here.status == 0 and there.out.replace(url, str(path)) == here.out
    step = "normalize: {keys: [action], method: quantile}"
    assert cli("fit", url, "-t", step, "--out", f"{dest}/fitted.json").status == 0
    assert cli("fit", path, "-t", step, "--out", tmp_path / "fitted.json").status == 0
    assert s3.contents(dest) == contents(tmp_path)
    assert refold.Recipe.load(f"{dest}/fitted.json") == refold.Recipe.load(tmp_path / "fitted.json")


@pytest.mark.parametrize("source", ["rlds", "lerobot"])
def test_the_loader_gives_the_same_batches(local, sources, source):
    steps = recipe({"resize": {"size": 32}})
    there, here = (refold.Loader(refold.open(f"{root}/{source}"), steps, 16) for root in (sources, local))
    np.testing.assert_equal(list(there), list(here))


def test_mod_takes_buckets_for_its_folders(cli, s3, local, dest, tmp_path):
    s3.upload(local / "rlds", "s3://public/tfds/made_up/1.0.0")
    refold.rewrite(local / "rlds", tmp_path / "expected", recipe("flip_channels"))
    flags = ["--dataset=made_up", "--data_dir=s3://public/tfds", f"--target_dir={dest}", "--mods=flip_image_channels"]
    assert cli("mod", *flags, "--anonymous").status == 0
    written, expected = s3.contents(f"{dest}/made_up/1.0.0"), contents(tmp_path / "expected")
    assert {**written, "refold.json": b""} == {**expected, "refold.json": b""}


def test_a_public_bucket_needs_no_credentials(s3, local, command):
    url = s3.upload(local / "rlds", "s3://public/open")
    nothing = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
    assert "24 episodes" in command("inspect", url, "--anonymous", **nothing).finish()
    assert "pass --anonymous" in command("inspect", url, **nothing).finish(2)
    assert "anonymous access is refused" in command("inspect", "s3://data/ready", "--anonymous").finish(2)


@pytest.mark.parametrize(
    ("source", "target", "variables", "message"),
    [
        ("s3://data/sources/rlds", "out", {"AWS_SECRET_ACCESS_KEY": f"{SECRET}-wrong"}, "AWS_SECRET_ACCESS_KEY"),
        ("s3://data/sources/rlds", "out", {"AWS_ACCESS_KEY_ID": f"{KEY}-wrong"}, "access is refused"),
        ("s3://data/sources/rlds", "s3://data/refused", {"AWS_ACCESS_KEY_ID": READER}, "writing is refused"),
        ("s3://data/sources/rlds", "s3://data/./x/../sources/rlds/inside", {}, "lies inside the source"),
        ("s3://data/sources/rlds", "out", {"AWS_ENDPOINT_URL": "127.0.0.1:{port}"}, "Start the endpoint with"),
        ("s3://nowhere/rlds", "out", {}, "no such bucket"),
        ("s3://data/sources/rlds", "s3://nowhere/out", {}, "no such bucket"),
        ("s3://data/sources/rldz", "out", {}, "Did you mean 'rlds'?"),
        ("s3://data/sources/rlds", "s3a://data/sources/rlds/inside/", {}, "lies inside the source"),
        ("s3://data/sources/rlds", "s3://data/sources/lerobot/meta", {}, "refold did not write"),
        (f"s3://{KEY}:{SECRET}@data/sources/rlds", "out", {}, "Credentials go in AWS_ACCESS_KEY_ID"),
        ("s3://data/sources/rlds", "out", {"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}"}, "Check the address"),
    ],
)
def test_a_mistake_is_named_within_seconds(s3, sources, command, source, target, variables, message):
    began = time.monotonic()
    output = command("run", source, target, **{k: v.format(port=free_port()) for k, v in variables.items()}).finish(2)
    assert time.monotonic() - began < 20
    assert message in output and SECRET not in output and KEY not in output
    assert not s3.client.exists("nowhere")


def test_overwrite_replaces_an_output_and_spares_the_rest(cli, s3, local, sources, dest, tmp_path):
    cli("run", f"{sources}/lerobot", dest)
    s3.client.pipe_file(f"{dest}/notes.txt", b"mine")
    assert "another job" in cli("run", f"{sources}/rlds", dest).err
    assert cli("run", f"{sources}/rlds", dest, "--overwrite").status == 0
    cli("run", local / "rlds", tmp_path / "out")
    assert s3.contents(dest) == {**contents(tmp_path / "out"), "notes.txt": b"mine"}


def test_a_listing_of_several_pages_and_an_upload_of_several_parts(cli, s3, dest, tmp_path):
    noise = np.random.default_rng(0).random((40, 1 << 18), np.float32)
    source = tmp_path / "large"
    refold.rewrite(
        refold.testing.make_dataset([refold.Field("x", shape=(1 << 18,))], [{"x": noise}]), source, to="rlds"
    )
    url = s3.upload(source, "s3://data/large")
    s3.client.pipe({f"{url}/a-{number}.labels.txt": b"x" for number in range(1001)})
    assert len(refold.open(url).reader.files) == 1001 + len(contents(source))
    assert cli("run", url, dest).status == 0
    np.testing.assert_array_equal(refold.open(dest)[0]["x"], noise)
    assert json.loads(s3.client.cat_file(f"{dest}/refold.json"))["summary"]["kept"] == 1
