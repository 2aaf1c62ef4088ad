"""What can be known of the native sources without the hardware that they are for."""

import dataclasses
import os
import platform
import re
import subprocess

import pytest

from concept_kernels import build, selfcheck, targets
from tests.kernels.support import CPU, NATIVE_SOURCES, emulated_cuda_kernels

SANITIZER_REPORTS = {"thread": "data race", "address,undefined": "heap-buffer-overflow"}


def run(*command, check=True):
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # the leak check needs ptrace, which CI may forbid
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert result.returncode == 0 or not check, result.stderr[-4000:]
    return result


@pytest.fixture
def nvcc():
    try:
        return targets.find_nvcc()
    except targets.BuildError:
        pytest.skip("needs nvcc")


def test_the_nvcc_extra_is_preferred_unless_a_toolkit_is_named(monkeypatch, tmp_path):
    if targets.wheel_nvcc() is None:
        pytest.skip("needs the nvcc extra")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    assert targets.find_nvcc() == targets.wheel_nvcc()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(targets.BuildError, match="nvcc was not found"):
        targets.find_nvcc()


def test_cuda_library_builds_and_registers_for_sm_90(nvcc, monkeypatch):
    if targets.wheel_nvcc():
        monkeypatch.delenv("CUDA_HOME", raising=False)
    ops = build.load(targets.cuda_target(9, 0))
    assert all(op.default.has_kernel_for_dispatch_key("CUDA") for op in (ops.mix_backward, ops.fold_tile))


def test_cuda_kernels_compile_for_sm_80_with_wide_loads_and_no_spills(nvcc, tmp_path):
    target = targets.cuda_target(8, 0)
    flags = [flag for flag in target.flags if flag != "-shared"]
    flags += ["-cubin", "-keep", f"-keep-dir={tmp_path}", "-Xptxas=-v", "-DCK_NAMESPACE=unused"]
    report = run(*nvcc, *flags, "-isystem", targets.TORCH / "include", target.source, "-o", tmp_path / "ops.cubin")
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report.stderr)) == {"0"}
    kernels = (tmp_path / "ops.ptx").read_text().split(".entry ")[1:]
    wide_kernels = [code for code in kernels if re.search(r"Li[48]E", code.split("(")[0])]
    assert len(wide_kernels) >= 15
    assert all(re.search(r"ld\.global(\.nc)?\.v4\.[fub]32", code) for code in wide_kernels)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_the_avx512_library_builds():
    target = targets.cpu_target("avx512")
    assert build.build(dataclasses.replace(target, flags=(*target.flags, "-O0"))).exists()


def test_cuda_source_passes_the_first_use_check():
    assert selfcheck.check(emulated_cuda_kernels(tile_side=None), CPU) is None


@pytest.mark.parametrize("sanitizer", SANITIZER_REPORTS)
def test_cuda_and_cpu_kernels_are_clean_under_sanitizers(sanitizer, tmp_path):
    program = tmp_path / "sanitize"
    flags = ["-std=c++20", "-O0", "-g1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    run(*targets.find_host_compiler(), *flags, f"-I{targets.SOURCES}", NATIVE_SOURCES / "sanitize.cpp", "-o", program)
    assert SANITIZER_REPORTS[sanitizer] in run(program, "faulty", check=False).stderr
    result = run(program)
    assert (result.stdout, result.stderr) == ("finished\n", "")
