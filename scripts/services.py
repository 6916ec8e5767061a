"""A real S3 server and a real Ray cluster, for conformance tests and benchmarks. Use them under `scripts/offline`."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import s3fs

from scripts.environments import seaweedfs

RAY = Path(sys.executable).with_name("ray")
KEY, READER, SECRET = "refold-test-key", "refold-read-only-key", "refold-test-secret-0123456789"


def require_loopback_only():
    _, *routes = Path("/proc/net/route").read_text().splitlines()
    if routes:
        raise RuntimeError("Ray contacts outside addresses as it starts. Run this under scripts/offline.")


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start(command, log, **options):
    require_loopback_only()
    with Path(log).open("ab") as file:
        return subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, start_new_session=True, **options)


def kill(process):
    """With all that it started, and with no chance to tidy up."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class S3Server:
    """SeaweedFS with the buckets `data` and `public`. Anyone may read the second."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="s3-"))
        # It names sockets in /tmp after its ports, so servers must differ in them even across namespaces.
        first = 2000 + 4 * secrets.randbelow(1500)
        self._ports = {f"{part}.port": first + n for n, part in enumerate(("s3", "master", "volume", "filer"))}
        self.url = f"http://127.0.0.1:{first}"
        self.environment = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": self.url}
        once = {"retries": {"total_max_attempts": 1}, "connect_timeout": 60}  # Its loop is busy with large uploads.
        self.client = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=self.url, use_listings_cache=False, config_kwargs=once
        )
        identities = [
            {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
            {
                "name": "reader",
                "credentials": [{"accessKey": READER, "secretKey": SECRET}],
                "actions": ["Read", "List"],
            },
            {"name": "anonymous", "actions": ["Read:public", "List:public"]},
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        kill(self._process)
        shutil.rmtree(self.folder)
        for port in self._ports.values():
            for name in (f"seaweedfs-*-{port}.sock", f"seaweedfs-*-grpc-{port + 10000}.sock"):
                for file in Path("/tmp").glob(name):
                    file.unlink()

    def start(self):
        flags = {"dir": self.folder, "ip": "127.0.0.1", "s3.config": self.folder / "s3.json", "s3.port.iceberg": 0}
        flags |= {"volume.max": 100, "master.volumeSizeLimitMB": 1024, "volume.preStopSeconds": 0}
        flags |= {"master.peers": "none", "master.electionTimeout": "1s", **self._ports}
        command = [seaweedfs(), "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        self._process = start(command, self.folder / "log", cwd=self.folder, env={"PATH": os.environ["PATH"]})
        wait_for(self._is_ready, f"SeaweedFS, which logs to {self.folder / 'log'}")

    def _is_ready(self):
        with suppress(Exception):  # It refuses in many ways until all its parts have found each other.
            for bucket in ("data", "public"):
                self.client.makedirs(bucket, exist_ok=True)
                self.client.pipe_file(f"{bucket}/ready", b"ready")
            return True
        return False

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def upload(self, folder, url):
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        self.client.put([str(f) for f in files], [f"{url}/{f.relative_to(folder)}" for f in files])
        return url

    def contents(self, url):
        prefix = url.removeprefix("s3://") + "/"
        return {name.removeprefix(prefix): self.client.cat_file(name) for name in self.client.find(url)}


class RayCluster:
    """A head and a second node, each with one CPU. They have no credentials, and a working folder of their own."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))  # Short, since its sockets' paths are limited.
        self.address = f"127.0.0.1:{free_port()}"
        self.environment = {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
        """What a driver needs to be let in."""
        self._nodes = []

    def __enter__(self):
        port = self.address.rpartition(":")[2]
        self._start("--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={self.folder}")
        self.add_node()
        return self

    def __exit__(self, *_):
        while self._nodes:
            self.kill_node()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, *flags):
        name = f"node-{len(list(self.folder.glob('node-*')))}"
        log = self.folder / f"{name}.log"
        environment = {k: v for k, v in os.environ.items() if k not in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
        environment |= {**self.environment, "REFOLD_TEST_NODE": name, "PYTHONUNBUFFERED": "1"}
        command = [RAY, "start", "--block", "--num-cpus=1", "--object-store-memory=200000000", *flags]
        self._nodes.append(start([*command, "--node-ip-address=127.0.0.1"], log, cwd=self.folder, env=environment))
        wait_for(lambda: "Ray runtime started" in log.read_text() or self._nodes[-1].poll() is not None, "Ray")
        if self._nodes[-1].poll() is not None:
            raise RuntimeError(f"Ray did not start:\n{log.read_text()}")

    def add_node(self):
        # Nodes on one machine would otherwise race for the same ports.
        first = 20000 + 200 * len(list(self.folder.glob("node-*")))
        self._start(f"--address={self.address}", f"--min-worker-port={first}", f"--max-worker-port={first + 199}")

    def kill_node(self):
        """The latest to have joined."""
        kill(self._nodes.pop())
