"""Installs the torch that fits this machine, before pip would fetch gigabytes of CUDA libraries that it cannot use.

Run it with the environment's Python. It needs only the standard library and pip. Where it finds no better build it
installs nothing, and pip then takes the usual one.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

PIP = [sys.executable, "-m", "pip"]
NAMES = ("torch", "torchvision")


def requirements() -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    return [line for line in project["dependencies"] if re.split("[<>=]", line)[0] in NAMES]


def output(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if result.returncode else result.stdout


def has_own_indexes() -> bool:
    """A mirror or a cache. Then nothing is fetched from anywhere else."""
    return bool(re.search(r"\.(index-url|extra-index-url|find-links|no-index)=", output(*PIP, "config", "list")))


def cpu_builds() -> list[str]:
    """The newest CPU builds that pip's indexes offer. They must be of both libraries, whose compiled parts pair up."""
    found = [re.search(r"[\d.]+\+cpu", output(*PIP, "index", "versions", name)) for name in NAMES]
    return (
        [f"{name}=={version[0]}" for name, version in zip(NAMES, found, strict=True) if version] if all(found) else []
    )


def plan() -> list[list[str]]:
    """The commands to run."""
    if index := os.environ.get("TORCH_INDEX"):
        return [[*PIP, "install", "--no-compile", "--index-url", index, *requirements()]]
    if sys.platform != "linux" or output(*PIP, "show", "torch"):
        return []
    if not has_own_indexes():
        uv = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--torch-backend=auto"]
        return [[*PIP, "install", "uv"], [*uv, *requirements()]]
    if shutil.which("nvidia-smi") and output("nvidia-smi", "--list-gpus"):
        return []
    if builds := cpu_builds():
        return [[*PIP, "install", "--no-compile", *builds, *requirements()]]
    print("pip's indexes offer no CPU builds of torch and torchvision, so the large CUDA ones are installed.")
    print("To name an index that has them: make demo TORCH_INDEX=URL")
    return []


def main() -> int:
    for command in plan():
        if status := subprocess.run(command, check=False).returncode:
            if os.environ.get("TORCH_INDEX"):
                return status
            print("The torch for this machine could not be installed, so the usual build will be.")
            break
    return 0


if __name__ == "__main__":
    sys.exit(main())
