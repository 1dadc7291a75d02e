"""Meeting the other ranks of a job, and starting its default process group."""

import contextlib
import functools
import ipaddress
import os
import secrets
import socket
import time
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from fshard.distributed.job.environment import Task, is_on_one_host, keep_to_loopback, store_url
from fshard.utils.errors import FshardError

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
    if is_on_one_host(task):
        keep_to_loopback(insist=False)
    try:
        if task.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            _server(url)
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


@functools.cache
def _server(url: str) -> Any:
    """A store that listens only at `url`. `rendezvous` then shares it, and opens none of its own.

    The store has no password, and torch's would listen on every address. It is left to do so where
    this host cannot know the one that others use: behind address translation, or if its own name
    resolves to loopback here.
    """
    host, port = urlsplit(url).hostname or "", urlsplit(url).port or 0
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if ipaddress.ip_address(address[0]).is_loopback and host not in ("localhost", address[0]):
            return None
        listener = socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN)
    except OSError:
        return None
    options: dict[str, Any] = {"multi_tenant": True, "master_listen_fd": listener.detach()}
    return TCPStore(str(address[0]), port, is_master=True, wait_for_workers=False, **options)
