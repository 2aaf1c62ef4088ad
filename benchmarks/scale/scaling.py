"""Counts the messages of a real DDP step at DomainNet-345's sizes, and projects 8 to 256 GPUs from them.

python -m benchmarks.scale.scaling [--out DIR]

The counts are measured, on two and on three CPU ranks, and extended in a straight line. Every time is a projection from
the assumptions below, with no overlap of messages and arithmetic.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import RESULTS
from benchmarks.speed.workload import make_images, make_trainer
from benchmarks.timing import write_csv
from trainer.collectives import rank, world_size
from trainer.recipes.loading import shipped_folder

GPUS_PER_NODE, ROWS_PER_GPU, CLASSES = 8, 32, 345
# A GPU's bytes a second one way, and seconds a hop: H100's NVLink, and one 400 Gbit/s adapter for each GPU.
WITHIN_NODE, BETWEEN_NODES = (450e9, 3e-6), (50e9, 10e-6)
# Recipe, backbone, assumed sustained FLOP/s, and a step's backbone passes in forward passes over one batch.
CASES = {
    "unified, ResNet-34": ("common/unified_resnet34", "resnet34", 100e12, 2 * 3 + 2),
    "unified, ViT-B": ("common/unified_vit", "vit_base_patch16_224", 300e12, 2 * 3 + 2),
}


class Messages(TorchDispatchMode):
    """Counts each kind of collective, and the bytes of its result on this rank."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "c10d":
            kind = function.name().removeprefix("c10d::").strip("_").removesuffix("_base")
            self.calls[kind] += 1
            self.bytes[kind] += sum(part.nbytes for part in tree_leaves(args[0]))
        # The fused op's own messages show only if its body runs in this mode.
        if function.namespace == "concept_kernels":
            with self:
                return function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def count(folder: Path, ranks: int) -> None:
    """Runs on every rank. The images' size changes no message, so they are small."""
    counted = {}
    for name, (recipe, backbone, *_) in CASES.items():
        settings = json.loads((folder / "settings.json").read_text())
        settings |= {"backbone": backbone, "data.image_size": 16, "batch_size": ROWS_PER_GPU * ranks}
        trainer = make_trainer(recipe, settings, torch.device("cpu"))
        for _ in range(2):  # DDP settles its buckets in the second
            trainer.step()
        with Messages() as messages:
            trainer.step()
        counted[name] = {kind: (calls, messages.bytes[kind]) for kind, calls in messages.calls.items()}
        del trainer
    if rank() == 0:
        (folder / f"{world_size()}.json").write_text(json.dumps(counted))
    torch.distributed.destroy_process_group()


def message_seconds(kind: str, calls: int, size: float, gpus: int) -> float:
    """Within each node, then among the nodes in a tree, with each GPU of a node carrying its share."""
    nodes = gpus // GPUS_PER_NODE
    if kind == "alltoall":  # one neighbour
        speed, delay = BETWEEN_NODES if nodes > 1 else WITHIN_NODE
        return calls * delay + size / speed
    within = calls * (GPUS_PER_NODE - 1) * WITHIN_NODE[1] + size * (1 - 1 / GPUS_PER_NODE) / WITHIN_NODE[0]
    hops = (nodes - 1).bit_length()
    between = calls * hops * BETWEEN_NODES[1] + size / GPUS_PER_NODE * (1 - 1 / nodes) / BETWEEN_NODES[0]
    return (within + between) * (2 if kind == "allreduce" else 1)


def forward_flops(backbone: str) -> int:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        timm.create_model(backbone, num_classes=0)(torch.empty(ROWS_PER_GPU, 3, 224, 224))
    return counter.get_total_flops()


def project(name: str, two: dict[str, list[int]], three: dict[str, list[int]]) -> list[dict[str, object]]:
    _, backbone, flops_per_second, passes = CASES[name]
    arithmetic, rows = passes * forward_flops(backbone) / flops_per_second, []
    for gpus in (8, 16, 32, 64, 128, 256):
        row: dict[str, object] = {"case": name, "gpus": gpus}
        waiting = 0.0
        for kind, (calls, size) in two.items():
            size += (three[kind][1] - size) * (gpus - 2)
            row |= {f"{kind}_calls": calls, f"{kind}_mb": size / 1e6}
            waiting += message_seconds(kind, calls, size, gpus)
        times = {"projected_arithmetic_ms": 1e3 * arithmetic, "projected_messages_ms": 1e3 * waiting}
        rows.append(row | times | {"projected_efficiency": arithmetic / (arithmetic + waiting)})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--count", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.count:
        return count(Path(arguments.count[0]), int(arguments.count[1]))
    with tempfile.TemporaryDirectory() as folder:
        settings = make_images(Path(folder), CLASSES, per_class=1, side=16, concepts=0)
        Path(folder, "settings.json").write_text(json.dumps(settings, default=str))
        for ranks in ("2", "3"):
            launch = [
                "--config_file",
                str(shipped_folder("launch_files", "launch") / "cpu.yaml"),
                "--num_processes",
                ranks,
            ]
            worker = ["-m", "benchmarks.scale.scaling", "--count", folder, ranks]
            subprocess.run([sys.executable, "-m", "accelerate.commands.launch", *launch, *worker], check=True)
        two, three = (json.loads(Path(folder, f"{ranks}.json").read_text()) for ranks in (2, 3))
    write_csv(
        arguments.out / "scaling_projection.csv", [r for name in CASES for r in project(name, two[name], three[name])]
    )
    print((arguments.out / "scaling_projection.csv").read_text())


if __name__ == "__main__":
    main()
