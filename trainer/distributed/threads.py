"""Gives each rank its share of the cores. Launchers set one thread unless they are told otherwise."""

import contextlib
import os

import joblib
import psutil
import torch

_LAUNCHERS = ("accelerate", "torchrun", "torch.distributed")
_BESIDE_A_GPU = 4  # the other cores decode


def share_cores(wanted: int | None, device: torch.device) -> None:
    if wanted is None and not _user_chose():
        # joblib's count heeds the affinity mask and a container's quota.
        share = max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if device.type == "cuda":
            wanted = min(share, _BESIDE_A_GPU)
        elif "OMP_NUM_THREADS" in os.environ or share < torch.get_num_threads():
            wanted = share
    if wanted is not None:
        torch.set_num_threads(wanted)


def _user_chose() -> bool:
    """Whether OMP_NUM_THREADS is the user's, and not a launcher's default."""
    if "OMP_NUM_THREADS" not in os.environ:
        return False
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        words = parent.cmdline()
        if any(os.path.basename(word).startswith(_LAUNCHERS) for word in words[:3]):  # noqa: PTH119
            # This is the environment that the launcher was started with, whatever it has set since.
            flagged = any(word.replace("-", "_").startswith("__num_cpu_threads") for word in words)
            return flagged or "OMP_NUM_THREADS" in parent.environ()
    return True
