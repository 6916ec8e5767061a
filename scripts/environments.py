"""The environments that conformance tests and benchmarks run other tools in, cached outside the checkout.

They live in $REFOLD_CACHE, by default ~/.cache/refold. Each is rebuilt when its definition changes.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("REFOLD_CACHE") or Path.home() / ".cache" / "refold")
OFFLINE = ROOT / "scripts" / "offline"
UV = Path(sys.executable).with_name("uv")

TFDS = {
    # What trainers still pin.
    "4.9.2": (
        "3.10",
        "tensorflow-cpu==2.13.0 tensorflow-datasets==4.9.2 tensorflow-metadata==1.13.1 protobuf<4 "
        "array-record<0.5 scikit-image<0.23 numpy==1.24.3 pillow",
    ),
    # TensorFlow 2.22 does not import beside numpy 2.6.
    "4.9.10": ("3.12", "tensorflow-cpu==2.22.1 tensorflow-datasets==4.9.10 numpy<2.6 importlib-resources pillow"),
}


# The CPU builds of PyTorch and torchcodec, and with them the ffmpeg program. pip alone would fetch CUDA.
LEROBOT_BASE = "python=3.12 pip pytorch=*=cpu* torchvision=*=cpu* torchcodec=*=cpu*"
LEROBOT = "lerobot[dataset]==0.7.1"
# The last release that reads v2.1, laid over the same environment.
OLD_LEROBOT = (
    "lerobot==0.3.3 datasets==3.6.0 huggingface-hub==0.34.4 dill==0.3.8 multiprocess==0.70.16 "
    "fsspec==2025.3.0 numpy==2.2.6"
)
# What `lerobot[lancedb-convert]==0.7.1` adds to that environment, laid over it likewise.
LANCE = (
    "lerobot-lancedb==0.3.1 lancedb==0.42.1 lance-namespace==0.13.0 lance-namespace-urllib3-client==0.13.0 "
    "deprecation==2.1.0 pydantic==2.14.4 pydantic-core==2.50.5 annotated-types==0.8.0 typing-inspection==0.4.5"
)
# What lerobot's tokenizing processors need beyond that environment.
TRANSFORMERS = (
    "transformers==5.22.2 tokenizers==0.23.3 scipy==1.18.1 regex==2026.12.25 typer==0.29.5 annotated-doc==0.0.7 "
    "shellingham==1.5.4 rich==15.0.0 markdown-it-py==4.4.0 mdurl==0.1.2 pygments==2.21.1 pydantic==2.14.4 "
    "pydantic-core==2.50.5 annotated-types==0.8.0 typing-inspection==0.4.5"
)
# What `lerobot-train` and refold itself need beyond that environment.
TRAINER = (
    "accelerate==1.16.0 psutil==7.2.2 annotated-doc==0.0.7 annotated-types==0.9.0 cykooz-resizer==4.0.1 "
    "fastcrc==0.5.0 h5py==3.16.0 imagecodecs==2026.11.11 markdown-it-py==4.4.0 mdurl==0.1.2 pycocotools==2.0.11 "
    "pydantic==2.14.4 pydantic-core==2.50.5 pygments==2.21.1 rich==15.0.0 shellingham==1.5.4 simplejpeg==1.9.0 "
    "typer==0.31.1 typing-inspection==0.4.5 trackio==0.47.0 brotli==1.2.1 httptools==0.9.0 orjson==3.13.0 "
    "nvidia-ml-py==13.620.70 python-dotenv==1.2.5 python-multipart==0.0.37 starlette==1.11.2 uvicorn==0.58.0 "
    "uvloop==0.24.0 watchfiles==1.3.0 websockets==17.4"
)
# What converters of recordings need beyond that environment.
CONVERTER = "h5py==3.16.0 rosbags==0.11.9 apsw backports.zstd lz4 ruamel.yaml"
SEAWEEDFS = "seaweedfs>=4"
OLDEST_PYTHON = "3.10"
TEST_TOOLS = "pytest hypothesis filelock google-crc32c protobuf pic-scale scikit-learn gcp-storage-emulator h5py mcap"


def find_python(version):
    """An interpreter of pyenv's, whose shims hide all but one. Otherwise uv finds or fetches the version."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    return str(max(pyenv.glob(f"versions/{version}.*/bin/python"), default=version))


