"""Starting the default process group."""

import os
import secrets
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from fshard.core.errors import FshardError


def join(device: torch.device, address: str | None = None) -> None:
    """Starts the default process group, from the variables that `torchrun` and `launch` set."""
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        init_method=address,
        store=None if address else _fresh_store(),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def _fresh_store() -> Any:
    """torchrun's store, under a prefix that is new: after a restart it still has the old addresses.

    Its count of restarts would not do, since each host keeps its own. Rank 0 draws the prefix.
    """
    store, rank, size = next(rendezvous("env://"))
    token = secrets.token_hex(8)
    if rank:
        store.set(f"fshard/asks/{rank}", token)
        prefix = store.get(f"fshard/answer/{token}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return PrefixStore(prefix, store)
    deadline = time.monotonic() + store.timeout.total_seconds()
    while late := [peer for peer in range(1, size) if not store.check([f"{token}/heard/{peer}"])]:
        if time.monotonic() > deadline:
            raise FshardError(f"Rank {late[0]} did not join the job. Look at its output.")
        for peer in late:  # The question found here may be an earlier attempt's.
            store.set(f"fshard/answer/{store.get(f'fshard/asks/{peer}').decode()}", token)
        time.sleep(0.01)
    return PrefixStore(token, store)
