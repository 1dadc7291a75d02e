"""Listening to a peer: its collectives, and the calls of the modules that it shards.

A collective may be started by Python, DTensor, DDP's C++ or compiled code. All of those end in an
operator of `torch.ops.c10d`, so a kernel is registered for each that reports it and passes it on.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import all_gather_json
from fshard.sharding import pytree
from fshard.testing.report import Event, Redundancy
from fshard.utils import torch_compat
from fshard.utils.dispatch import tensors_in
from fshard.utils.errors import FshardError, listing

_KINDS = {
    "all_gather": ("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "barrier": ("barrier",),
    "broadcast": ("broadcast_",),
    "gather": ("gather_",),
    "reduce": ("reduce_",),
    "reduce_scatter": (
        "reduce_scatter_",
        "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_",
    ),
    "scatter": ("scatter_",),
}
_KEY = torch.DispatchKey.BackendSelect
"""Every call passes it, after autograd and tensor subclasses and before the backend."""


class TorchCollective(NamedTuple):
    """`nbytes` counts the full tensors, or for an all-to-all what this rank puts in."""

    kind: str
    nbytes: int
    members: tuple[int, ...]

    @property
    def sent_bytes(self) -> int:
        """As a plan counts them. One with a root is averaged over its ranks."""
        ranks = len(self.members)
        rounds = 2 if self.kind == "all_reduce" else 1
        return rounds * self.nbytes * (ranks - 1) // ranks


@contextlib.contextmanager
def before_each_collective(listener: Callable[[TorchCollective], None]) -> Iterator[None]:
    library = torch.library.Library("c10d", "IMPL")
    try:
        for kind, names in _KINDS.items():
            for name in names:
                op = getattr(torch.ops.c10d, name).default
                kernel = functools.partial(_kernel, listener, kind, op)
                library.impl(op, kernel, _KEY.name, with_keyset=True)
        yield
    finally:
        del library  # Its kernels go with it, even if a traceback keeps this frame.


def _kernel(
    listener: Callable[[TorchCollective], None], kind: str, op: Any, keys: Any, *args: Any
) -> Any:
    place = [name for name, _ in torch_compat.parameters(op)].index("process_group")
    if not any(x.is_meta for x in tensors_in(args[:place])):  # Else it is only being traced.
        group = dist.ProcessGroup.unbox(args[place])
        sizes = [sum(x.nbytes for x in tensors_in(one)) for one in args[:place]]
        nbytes = {"all_to_all": sizes[-1], "barrier": 0}.get(kind, max(sizes))
        if kind in ("gather", "scatter"):  # Only the root holds all the parts.
            nbytes = (sizes[1] if kind == "gather" else sizes[0]) * group.size()
        listener(TorchCollective(kind, nbytes, tuple(dist.get_process_group_ranks(group))))
    return op.redispatch(keys.remove(_KEY), *args)


ROOT = "the root"
_CALL = "forward"


class CommLog:
    """Holds one step's `events`: each collective, and the start of each unit's forward.

    The ranks agree on a collective before it starts. So a peer that fails on one rank, or whose
    ranks part ways, raises everywhere instead of hanging or aborting the process.
    """

    def __init__(self, mesh: Mesh, units: Mapping[str, nn.Module]) -> None:
        self._mesh = mesh
        self._names = {unit: name for name, unit in units.items()}
        self.events: list[Event] = []
        self._backwards: Counter[str] = Counter()
        for unit in units.values():
            unit.register_forward_pre_hook(self._before)
            unit.register_forward_hook(self._after)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.events, self._backwards = [], Counter()
        with before_each_collective(self._collective):
            yield

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Leaves out the collectives that only serve to read the peer's state."""
        count = len(self.events)
        yield
        del self.events[count:]

    def collectives(self) -> tuple[Event, ...]:
        return tuple(event for event in self.events if event.kind != _CALL)

    def redundant(self, step: int, *, reshard: bool) -> Iterator[Redundancy]:
        """A unit needs a gather for each call and, if it is resharded, one for each backward."""
        counts = Counter((event.kind, event.serves) for event in self.events)
        sizes = {e.serves: e.nbytes for e in self.events if e.kind == "all_gather" and e.serves}
        for unit, nbytes in sizes.items():
            gathers = counts["all_gather", unit]
            needed = counts[_CALL, unit] + (self._backwards[unit] if reshard else 0)
            if gathers > needed:
                yield Redundancy(step, unit, gathers, needed, (gathers - needed) * nbytes)

    def _before(self, unit: nn.Module, args: Any) -> None:
        self.events.append(Event(_CALL, 0, self._names[unit]))

    def _after(self, unit: nn.Module, args: Any, output: Any) -> None:
        tracked = any(x.requires_grad for x in tensors_in(pytree.leaves(output)))
        if tracked and torch.is_grad_enabled():
            self._backwards[self._names[unit]] += 1

    def _collective(self, call: TorchCollective) -> None:
        size = "" if call.kind == "all_to_all" else f" of {call.nbytes} bytes"
        claims = all_gather_json(self._mesh, [call.kind + size, call.members])
        for rank, claim in enumerate(claims):
            for other in (other for other in claim[1] if claims[other] != claim):
                a, b = (f"{text} among ranks {listing(at)}" for text, at in (claim, claims[other]))
                raise FshardError(
                    f"The peer's next collective is {a} on rank {rank} but {b} on rank {other}. "
                    "Left alone, the peer would hang or abort here."
                )
        unit = self._names.get(torch_compat.running_fsdp_unit(), "")
        self.events.append(Event(call.kind, call.nbytes, unit, call.sent_bytes))
