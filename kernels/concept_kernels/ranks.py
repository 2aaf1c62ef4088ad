"""The communication behind NT-Xent with negatives from every rank."""

import json
import secrets
import weakref

import torch
import torch.distributed as dist
from torch import Tensor


def name_if_several(group: "dist.ProcessGroup") -> str | None:
    """The name by which an op, which cannot take a group, finds it again; None for a group of one."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank belongs to, or None, got {group!r}")
    return group.group_name if group.size() > 1 else None


def named(name: str) -> "dist.ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


class HostExchange:
    """Passes a short message among the ranks through the group's key-value store.

    A collective on the device would make the host wait for all queued work before it could read the answer.
    """

    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        # A store can outlive a restart of the workers, so the keys carry a token of this start.
        token = torch.tensor([secrets.randbits(62)], device=device)
        dist.broadcast(token, group=group, group_src=0)
        self._store = dist.PrefixStore(f"concept_kernels/{token.item()}", group.get_group_store())
        self._rank, self._size = group.rank(), group.size()
        self._round = 0

    def all_gather(self, message: list) -> list[list]:
        self._round += 1
        store, current = self._store, self._round
        store.append(f"{current}/messages", json.dumps([self._rank, message]) + "\n")  # type: ignore[attr-defined]
        if store.add(f"{current}/arrivals", 1) == self._size:
            store.set(f"{current}/answer", store.get(f"{current}/messages").decode())
            # Every rank is in this round, so none still reads the one before.
            for key in ("messages", "arrivals", "answer"):
                store.delete_key(f"{current - 1}/{key}")
        lines = store.get(f"{current}/answer").splitlines()
        return [message for _, message in sorted(map(json.loads, lines))]


_exchanges: "weakref.WeakKeyDictionary[dist.ProcessGroup, HostExchange]" = weakref.WeakKeyDictionary()


def pair_counts(a: Tensor, temperature: float, group: "dist.ProcessGroup") -> list[int]:
    """Each rank's N. Raises on every rank if they differ in anything else."""
    if group not in _exchanges:
        _exchanges[group] = HostExchange(group, a.device)
    batches, pairs, width = a.shape
    common = f"G={batches}, d={width}, {a.dtype}, temperature {temperature}"
    counts, commons = zip(*_exchanges[group].all_gather([pairs, common]), strict=True)
    for rank, other in enumerate(commons):
        if other != commons[0]:
            raise ValueError(f"ranks may differ only in N, but rank 0 has {commons[0]} and rank {rank} has {other}")
    return list(counts)


def gather(part: Tensor, lengths: list[int], group: "dist.ProcessGroup") -> Tensor:
    """Joins every rank's part along dimension 1, where their `lengths` may differ."""
    if part.shape[1] < max(lengths):
        padding = part.new_zeros(len(part), max(lengths) - part.shape[1], *part.shape[2:])
        part = torch.cat([part, padding], dim=1)
    parts = part.new_empty(len(lengths), *part.shape)
    dist.all_gather(list(parts), part.contiguous(), group=group)
    if min(lengths) == max(lengths):
        return parts.transpose(0, 1).flatten(1, 2)
    return torch.cat([padded[:, :length] for padded, length in zip(parts, lengths, strict=True)], dim=1)
