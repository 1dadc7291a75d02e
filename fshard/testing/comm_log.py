"""Listening to a peer: its collectives, and the calls of the modules that it shards."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fshard.core import Mesh
from fshard.distributed import agree
from fshard.sharding import pytree
from fshard.testing.report import Event, Redundancy
from fshard.utils import torch_compat
from fshard.utils.dispatch import tensors_in

ROOT = "the root"
_CALL = "forward"
_KINDS = {
    "all_gather": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "all_gather_single": "all_gather",
    "all_reduce": "all_reduce",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
}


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
        originals = {name: getattr(dist, name) for name in _KINDS if hasattr(dist, name)}
        for name, original in originals.items():
            setattr(dist, name, functools.partial(self._collective, _KINDS[name], original))
        try:
            yield
        finally:
            vars(dist).update(originals)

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

    def _collective(self, kind: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nbytes = max(sum(x.nbytes for x in tensors_in(one)) for one in (*args, *kwargs.values()))
        fingerprint = "the peer's next collective", f"{kind} of {nbytes} bytes"
        agree(self._mesh, [fingerprint], "Left alone, the peer would hang or abort here.")
        unit = self._names.get(torch_compat.running_fsdp_unit(), "")
        self.events.append(Event(kind, nbytes, unit))
        return call(*args, **kwargs)
