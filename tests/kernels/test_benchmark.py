import csv

import pytest
import torch

from benchmarks import timing
from benchmarks.speed import kernels, kernels_cases, kernels_plot
from benchmarks.speed.kernels_cases import FALLBACK, FLOOR, OURS
from tests.kernels.support import CPU, assert_near


def without_compile(case):
    del case.works["torch.compile"]  # the same function as another peer, and slow to start
    return case


@pytest.mark.parametrize(
    ("make_case", "shape"),
    [
        (kernels_cases.nt_xent_case, (6, 5)),
        (kernels_cases.nt_xent_case, (3, 6, 5)),
        (kernels_cases.mixing_case, (6, 3, 4)),
    ],
)
def test_every_peer_computes_the_same_gradients(make_case, shape):
    works = without_compile(make_case(shape, torch.float32, CPU)).works
    ours = works.pop(OURS)()
    del works[FLOOR]
    assert len(works) >= 2
    for work in works.values():
        for got, expected in zip(work(), ours, strict=True):
            assert_near(got, expected, 1e-5)


def test_writes_a_row_for_each_provider_and_a_plot(tmp_path):
    case = without_compile(kernels_cases.mixing_case((6, 3, 4), torch.float32, CPU))
    rows = kernels.measure(case, CPU, min_seconds=0)
    timing.write_csv(tmp_path / "table.csv", rows)
    kernels_plot.draw(rows, tmp_path / "plot.png")
    written = {row["provider"]: row for row in csv.DictReader((tmp_path / "table.csv").read_text().splitlines())}
    assert list(written) == list(case.works)
    assert (written[OURS]["times_ours"], written[FALLBACK]["backend"]) == ("1.0", "native")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_peak_memory_sees_a_passing_allocation():
    peak = timing.peak_megabytes(lambda: torch.ones(25_000_000).sum())
    if peak is None:
        pytest.skip("this system does not report peak memory")
    assert 95 < peak < 120
