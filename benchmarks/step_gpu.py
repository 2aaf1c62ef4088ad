"""Times whole steps on a GPU: eager, captured, and compiled and captured, beside the floor and straightforward code.

python -m benchmarks.step_gpu [--cases NAME ...] [--no-compile] [--out DIR]

Each case has a process. All compile at once, and then they take turns on the idle machine.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from benchmarks.launches import device_launches
from benchmarks.step import CASES, Case, backbone_passes, case_settings
from benchmarks.straightforward import IMPLEMENTATIONS
from benchmarks.timing import Work, hardware, seconds, write_csv
from benchmarks.workload import make_loop, make_trainer
from data_shards.loaders.workers import default_workers
from data_shards.processes import TASKS_AHEAD
from trainer.engine.graph import record
from trainer.engine.loop import Loop
from trainer.engine.threads import share_cores
from trainer.models.backbones import Backbone

GPU_CASES = {
    "resnet18": CASES["resnet18"],
    "resnet50": CASES["resnet50"]._replace(cuda=(299, 32)),
    "rce": CASES["rce"],
    "unified": CASES["unified"]._replace(recipe="common/unified_resnet34", backbone="resnet34", cuda=(224, 32)),
    "resnet50_large": CASES["resnet50"],
    "unified_vit_large": CASES["unified"],
}
_ROUNDS, _ROUND_SECONDS = 3, 0.4


def milliseconds(work: Work, device: torch.device) -> float:
    if device.type == "cpu":
        return 1e3 * seconds(work, device)
    calls = max(5, round(_ROUND_SECONDS / seconds(work, device, 3)))
    return 1e3 * statistics.median(seconds(work, device, calls) for _ in range(_ROUNDS))


def use_up(batches: Iterator[Any], device: torch.device) -> None:
    """Takes the batches that workers have made ahead, which would hide a slow loader."""
    for _ in range(TASKS_AHEAD * default_workers(device) if device.type == "cuda" else 0):
        next(batches)


def time_ours(loop: Loop, batches: Iterator[Any]) -> dict[str, Any]:
    """The real loop, and the same steps on one batch that is already on the device."""
    stepper, feed, device = loop.stepper, loop.feed, loop.stepper.device
    feed.batches = lambda start_step: (batch for batch in batches)  # type: ignore[method-assign]
    with contextlib.closing(loop.steps()) as steps, contextlib.closing(stepper):
        seconds(lambda: next(steps), device, 6 + 24 * (loop.config.method == "rce" and device.type == "cuda"))
        use_up(batches, device)
        first = loop.step
        figures: dict[str, Any] = {"ms": milliseconds(lambda: next(steps), device)}
        if loop.config.graph:
            batch, numbers = next(batches), iter(range(first, loop.config.steps))
            fed = milliseconds(lambda: stepper.step(batch, feed.step(next(numbers), stepper.method)), device)
            figures |= {"ms_without_data": fed, **stepper.facts()}
        elif device.type == "cuda":
            figures["launches"] = len(device_launches(lambda: next(steps)))
    return figures


def time_floor(case: Case, loop: Loop) -> float:
    """The same backbones, compiled if the run's are, and captured."""
    stepper, device = loop.stepper, loop.stepper.device
    backbones = [module for module in stepper.method.modules() if isinstance(module, Backbone)]
    trained = [backbone for backbone in backbones if any(p.requires_grad for p in backbone.parameters())]
    work = backbone_passes(case, loop.config, stepper.precision, device, trained, backbones[0], loop.feed.dtype)
    if device.type == "cpu":
        return milliseconds(work, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        seconds(work, device, 2)
        record(graph, work)
    return milliseconds(graph.replay, device)


def measure(name: str, case: Case, device: torch.device, compiles: bool, meeting: Any, turn: Any) -> dict[str, Any]:
    share_cores(None, device)
    captures = device.type == "cuda"
    modes = {"eager": {}, "captured": {"graph": captures}}
    if compiles:
        modes["compiled"] = {"graph": captures, "compile": True}
    with tempfile.TemporaryDirectory() as folder:
        try:
            settings = case_settings(case, Path(folder), device)
            warming = make_trainer(case.recipe, settings | {"compile": compiles}, device)
            batches = warming.batches  # all modes share one loader, which is slow to start
            for _ in range(12 if name == "rce" and captures else 1):  # cuDNN tunes itself for each size of the bank
                warming.step()
            del warming
            _free_memory()
        finally:
            meeting.wait()
        with turn:
            row: dict[str, Any] = {}
            for mode, flags in modes.items():
                loop = make_loop(case.recipe, settings | flags | {"run_dir": Path(folder, mode)}, device)
                row |= {f"{mode}_{key}": value for key, value in time_ours(loop, batches).items()}
                if mode != "eager":
                    row[f"{mode}_floor_ms"] = time_floor(case, loop)
                config, facts = loop.config, {"precision": loop.stepper.precision, "loader": loop.feed.loader}
                print(name, row, flush=True)  # these survive a stage that runs out of time
                del loop
                _free_memory()
            batches.close()  # type: ignore[attr-defined]
            if config.method in IMPLEMENTATIONS:
                plain = IMPLEMENTATIONS[config.method](config, device)
                plain.step()
                for _ in range(default_workers(device) if captures else 0):
                    next(plain.batches)
                row["straightforward_ms"] = milliseconds(plain.step, device)
                del plain
                _free_memory()
    head = {"case": name, "method": config.method, "backbone": case.backbone, "pixels": config.data.image_size}
    head |= {"batch_size": config.batch_size, **facts}
    return head | _ratios(row, mode) | row | {"hardware": hardware(device), "torch": torch.__version__}


def _ratios(row: dict[str, Any], best: str) -> dict[str, float]:
    ours = row[f"{best}_ms"]
    ratios = {"share_of_floor": row[f"{best}_floor_ms"] / ours}
    if "straightforward_ms" in row:
        ratios["speed_over_straightforward"] = row["straightforward_ms"] / ours
    if f"{best}_ms_without_data" in row:
        ratios["share_waiting"] = 1 - row[f"{best}_ms_without_data"] / ours
    return ratios


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=GPU_CASES, default=list(GPU_CASES))
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="tiny networks on the CPU; the times mean nothing")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    device, cases = torch.device("cuda", 0), {name: GPU_CASES[name] for name in arguments.cases}
    if arguments.rehearse:
        device = torch.device("cpu")
        cases = {name: case._replace(backbone="test_resnet", classes=3, cpu=(40, 4)) for name, case in cases.items()}
    compiles = not (arguments.no_compile or arguments.rehearse)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    context, file, rows = multiprocessing.get_context("spawn"), arguments.out / "step_cuda.csv", {}
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = device, compiles, manager.Barrier(len(cases)), manager.Lock()
        jobs = [pool.submit(measure, name, case, *shared) for name, case in cases.items()]
        for job in as_completed(jobs):
            if job.exception() is None:
                rows[job.result()["case"]] = job.result()
                write_csv(file, [rows[name] for name in cases if name in rows])
    for job in jobs:
        job.result()  # a case that failed does so only now, when the others' figures are safe
    print(file.read_text())


if __name__ == "__main__":
    main()
