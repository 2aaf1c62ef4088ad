"""Times whole steps on a GPU: with the default flags and eagerly, beside the floor and straightforward code.

python -m benchmarks.speed.step_gpu [--cases NAME ...] [--out DIR]

Each case has a process. All compile at once, and then they take turns on the idle machine.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import RESULTS
from benchmarks.speed.loaders import our_loaders
from benchmarks.speed.step import CASES, Case, backbone_passes, case_settings
from benchmarks.speed.straightforward import IMPLEMENTATIONS
from benchmarks.speed.workload import make_loop, make_trainer
from benchmarks.timing import Work, hardware, idle_machine, rows_from_processes, seconds, shared_machine
from data_shards.loaders.workers import default_workers
from data_shards.processes import TASKS_AHEAD
from trainer.distributed.threads import share_cores
from trainer.engine.graph import record
from trainer.engine.loop import Loop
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


def milliseconds(work: Work, device: torch.device, least_calls: int = 3) -> float:
    if device.type == "cpu":
        return 1e3 * seconds(work, device)
    calls = max(least_calls, round(_ROUND_SECONDS / seconds(work, device, 2)))
    return 1e3 * statistics.median(seconds(work, device, calls) for _ in range(_ROUNDS))


def time_default(case: Case, loop: Loop) -> dict[str, Any]:
    """The real loop with each loader, the same steps on one batch that is already on the device, and the floor."""
    stepper, feed, device = loop.stepper, loop.feed, loop.stepper.device
    on_gpu, default, start = device.type == "cuda", feed.loader, feed.batches
    batches = start(0)
    feed.batches = lambda start_step: (next(batches) for _ in itertools.count())  # type: ignore[method-assign]
    with contextlib.closing(loop.steps()) as steps, contextlib.closing(stepper):
        step, figures = functools.partial(next, steps), {}
        seconds(step, device, 6 + 40 * (loop.config.method == "rce" and on_gpu))  # a graph for each size of the bank
        for loader in [default, *(name for name in our_loaders() if on_gpu and name not in (default, "memory"))]:
            if loader != default:
                batches.close()
                feed.loader = loader
                batches = start(0)
            # Batches that were made ahead would hide a slow loader, and so would a short round.
            seconds(step, device, 4 + TASKS_AHEAD * default_workers(device) * (loader == "workers" and on_gpu))
            figures[f"{loader}_ms"] = milliseconds(step, device, least_calls=17)
        batch, numbers = next(batches), itertools.count(6)
        batches.close()
        fed = milliseconds(lambda: stepper.step(batch, feed.step(next(numbers), stepper.method)), device)
        figures |= {"default_ms": figures[f"{default}_ms"], "ms_without_data": fed}
        return figures | {"loader": default} | stepper.facts() | time_floors(case, loop)


def time_floors(case: Case, loop: Loop) -> dict[str, float]:
    """The same backbones, compiled if the run's are, and captured."""
    stepper, method, device = loop.stepper, loop.stepper.method, loop.stepper.device
    backbones = [module for module in method.modules() if isinstance(module, Backbone)]
    trained = [backbone for backbone in backbones if any(p.requires_grad for p in backbone.parameters())]

    def floor(teacher: Any, taught: int) -> float:
        work = backbone_passes(case, loop.config, stepper.precision, device, trained, teacher, taught, loop.feed.dtype)
        if device.type == "cpu":
            return milliseconds(work, device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            seconds(work, device, 2)
            record(graph, work)
        return milliseconds(graph.replay, device)

    if loop.config.method != "rce":
        return {"floor_ms": floor(backbones[-1], case.taught * loop.config.batch_size)}

    def read_anchors(pixels: torch.Tensor) -> None:
        backbones[0].eval()(pixels)
        backbones[0].train()

    plans = (method.schedule(loop.feed.step(number, method)) for number in range(6, 106))
    anchors = round(statistics.mean(int((plan["anchors"][2] > 0).sum()) for plan in plans))  # type: ignore[index]
    return {"floor_ms": floor(read_anchors, anchors), "floor_without_anchors_ms": floor(None, 0), "anchors": anchors}


def measure(name: str, case: Case, device: torch.device) -> list[dict[str, Any]]:
    share_cores(None, device)
    with tempfile.TemporaryDirectory() as folder:
        with shared_machine():
            settings = case_settings(case, Path(folder), device) | {"run_dir": Path(folder, "run")}
            warming = make_trainer(case.recipe, settings | {"graph": False, "loader": "workers", "workers": 1}, device)
            for _ in range(12 if name == "rce" else 1):  # cuDNN tunes itself for each size of the bank
                warming.step()
            batch = next(warming.batches)
            del warming
            _free_memory()
        with idle_machine():
            loop = make_loop(case.recipe, settings, device)
            config, precision, row = loop.config, loop.stepper.precision, time_default(case, loop)
            del loop
            _free_memory()
            row |= _time_others(case, settings, batch, device)
            _free_memory()
    head = {"case": name, "method": config.method, "backbone": case.backbone, "pixels": config.data.image_size}
    head |= {"batch_size": config.batch_size, "precision": precision}
    head |= {"share_of_floor": row["floor_ms"] / row["default_ms"]}
    head |= {"share_waiting": 1 - row["ms_without_data"] / row["default_ms"]}
    if "straightforward_ms" in row:
        head["speed_over_straightforward"] = row["straightforward_ms"] / row["default_ms"]
    return [head | row | {"hardware": hardware(device), "torch": torch.__version__}]


def _time_others(case: Case, settings: dict[str, Any], batch: Any, device: torch.device) -> dict[str, float]:
    eager = make_trainer(case.recipe, settings | {"graph": False, "compile": False}, device)
    eager.batches, config = itertools.repeat(batch), eager.stepper.config
    eager.step()
    row = {"eager_ms_without_data": milliseconds(eager.step, device)}
    del eager
    if config.method in IMPLEMENTATIONS:
        plain = IMPLEMENTATIONS[config.method](config, device)
        plain.step()
        batches: Iterator[Any] = plain.batches
        for _ in range(default_workers(device) if device.type == "cuda" else 0):
            next(batches)
        row["straightforward_ms"] = milliseconds(plain.step, device)
    return row


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=GPU_CASES, default=list(GPU_CASES))
    parser.add_argument("--rehearse", action="store_true", help="tiny networks on the CPU; the times mean nothing")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    device, cases = torch.device("cuda", 0), {name: GPU_CASES[name] for name in arguments.cases}
    if arguments.rehearse:
        device = torch.device("cpu")
        cases = {name: case._replace(backbone="test_resnet", classes=3, cpu=(40, 4)) for name, case in cases.items()}
    jobs = [functools.partial(measure, name, case, device) for name, case in cases.items()]
    rows_from_processes(jobs, arguments.out / "step_cuda.csv", is_whole=cases == GPU_CASES)


if __name__ == "__main__":
    main()
