"""Meeting the other ranks of a job, and starting its default process group."""

import contextlib
import os
import secrets
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from fshard.distributed.launchers import Task, store_url
from fshard.utils import FshardError

_LAZY = "TORCH_GLOO_LAZY_INIT"
_FEW_RANKS = 4


def start_default_group(store: Any, task: Task, device: torch.device) -> None:
    """It is there for the user's own calls. In a large job, its gloo pairs connect on first use."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with contextlib.ExitStack() as undo:
        if task.size > _FEW_RANKS and _LAZY not in os.environ:
            os.environ[_LAZY] = "1"
            undo.callback(os.environ.pop, _LAZY)
        dist.init_process_group(backend, store=store, rank=task.rank, world_size=task.size)


def fresh_store(task: Task) -> Any:
    """The job's store, under a new prefix: after a restart, torchrun's still has the old addresses.

    Its count of restarts would not do, since each host keeps its own. Rank 0 draws the prefix.
    """
    url = store_url(task)
    try:
        store, rank, size = next(rendezvous(url, task.rank, task.size))
    except dist.DistError as error:
        raise FshardError(
            f"Rank {task.rank} of {task.size} could not meet the others at {url} ({error}). Start "
            "them all, with a MASTER_ADDR that they can reach and a free MASTER_PORT."
        ) from error
    token = secrets.token_hex(8)
    if rank:
        store.set(f"fshard/asks/{rank}", token)
        prefix = store.get(f"fshard/answer/{token}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return PrefixStore(prefix, store)
    deadline, late = time.monotonic() + store.timeout.total_seconds(), list(range(1, size))
    while late := [peer for peer in late if not store.check([f"{token}/heard/{peer}"])]:
        if time.monotonic() > deadline:
            raise FshardError(f"Rank {late[0]} did not join the job. Look at its output.")
        for peer in late:  # The question found here may be an earlier attempt's.
            store.set(f"fshard/answer/{store.get(f'fshard/asks/{peer}').decode()}", token)
        time.sleep(0.01)
    return PrefixStore(token, store)
