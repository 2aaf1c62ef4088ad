"""How much host memory this process can have."""

import contextlib
import resource
from pathlib import Path

import psutil


def memory_limit() -> int:
    """In bytes: the least of the machine's memory, `ulimit -v` and `-d`, and a container's or Slurm job's limit."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(Path("/sys/fs/cgroup", folder, "memory.max").read_text()))
    return min(limit for limit in limits if limit != resource.RLIM_INFINITY)
