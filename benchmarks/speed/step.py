"""Times whole training steps three ways: ours, the bare backbone, and a straightforward implementation.

python -m benchmarks.speed.step [--cases NAME ...] [--compile] [--out DIR]

For a GPU, benchmarks.speed.step_gpu adds CUDA graphs.
"""

import argparse
import contextlib
import gc
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch

from benchmarks import RESULTS
from benchmarks.speed.straightforward import IMPLEMENTATIONS
from benchmarks.speed.workload import make_images, make_loop
from benchmarks.timing import Work, hardware, seconds, write_csv
from data_shards.loaders.workers import default_workers
from data_shards.processes import TASKS_AHEAD
from trainer.config import Config
from trainer.engine.stepper import AUTOCAST_TYPES


class Case(NamedTuple):
    recipe: str
    backbone: str
    classes: int
    concepts: int
    cpu: tuple[int, int]
    """The image size and the batch per domain."""
    cuda: tuple[int, int]
    trained: tuple[int, ...] = (2,)
    """For each backbone, how many batches pass it forwards and backwards in a step."""
    taught: int = 0
    """How many batches pass a teacher, forwards only."""


CASES = {
    "resnet18": Case("concept_uda/mnist_usps", "resnet18", 10, 11, (32, 32), (32, 32)),
    "resnet50": Case("concept_uda/waterbirds_200", "resnet50", 200, 112, (224, 8), (224, 128)),
    "rce": Case("common/paper2_photos", "resnet34", 126, 1, (64, 24), (224, 24), trained=(6, 2)),
    "unified": Case("common/unified_vit", "vit_small_patch16_224", 345, 0, (224, 8), (224, 128), taught=2),
}
_MIN_TURN_SECONDS = 1.0


def floor(case: Case, config: Config, precision: str, device: torch.device) -> Work:
    """The step's passes through timm's own networks."""
    nets: Any = torch.nn.ModuleList(timm.create_model(case.backbone, num_classes=0) for _ in case.trained)
    nets.to(device, memory_format=torch.channels_last)
    passes = [torch.compile(net, dynamic=False) if config.compile else net for net in nets]
    return backbone_passes(case, config, precision, device, passes, passes[0], case.taught * config.batch_size)


def backbone_passes(
    case: Case,
    config: Config,
    precision: str,
    device: torch.device,
    nets: Sequence[Any],
    teacher: Any,
    taught: int,
    image_type: torch.dtype = torch.float32,
) -> Work:
    """The step's backbone passes and a fused optimiser, on images that are already in place."""
    size, dtype = int(config.data.image_size), AUTOCAST_TYPES[precision]

    def images(count: int) -> torch.Tensor:
        return torch.rand(count, size, size, 3, dtype=image_type, device=device).permute(0, 3, 1, 2)

    inputs, weak = [images(batches * config.batch_size) for batches in case.trained], images(taught)
    parameters = [parameter for net in nets for parameter in net.parameters()]
    optimizer: torch.optim.Optimizer = torch.optim.Adam(parameters, 1e-5, fused=True, capturable=device.type == "cuda")
    if config.optim.name == "sgd":
        optimizer = torch.optim.SGD(parameters, 1e-5, 0.9, nesterov=True, fused=True)

    def step() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            if taught:
                with torch.no_grad():
                    teacher(weak)
            losses = [net(pixels).float().square().mean() for net, pixels in zip(nets, inputs, strict=True)]
        torch.stack(losses).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def turn(work: Work, calls: int, device: torch.device) -> float:
    """Seconds a step, once the batches that workers prepared during the others' turns are used up."""
    for _ in range(TASKS_AHEAD * default_workers(device) if device.type == "cuda" else 0):
        work()
    return seconds(work, device, calls)


def case_settings(case: Case, folder: Path, device: torch.device) -> dict[str, Any]:
    """Writes the case's images, and returns the settings of an endless run on them."""
    size, batch_size = getattr(case, device.type)
    per_class = max(6 * (len(case.trained) > 1), 2000 // case.classes if size == 32 else 2)
    settings = make_images(folder, case.classes, per_class, size if size == 32 else size * 8 // 7, case.concepts)
    settings |= {"backbone": case.backbone, "data.image_size": size, "batch_size": batch_size, "select": "last"}
    settings |= {"patience": 0, "steps": 10**6, "eval_every": 10**6, "checkpoint_every": 10**6}
    # Photos are decoded in every step, as those of a set too large to keep would be.
    settings |= {"loader": "auto" if size == 32 or device.type == "cuda" else "workers"}
    if device.type == "cpu":
        settings["workers"] = 0  # or decoding would hide in the others' turns
    return settings


def measure(name: str, folder: Path, arguments: argparse.Namespace) -> dict[str, object]:
    case, device = CASES[name], arguments.device
    size, batch_size = getattr(case, device.type)
    settings = case_settings(case, folder, device) | {"compile": arguments.compile, "run_dir": folder / "run"}
    loop = make_loop(case.recipe, settings, device)
    config, precision = loop.config, loop.stepper.precision
    with contextlib.closing(loop.steps()) as steps:
        works: dict[str, Work] = {"ours": lambda: next(steps), "floor": floor(case, config, precision, device)}
        if config.method in IMPLEMENTATIONS:
            works["straightforward"] = IMPLEMENTATIONS[config.method](config, device).step
        for work in works.values():
            seconds(work, device, calls=10 if device.type == "cuda" else 1)
        calls = max(30 if device.type == "cuda" else 1, round(_MIN_TURN_SECONDS / seconds(works["ours"], device)))
        config.log_every = min(config.log_every, calls)  # so that every turn logs
        rounds = [{key: turn(work, calls, device) for key, work in works.items()} for _ in range(arguments.rounds)]
    row: dict[str, object] = {"case": name, "method": config.method, "backbone": case.backbone, "pixels": size}
    row |= {"batch_size": batch_size, "precision": precision, "loader": loop.feed.loader, "compiled": config.compile}
    row |= {f"{key}_seconds": statistics.median(times[key] for times in rounds) for key in works}
    for key, title in (("floor", "share_of_floor"), ("straightforward", "speed_over_straightforward")):
        if key in works:
            ratios = [times[key] / times["ours"] for times in rounds]
            row |= {title: statistics.median(ratios), f"{title}_least": min(ratios), f"{title}_most": max(ratios)}
    return row | {"hardware": hardware(device), "torch": torch.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="compile our backbones and the floor's")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    file, rows = arguments.out / f"step_{arguments.device.type}{'_compiled' * arguments.compile}.csv", []
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(name, Path(folder), arguments))
        write_csv(file, rows)
        gc.collect()
    print(file.read_text())


if __name__ == "__main__":
    main()
