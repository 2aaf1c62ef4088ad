"""Times the fused ops against their peers and the hardware's floor; writes a CSV and a plot."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed

import concept_kernels
from benchmarks import FOLDER, timing
from benchmarks.speed.kernels_cases import FLOOR, OURS, Case, cases, lightly_loss, tiny_cases
from benchmarks.speed.kernels_plot import draw
from benchmarks.speed.launches import device_launches

REPOSITORY = FOLDER.parent


def measure(case: Case, device: torch.device, min_seconds: float) -> list[dict[str, Any]]:
    works = dict(case.works)
    peaks = {provider: timing.peak_megabytes(work, device) for provider, work in works.items() if provider != FLOOR}
    launches = {name: len(device_launches(work)) for name, work in works.items() if device.type == "cuda"}
    if device.type == "cuda" and case.can_be_captured:
        works |= {f"{name}, CUDA graph": _captured(works[name]) for name in (OURS, "torch.compile") if name in works}
    times = timing.compare(works, device, min_seconds, warm_up=False)
    rows = []
    for provider, (p20, median, p80, samples) in times.items():
        scale = case.floor_scale if provider == FLOOR else 1
        rows.append(
            {
                "case": case.name,
                "dtype": str(case.dtype).removeprefix("torch."),
                "provider": provider,
                "median_ms": scale * median,
                "p20_ms": scale * p20,
                "p80_ms": scale * p80,
                "samples": samples,
                "times_ours": scale * median / times[OURS].median,
                "peak_mb": peaks.get(provider),
                **({"launches": launches.get(provider)} if launches else {}),
                "backend": concept_kernels.backend(device),
                "hardware": timing.hardware(device),
                "torch": torch.__version__,
            }
        )
    return rows


def _runs_here(provider: str, work: timing.Work) -> bool:
    """Also the warm-up, in which torch.compile compiles."""
    try:
        work()
    except (torch.OutOfMemoryError, BackendCompilerFailed) as error:
        if provider == OURS:
            raise
        print(f"{provider} is left out: {str(error).splitlines()[0]}")
        return False
    return True


def _captured(work: timing.Work) -> timing.Work:
    """Replays `work` without Python, which shows the GPU's own time."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, help="folder for both files (default: benchmarks/results, docs/images)")
    parser.add_argument("--threads", type=int, default=2, help="CPU threads (default: 2)")
    parser.add_argument("--seconds", type=float, default=6.0, help="least time spent on a case (default: 6)")
    parser.add_argument("--rehearse", action="store_true", help="tiny cases; the times mean nothing")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device here")
    device = torch.device(options.device)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 32  # one function is compiled for every case
    with timing.shared_machine():
        print(f"{timing.hardware(device)}; {concept_kernels.backend(device)} kernels")
    if lightly_loss() is None:
        print("lightly is not installed, so its rows are left out")

    table = (options.out or REPOSITORY / "benchmarks" / "results") / f"kernels_{device.type}.csv"
    plot = (options.out or REPOSITORY / "docs" / "images") / f"kernels_{device.type}.png"
    rows: list[dict[str, Any]] = []
    with timing.shared_machine():
        ready = [make_case() for make_case in (tiny_cases if options.rehearse else cases)(device)]
        for case in ready:
            case.works = {provider: work for provider, work in case.works.items() if _runs_here(provider, work)}
            torch.cuda.empty_cache()
    for case in ready:
        with timing.idle_machine():
            measured = measure(case, device, options.seconds)
            torch.cuda.empty_cache()
        print(f"\n{measured[0]['case']}, {measured[0]['dtype']}")
        for row in measured:
            peak = "" if row["peak_mb"] is None else f"{row['peak_mb']:9.1f} MB"
            print(f"  {row['provider']:30}{row['median_ms']:11.3f} ms{row['times_ours']:8.2f}x{peak}", flush=True)
        rows += measured
    timing.write_csv(table, rows)
    draw(rows, plot)
    print(f"\nWrote {table} and {plot}")


if __name__ == "__main__":
    main()