@contextmanager
def cached(name, definition):
    """Yield a folder, and whether it is still to be built. It counts as built once the block ends well."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(definition).encode()).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        ready = (folder / ".ready").exists()
        if not ready:
            shutil.rmtree(folder, ignore_errors=True)
        yield folder, not ready
        (folder / ".ready").touch()


def make_venv(folder, version, *requirements):
    """Returns its Python."""
    python = Path(folder) / "bin" / "python"
    subprocess.run([UV, "venv", "--quiet", "--no-project", "--python", find_python(version), folder], check=True)
    subprocess.run(
        [UV, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *requirements], check=True
    )
    return python


def tfds_python(release):
    version, requirements = TFDS[release]
    with cached(f"tfds-{release}", TFDS[release]) as (folder, is_new):
        if is_new:
            make_venv(folder, version, *requirements.split())
    return folder / "bin" / "python"


def lowest_versions():
    """The lowest version that pyproject.toml allows of each dependency, with the newest of what those need."""
    resolve = [UV, "pip", "compile", "--quiet", "--no-header", "--no-annotate", "--resolution", "lowest-direct"]
    project = [ROOT / "pyproject.toml", "--extra", "all", "--python", find_python(OLDEST_PYTHON)]
    return subprocess.run([*resolve, *project], stdout=subprocess.PIPE, text=True, check=True).stdout.split()


def lowest_python():
    """The oldest Python that refold supports, with `lowest_versions` and the test tools, but without refold."""
    requirements = [*lowest_versions(), *TEST_TOOLS.split()]
    with cached("lowest", (OLDEST_PYTHON, requirements)) as (folder, is_new):
        if is_new:
            make_venv(folder, OLDEST_PYTHON, *requirements)
    return folder / "bin" / "python"


def _conda_create(folder, packages):
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder, "--override-channels"]
    subprocess.run([*create, "--channel", "conda-forge", *packages.split()], check=True)


def seaweedfs():
    """The program that is the S3 server. Installing it needs micromamba."""
    with cached("seaweedfs", SEAWEEDFS) as (folder, is_new):
        if is_new:
            _conda_create(folder, SEAWEEDFS)
    return folder / "bin" / "weed"


def lerobot_environment():
    """Its folder, with `bin/python` and `bin/ffmpeg`. Building it needs micromamba."""
    with cached("lerobot", (LEROBOT_BASE, LEROBOT)) as (folder, is_new):
        if is_new:
            _conda_create(folder, LEROBOT_BASE)
            subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", LEROBOT], check=True)
    return folder


def _laid_over_lerobot(name, packages):
    python = lerobot_environment() / "bin" / "python"
    with cached(name, packages) as (folder, is_new):
        if is_new:
            install = [UV, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, "--no-deps"]
            subprocess.run([*install, "--target", folder, *packages.split()], check=True)
    return python, {"PYTHONPATH": str(folder)}


def lerobot_python(release):
    """The Python that has lerobot 0.7.1 or 0.3.3, and the variables to run it with."""
    if release == "0.7.1":
        return lerobot_environment() / "bin" / "python", {}
    return _laid_over_lerobot("lerobot-0.3.3", OLD_LEROBOT)


def lance_python():
    """The Python that has lerobot 0.7.1 with its Lance back end and converter, and the variables to run it with."""
    return _laid_over_lerobot("lerobot-lance", LANCE)


def transformers_python():
    """The Python that has lerobot 0.7.1 with transformers and SciPy, and the variables to run it with."""
    return _laid_over_lerobot("lerobot-transformers", TRANSFORMERS)


def converter_python():
    """The Python that has lerobot 0.7.1 with h5py and rosbags, and the variables to run it with."""
    return _laid_over_lerobot("lerobot-converter", CONVERTER)


def trainer_python():
    """The Python that has `lerobot-train` and this checkout's refold, and the variables to run it with."""
    python, variables = _laid_over_lerobot("lerobot-trainer", TRAINER)
    return python, {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), variables["PYTHONPATH"]])}


def run_offline(*command, env=None):
    """Run with loopback only, and return what it printed."""
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
    done = subprocess.run(
        [OFFLINE, *map(str, command)], env={**os.environ, **quiet, **(env or {})}, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-4000:]}")
    return done.stdout
