"""The build cache and the choice of path. A one-line library stands in where the kernels' content does not matter."""

import dataclasses
import multiprocessing
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from concept_kernels import backend, backends, build, nt_xent, plain, reference, targets
from tests.kernels.support import CPU, assert_near, random


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPT_KERNELS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def tiny(tmp_path, cache):
    (tmp_path / "tiny.cpp").write_text("int answer() { return 42; }\n")
    return targets.Target("tiny", tmp_path / "tiny.cpp", ("-shared", "-fPIC", "-Wl,--as-needed"))


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Counts runs of the real compiler. While a file named `stall` exists, it waits before it starts."""
    script, log = tmp_path / "counting-c++", tmp_path / "compilations"
    script.write_text(
        f'#!/bin/sh\necho >> "{log}"\nwhile [ -e "{tmp_path}/stall" ]; do sleep 0.05; done\n'
        f'exec {" ".join(targets.find_host_compiler())} "$@"\n'
    )
    script.chmod(0o755)
    log.touch()
    monkeypatch.setenv("CXX", str(script))
    return lambda: len(log.read_text())


@pytest.fixture
def first_use(monkeypatch):
    """As in a new process."""
    monkeypatch.setattr(backends, "_chosen", {})
    monkeypatch.setattr(build, "load", build.load.__wrapped__)


def test_many_starting_together_build_once(tiny, compilations):
    with ThreadPoolExecutor(6) as pool:
        libraries = set(pool.map(build.build, [tiny] * 6))
    assert (len(libraries), compilations()) == (1, 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_build_leaves_no_lock(tiny, compilations, tmp_path):
    (tmp_path / "stall").touch()
    builder = multiprocessing.get_context("fork").Process(target=build.build, args=(tiny,))
    builder.start()
    while compilations() == 0 and builder.is_alive():
        time.sleep(0.01)
    os.kill(builder.pid, signal.SIGKILL)
    (tmp_path / "stall").unlink()
    builder.join()
    assert build.build(tiny).exists()
    assert (builder.exitcode, compilations()) == (-signal.SIGKILL, 2)


def test_a_damaged_library_is_built_again(tiny):
    library = build.build(tiny)
    whole = library.read_bytes()
    library.write_bytes(whole[:100])
    assert len(build.build(tiny).read_bytes()) == len(whole)


def test_an_intact_library_that_does_not_load_here_is_passed_over(tiny, compilations):
    library, foreign = build.build(tiny), b"built for another system"
    library.unlink()
    library.with_stem(build._checksum(foreign)).write_bytes(foreign)
    build.load(tiny)
    assert compilations() == 2


def test_other_flags_sources_or_systems_get_their_own_entry(tiny, monkeypatch):
    libraries = [build.build(tiny), build.build(dataclasses.replace(tiny, flags=(*tiny.flags, "-O1")))]
    tiny.source.write_text("int answer() { return 43; }\n")
    libraries.append(build.build(tiny))
    monkeypatch.setattr("platform.machine", lambda: "another")
    libraries.append(build.build(tiny))
    assert len({library.parent for library in libraries}) == 4


def test_a_filled_cache_needs_no_compiler(tiny, monkeypatch):
    library = build.build(tiny)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.build(tiny) == library


def test_an_unusable_cache_folder_is_passed_over(tiny, cache, caplog):
    cache.write_text("a file is in the way")
    assert build.build(tiny).exists()
    assert "CONCEPT_KERNELS_CACHE" in caplog.text


def test_a_compile_error_carries_the_compilers_words(tiny):
    tiny.source.write_text("#error the reason\n")
    with pytest.raises(targets.BuildError, match="the reason"):
        build.build(tiny)


def test_without_a_compiler_the_plain_path_runs_and_says_so_once(cache, first_use, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    a, b = random(2, 5, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_near(nt_xent(a, b), reference.nt_xent(a, b), 1e-6)
        assert backend("cpu") == "fallback"
    assert len(caught) == 1
    assert "no C++ compiler was found" in str(caught[0].message)


def test_the_plain_path_can_be_forced_and_builds_nothing(cache, first_use, monkeypatch):
    monkeypatch.setenv("CONCEPT_KERNELS", "fallback")
    assert backend("cpu") == "fallback"
    assert not cache.exists()
    monkeypatch.setenv("CONCEPT_KERNELS", "falback")
    with pytest.raises(ValueError, match="'auto' or 'fallback'"):
        backend("cpu")


@pytest.mark.parametrize(
    ("function", "result"),
    [("mix_forward", 0), ("mix_forward", 1), ("mix_backward", 1), ("nt_xent", 0), ("nt_xent", 1)],
)
@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_kernels_that_fail_the_first_use_check_are_loudly_replaced(function, result, factor):
    def slightly_wrong(*arguments):
        results = getattr(plain.KERNELS, function)(*arguments)
        results[result].mul_(factor)
        return results

    with pytest.warns(RuntimeWarning, match="FAILED THEIR CHECK"):
        assert backends.checked(dataclasses.replace(plain.KERNELS, **{function: slightly_wrong}), CPU) is plain.KERNELS


def test_first_use_inside_autocast_passes_and_draws_no_random_numbers(monkeypatch):
    monkeypatch.setattr(backends, "_chosen", {})
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert backend("cpu") == "native"
    assert torch.equal(torch.get_rng_state(), state)
