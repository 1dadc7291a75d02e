"""The state that a process keeps for each world: its connections, and how far it has come."""

import itertools
import os
import threading
import weakref
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from fshard.core.mesh import Mesh, World
from fshard.distributed.agreement.links import SocketLink
from fshard.distributed.shm import Arena, PipeChannel
from fshard.distributed.worker import Worker


@dataclass
class PendingTransfers:
    """The copies to and from a GPU that its stream has waited for, and the host has not."""

    done: torch.cuda.Event | None = None
    staged_bytes: int = 0
    writes: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Shards on disk, each with the pinned memory in which its values arrive."""


class Connections:
    def __init__(self, world: World) -> None:
        self.rank, self.size, self.process = world.rank, world.size, os.getpid()
        self.device = world.device.type
        self.timeout = timedelta(minutes=10)
        self.links: dict[int, SocketLink] = {}
        """To a few other ranks, for agreement."""
        self.groups: dict[tuple[tuple[int, ...], str], Any] = {}
        """The process groups that carry data, by their members and type of device."""
        self.shm: tuple[list[Arena], PipeChannel] | None = None
        """Each rank's shared memory and the pipes to it, if all are CPU ranks of one host."""
        self.collectives_started = 0
        """It is `-1 - rank` while this rank is out of step, so that the next comparison fails."""
        self.rounds, self.waits = Worker("agreement"), Worker("waits")
        self.in_use = threading.RLock()
        self.votes = 0
        self.mismatch_details_pending = False
        """Whether a vote has failed, and the others are waiting to exchange their claims."""
        self.abandoned: Any = None
        """The last round, if an interrupt kept its caller from the outcome."""
        self.epoch = 0
        """Changes when the data's connections are made anew."""
        self.lost: tuple[int | None, bool] | None = None
        """The rank that this one has missed, and whether it was only late."""
        self.store: Any = None
        """The job's store, under a prefix of this world's own."""
        self.transfers = PendingTransfers()
        self.side: Mesh | None = None
        """The mesh of background saves."""
        self.tree_ids, self.server_ids = itertools.count(1), itertools.count(1)
        self.servers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The lazy calls for which another rank may yet make a request."""

    @property
    def in_step(self) -> bool:
        return self.collectives_started >= 0

    def lose_step(self) -> None:
        """Notes that the others may have had part of a collective from this rank, or none."""
        self.collectives_started = -1 - self.rank


by_world: "weakref.WeakKeyDictionary[World, Connections]" = weakref.WeakKeyDictionary()


def connections(mesh: Mesh) -> Connections:
    return by_world.get(mesh.world) or by_world.setdefault(mesh.world, Connections(mesh.world))
