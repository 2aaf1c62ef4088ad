"""Says how a run is about to be carried out, and records it."""

import logging
from typing import Any

import torch

import concept_kernels
from trainer.collectives import gather_rows
from trainer.engine.loop import Loop
from trainer.storage.run_folder import write_config

_log = logging.getLogger(__name__)


def announce(loop: Loop) -> dict[str, Any]:
    """All ranks call it. Returns the same for metrics.json."""
    config, launch, stepper = loop.config, loop.feed.launch, loop.stepper
    is_native = torch.tensor([int(concept_kernels.backend(launch.device) == "native")], device=launch.device)
    facts = {
        "engine": stepper.name,
        "world_size": launch.world_size,
        "device": launch.device.type,
        "precision": launch.precision,
        "threads": torch.get_num_threads(),
        "loader": loop.feed.loader,
        "kernels": "native" if gather_rows(is_native).all() else "fallback",
        "compiled": stepper.compiled,
    }
    weights, before = stepper.method.model.first_backbone().published_weights, loop.notes.get("ran_with", {})
    if launch.rank == 0:
        loop.checkpoints.before_writing()
        write_config(config)
        print(
            f"{config.method} with {weights or config.backbone} at {config.data.image_size} px, into {config.run_dir}"
        )
        said = (key if value is True else f"{key.replace('_', ' ')} {value}" for key, value in facts.items() if value)
        print(", ".join(said), flush=True)
        if loop.step:
            print(f"Resuming from step {loop.step} of {config.steps}.", flush=True)
        changes = [f"{key} was {before[key]} and is now {facts[key]}" for key in before if before[key] != facts[key]]
        if changes and not loop.finished:
            _log.info("The run goes on, but not bit for bit as an unbroken one would: %s.", "; ".join(changes))
    loop.notes["ran_with"] = facts
    return facts | {"resumed_from_step": loop.step} | ({"backbone_weights": weights} if weights else {})
