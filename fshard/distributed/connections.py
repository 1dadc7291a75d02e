"""The state that a process keeps for each world: its connections, and how far it has come."""

import itertools
import os
import threading
import weakref
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor

from fshard.core.comm_op import Fingerprint
from fshard.core.mesh import Mesh, World
from fshard.distributed.agreement.links import ByteLink
from fshard.distributed.in_process.mail import Port
from fshard.distributed.shm import SharedMemory
from fshard.distributed.worker import Worker

GPUS_PER_HOST = 8


@dataclass
class PendingTransfers:
    """The copies to and from a GPU that its stream has waited for, and the host has not."""

    done: torch.cuda.Event | None = None
    staged_bytes: int = 0
    writes: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Shards on disk, each with the pinned memory in which its values arrive."""


class Server(Protocol):
    def serve(self, mesh: Mesh, reports: list[list[Fingerprint]]) -> bool:
        """Is shown a round in which ranks differed. True if it has dealt with what they stated."""


class Connections:
    """Shared by a mesh and its submeshes. It outlives them, until all ranks have dropped theirs."""

    def __init__(self, world: World) -> None:
        self.rank, self.size, self.process = world.rank, world.size, os.getpid()
        self.device = world.device.type
        self.timeout = timedelta(minutes=10)
        self.store: Any = None
        """The job's store, under a prefix of this world's own."""
        self.port: Port | None = None
        """Takes the store's place if all ranks are in this process."""
        self.side: Mesh | None = None
        """The mesh of background saves."""
        self.tree_ids = itertools.count(1)

        # For agreement.
        self.links: dict[int, ByteLink] = {}
        self.rounds, self.in_use = Worker("agreement"), threading.RLock()
        self.votes = 0
        self.mismatch_details_pending = False
        """Whether a vote has failed, and the others are waiting to exchange their fingerprints."""
        self.abandoned: Any = None
        """The last round, if an interrupt kept its caller from the outcome."""
        self.lost: tuple[int | None, bool] | None = None
        """The rank that this one has missed, and whether it was only late."""
        self.server: Server | None = None

        # For data.
        self.groups: dict[tuple[tuple[int, ...], str], Any] = {}
        """The process groups, by their members and type of device."""
        self.hosts: list[object] = [rank // GPUS_PER_HOST for rank in range(world.size)]
        """Where each rank's GPU is. A running job asks its ranks, and an abstract one assumes."""
        self.shm: SharedMemory | None = None
        """Set if all ranks compute on the CPUs of one host."""
        self.waits = Worker("waits")
        self.transfers = PendingTransfers()
        self.collectives_started = 0
        """Set to `-1 - rank` while a launch is incomplete. If it stays so, this rank is out of
        step, and the next comparison fails on every rank."""
        self.epoch = 0
        """Rises with each hang-up, after which no earlier collective can be waited for."""

    @property
    def in_step(self) -> bool:
        return self.collectives_started >= 0

    def lose_step(self) -> None:
        """Notes that the others may have had part of a collective from this rank, or none."""
        self.collectives_started = -1 - self.rank


by_world: "weakref.WeakKeyDictionary[World, Connections]" = weakref.WeakKeyDictionary()


def connections(mesh: Mesh) -> Connections:
    return by_world.get(mesh.world) or by_world.setdefault(mesh.world, Connections(mesh.world))
