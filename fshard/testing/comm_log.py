"""Listening to a peer: its collectives, and the calls of the modules that it shards."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fshard.core import Mesh
from fshard.distributed.consistency import all_gather_json
from fshard.sharding import pytree
from fshard.testing.c10d_calls import Call, before_each_collective
from fshard.testing.report import Event, Redundancy
from fshard.utils import FshardError, listing, torch_compat
from fshard.utils.dispatch import tensors_in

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
            needed = counts[_CALL, unit] + reshard * self._backwards[unit]
            if gathers > needed:
                yield Redundancy(step, unit, gathers, needed, (gathers - needed) * nbytes)

    def _before(self, unit: nn.Module, args: Any) -> None:
        self.events.append(Event(_CALL, 0, self._names[unit]))

    def _after(self, unit: nn.Module, args: Any, output: Any) -> None:
        tracked = any(x.requires_grad for x in tensors_in(pytree.leaves(output)))
        self._backwards[self._names[unit]] += tracked and torch.is_grad_enabled()

    def _collective(self, call: Call) -> None:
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
