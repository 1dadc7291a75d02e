"""Finding out whether all ranks share a host, and joining them by memory and pipes if so.

Each opens the others' descriptors through Linux's /proc. Nothing gets a name in a file system, so
a killed job leaves nothing behind.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import all_gather_json
from fshard.distributed.shm import Arena, PipeChannel, SharedMemory


class _Offer(NamedTuple):
    process: int
    label: str
    memory: int
    pipes: Sequence[Sequence[int]]
    """For each rank, the reading and the writing end of the pipe to it."""


def find_shm_peers(mesh: Mesh) -> SharedMemory | None:
    """`None` on every rank, unless every rank can reach all the others."""
    offer = found = None
    with contextlib.ExitStack() as descriptors:
        if os.environ.get("FSHARD_SHARED_MEMORY") != "0":
            with contextlib.suppress(AttributeError, OSError):
                offer = _offer(mesh.size, descriptors)
        offers = all_gather_json(mesh, offer)
        if all(offers):
            with contextlib.suppress(OSError):
                found = _accept([_Offer(*x) for x in offers], mesh.rank, descriptors)
        return found if all(all_gather_json(mesh, found is not None)) else None


def _offer(ranks: int, descriptors: contextlib.ExitStack) -> _Offer:
    label = f"fshard-{secrets.token_hex(16)}"
    memory = _kept(os.memfd_create(label), descriptors)
    os.ftruncate(memory, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    pipes = [[_kept(end, descriptors) for end in os.pipe()] for _ in range(ranks)]
    return _Offer(os.getpid(), label, memory, pipes)


def _accept(
    offers: Sequence[_Offer], rank: int, descriptors: contextlib.ExitStack
) -> SharedMemory | None:
    def opened(offer: _Offer, descriptor: int, flags: int) -> int:
        return _kept(os.open(f"/proc/{offer.process}/fd/{descriptor}", flags), descriptors)

    if not all(map(_is_here, offers)):
        return None
    arenas = [Arena(opened(x, x.memory, os.O_RDWR), len(offers)) for x in offers]
    peers = {peer: offer for peer, offer in enumerate(offers) if peer != rank}
    outgoing = {peer: offers[rank].pipes[peer][1] for peer in peers}
    flags = os.O_RDONLY | os.O_NONBLOCK
    incoming = {peer: opened(x, x.pipes[rank][0], flags) for peer, x in peers.items()}
    return SharedMemory(arenas, PipeChannel(outgoing, incoming))


def _is_here(offer: _Offer) -> bool:
    """On another host, the number is that of some unrelated process here."""
    folder = f"/proc/{offer.process}"
    labelled = os.readlink(f"{folder}/fd/{offer.memory}") == f"/memfd:{offer.label} (deleted)"
    return labelled and os.readlink(f"{folder}/ns/net") == os.readlink("/proc/self/ns/net")


def _kept(descriptor: int, descriptors: contextlib.ExitStack) -> int:
    descriptors.callback(os.close, descriptor)
    return descriptor
