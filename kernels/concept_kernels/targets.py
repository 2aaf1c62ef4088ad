"""The native libraries that can be built, and the compiler commands for them."""

import importlib.util
import os
import platform
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "csrc"
TORCH = Path(torch.__file__).parent
# The stable ABI as of torch 2.10: one build serves every later release.
COMMON_FLAGS = ("-std=c++17", "-shared", "-DTORCH_TARGET_VERSION=0x020a000000000000")
HOST_FLAGS = ("-fPIC", "-fvisibility=hidden")
CPU_OPTIMISATION = ("-O3", "-ffp-contract=fast", "-fno-math-errno")  # not -ffast-math, which loses NaN
AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c", "-mprfchw")
INSTRUCTION_SETS = {
    "portable": (),
    "avx2": AVX2_FLAGS,
    "avx512": (*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
}


class BuildError(RuntimeError):
    """A native library could not be built or loaded."""


@dataclass(frozen=True)
class Target:
    name: str
    source: Path
    flags: tuple[str, ...]
    uses_nvcc: bool = False

    @property
    def namespace(self) -> str:
        return f"concept_kernels_{self.name}"

    def command(self, output: Path) -> list[str]:
        libraries = ["-ltorch_cpu", "-ltorch_cuda"] if self.uses_nvcc else ["-ltorch_cpu"]
        return [
            *(find_nvcc() if self.uses_nvcc else find_host_compiler()),
            *self.flags,
            f"-DCK_NAMESPACE={self.namespace}",
            *("-isystem", str(TORCH / "include"), str(self.source), "-o", str(output)),
            *(f"-L{TORCH / 'lib'}", *libraries),
        ]


def cpu_target(instruction_set: str | None = None) -> Target:
    """By default, for the widest vectors that torch itself uses here (so ATEN_CPU_CAPABILITY applies)."""
    if instruction_set is None:
        capability = torch.backends.cpu.get_cpu_capability().lower()
        instruction_set = capability if capability in INSTRUCTION_SETS else "portable"
    flags = (*COMMON_FLAGS, *HOST_FLAGS, *CPU_OPTIMISATION, *INSTRUCTION_SETS[instruction_set])
    return Target(instruction_set, SOURCES / "cpu" / "ops.cpp", flags)


def cuda_target(major: int, minor: int) -> Target:
    architecture = f"sm_{major}{minor}"
    # -O1 is for the host code, which only launches kernels. nvcc always optimises device code fully.
    flags = (*COMMON_FLAGS, "-O1", "-DUSE_CUDA", f"-arch={architecture}", "-Xcompiler", ",".join(HOST_FLAGS))
    return Target(architecture, SOURCES / "cuda" / "ops.cu", flags, uses_nvcc=True)


def platform_description() -> str:
    """Everything but the sources and flags that decides whether a library built elsewhere loads here."""
    return f"{sys.platform} {platform.machine()} {platform.libc_ver()} cuda {torch.version.cuda}"


def find_host_compiler() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    for command in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"no C++ compiler was found ({chosen or 'c++, g++ or clang++'}): install one, or set CXX")


def find_nvcc() -> list[str]:
    home = os.environ.get("CUDA_HOME")
    if not home and (from_wheels := wheel_nvcc()):  # it is of torch's own CUDA release, which the system's may not be
        return from_wheels
    for candidate in [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]:
        if shutil.which(candidate):
            return [candidate]
    raise BuildError('nvcc was not found: run pip install ".[nvcc]", or install the CUDA toolkit and set CUDA_HOME')


def wheel_nvcc() -> list[str] | None:
    """The compiler of the `nvcc` extra, if it is installed."""
    release = (torch.version.cuda or "").partition(".")[0]
    namespace = importlib.util.find_spec("nvidia")
    for folder in (namespace and namespace.submodule_search_locations) or ():
        root = Path(folder, f"cu{release}")
        if (root / "bin" / "nvcc").is_file():
            return [str(root / "bin" / "nvcc"), f"-L{root / 'lib'}"]
    return None
