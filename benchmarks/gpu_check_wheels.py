"""The packages that `make gpu-check` needs, and how they reach a machine that has no network.

`python -m benchmarks.gpu_check_wheels FOLDER` fetches them. This module needs only the standard library.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
from pathlib import Path

# These must be the user's own: they are large, and torch's build has to suit the driver. They bring numpy,
# safetensors, tokenizers, filelock, jinja2, tqdm, pyyaml and packaging with them.
OWN = {"torch": ">=2.11", "transformers": ">=5.17,<6"}

# All that is needed beyond those, dependencies included.
WHEELS = {
    "hydra-core": ">=1.3.2,<1.4",
    "omegaconf": ">=2.2,<2.4",
    "antlr4-python3-runtime": "==4.9.*",
    "highspy": ">=1.8",
    "psutil": ">=5.9",
    "xxhash": "",
    "pytest": ">=8",
    "iniconfig": "",
    "pluggy": ">=1.5",
    "pygments": "",
    "pytest-xdist": "",
    "execnet": ">=2.1",
}
_SOURCE_ONLY = "antlr4-python3-runtime"  # pure Python, so a wheel that is built here serves anywhere


def missing(wanted: dict[str, str]) -> list[str]:
    """The requirements that this Python lacks, or has in another version."""
    lacking = []
    for name, versions in wanted.items():
        try:
            version = importlib.metadata.version(name)
            from packaging.specifiers import SpecifierSet
        except ImportError:
            lacking.append(name + versions)
            continue
        if not SpecifierSet(versions).contains(version, prereleases=True):
            lacking.append(name + versions)
    return lacking


def install(requirements: list[str], wheels: Path, target: Path) -> str | None:
    """Unpacks them into `target`, and changes nothing else. Returns why that failed, if it did."""
    if not any(wheels.glob("*.whl")):
        return f"{wheels} holds no wheels"
    environment = dict(os.environ)
    if importlib.util.find_spec("pip") is None:
        # As in an environment that uv made. pip runs from its own wheel.
        environment["PYTHONPATH"] = os.pathsep.join(map(str, wheels.glob("pip-*.whl")))
    options = ["--isolated", "--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check", "--quiet"]
    command = [sys.executable, "-m", "pip", "install", *options, "--find-links", str(wheels), "--target", str(target)]
    result = subprocess.run([*command, *requirements], env=environment, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    return result.stderr.strip().rpartition("\n")[2]


def fetch(folder: Path, python_version: str, machine: str) -> None:
    """Downloads every wheel for a Linux machine with this Python, which need not be the one that runs this."""
    pip = [sys.executable, "-m", "pip"]
    source = _SOURCE_ONLY + WHEELS[_SOURCE_ONLY]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", str(folder), source], check=True)
    target = ["--python-version", python_version, "--implementation", "cp", "--only-binary", ":all:"]
    # pip matches a platform's name exactly. glibc 2.28 is the oldest that torch itself runs on.
    for name in ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))):
        target += ["--platform", f"{name}_{machine}"]
    requirements = [name + versions for name, versions in WHEELS.items() if name != _SOURCE_ONLY]
    subprocess.run([*pip, "download", "--no-deps", "--dest", str(folder), *target, *requirements, "pip"], check=True)


def this_target() -> str:
    """The variables of `make gpu-check-wheels` that describe this machine."""
    return f"FOR_PYTHON={sys.version_info.major}.{sys.version_info.minor} FOR_MACHINE={platform.machine()}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fetch the wheels that `make gpu-check` may need.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="3.12", help="of the machine with the GPUs")
    parser.add_argument("--machine", default="x86_64", help="its processor: x86_64 or aarch64")
    arguments = parser.parse_args()
    fetch(arguments.folder, arguments.python_version, arguments.machine)
