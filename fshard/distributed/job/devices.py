"""Which device each rank of a job computes on."""

import os
import socket
from collections import Counter

import torch
import torch.distributed as dist

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import all_gather_json
from fshard.distributed.connections import connections
from fshard.distributed.job import environment
from fshard.utils.errors import FshardError, warn

_CPU = torch.device("cpu")


def proposed_device(device: torch.device | str | None) -> torch.device:
    """The device asked for; else this rank's GPU, if it sees one. Others may propose it too."""
    if device is None and not torch.cuda.is_available():
        return _CPU
    if device is None and dist.is_initialized() and "nccl" not in dist.get_backend_config():
        return _fall_back("the default process group has no NCCL backend", "Start it with one")
    place = torch.device(device or "cuda")
    if place.type == "cpu":
        return _CPU
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if place.type != "cuda" or (place.index or 0) >= count:
        raise FshardError(
            f'The device "{place}" cannot be used here, where {count} GPUs are visible. '
            'Pass "cpu", or "cuda" where there is a GPU.'
        )
    if place.index is not None:
        return place
    # A launcher may show each rank only its own GPU, which is then number 0.
    local = environment.local_rank()
    return torch.device("cuda", torch.cuda.current_device() if local is None else local % count)


def require_cpu(device: torch.device | str | None) -> None:
    if device is not None and torch.device(device).type != "cpu":
        raise FshardError(
            f'With processes=False, ranks compute on the CPU and cannot use "{device}", since NCCL '
            'needs a process for each GPU. Pass the device "cpu", or processes=True.'
        )


def settled_device(mesh: Mesh, *, insist: bool) -> torch.device:
    """The GPU that `mesh` proposes, if every rank has one to itself.

    Unless the ranks `insist`, a host with too few GPUs sends them all to the CPU.
    """
    # NCCL takes ranks that differ in this variable for separate hosts, and lets them share a GPU.
    host = f"{socket.gethostname()} {os.environ.get('NCCL_HOSTID', '')}".strip()
    ours = [host, _identity(mesh.device), torch.cuda.device_count(), insist]
    reports = all_gather_json(mesh, ours)
    crowds, owners = Counter(host for host, *_ in reports), dict[tuple[str, str], int]()
    for rank, (host, gpu, visible, _) in enumerate(reports):
        owner = owners.setdefault((host, gpu), rank)
        if owner == rank:
            continue
        crowd = f"{host} has {crowds[host]} ranks, and rank {rank} sees {visible} of its GPUs"
        if visible < crowds[host] and not any(report[-1] for report in reports):
            return _fall_back(crowd, "Start one rank for each GPU")
        raise FshardError(
            f"Ranks {owner} and {rank} would share one GPU, which NCCL refuses: {crowd}. Start one "
            "rank for each GPU, and give each its own with LOCAL_RANK, CUDA_VISIBLE_DEVICES or "
            "`device`."
        )
    connections(mesh).hosts = [host for host, *_ in reports]
    return mesh.device


def _identity(gpu: torch.device) -> str:
    """The same for two processes only if they mean one GPU, whatever its number is in each."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    number = visible.split(",")[gpu.index] if visible else gpu.index
    return str(getattr(torch.cuda.get_device_properties(gpu), "uuid", number))


def _fall_back(cause: str, remedy: str) -> torch.device:
    warn(
        f"fshard is using the CPU on a host with GPUs, because {cause}. {remedy}, or ask for the "
        'device "cpu".'
    )
    return _CPU
