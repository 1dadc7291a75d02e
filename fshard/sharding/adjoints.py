"""Forced adjoints: keeping backward passes in step where ranks use different collectives' results.

The adjoint of a plain collective, such as `psum`, is a collective too. So if one rank's backward
reaches it, every rank's must, or they would not agree:

    y = fshard.psum(w.sum(), mesh)
    loss = y if mesh.rank == 0 else w.sum()  # Only rank 0's backward leads through the psum.

To run every adjoint on every rank would be simple, but would send zeros back through values that no
loss uses, such as a metric. If that takes `sqrt(0)`, zero times inf makes every gradient NaN.

So each plain collective of a forward pass gets a name, the same on all ranks, and is logged with
its token (`autograd.py`). Before backward, the ranks exchange the names that their losses reach.
Where another rank reaches one, its token becomes a further root, with a zero cotangent: the adjoint
is forced. That may lead to more collectives, so they repeat until no name is new.

Operands differ too. If one rank's needs a gradient, every rank's result must, even that of a
pipeline stage which passed a constant. Ranks settle that in the round before the collective.

The catch is `jit`, under which no rank talks to another as it records. A recording only lists the
adjoints that it ran. If the lists differ when ranks compare their plans, each records again, with
their union as `Recorder.forced_adjoints` (`plan/call.py`).
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from fshard.core.comm_op import Fingerprint
from fshard.core.context import RanCollective, Recorder, grad_context, recorder
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree, all_gather_json, on_any_rank
from fshard.distributed.connections import connections
from fshard.distributed.eager import REMEDY, Agreement
from fshard.utils.errors import FshardError, user_frame


class Tracking:
    """Finds out whether autograd tracks a plain collective's operand on any rank."""

    def __init__(self, *, here: bool) -> None:
        self._here = self.anywhere = here

    def agreement(self, mesh: Mesh, fingerprints: list[Fingerprint]) -> None:
        what = "an operand's gradient"
        self.anywhere |= on_any_rank(mesh, what, self._here, fingerprints, REMEDY)

    def finish(self, mesh: Mesh) -> str:
        """Call it once the collective has run. Gives its name, or "" if there is only one rank."""
        if mesh.world.size == 1:
            return ""
        if (active := recorder.get()) is None:
            return str(connections(mesh).votes)
        active.collectives += 1
        name = str(active.collectives)
        self.anywhere |= f"{name} tracked" in active.forced_adjoints
        if self.anywhere:
            active.adjoints.append(f"{name} tracked")
        return name


def refuse_constants(mesh: Mesh, *, constant: bool) -> None:
    """Raises on every rank if any passed a `constant` where another's operand is differentiated."""
    if recorder.get() is None:  # A recording's error reaches the others anyway.
        constant = on_any_rank(mesh, "whether an operand is a constant", constant)
    if constant:
        raise FshardError(
            f"{user_frame()}: a collective's operand needs a gradient on one rank, and is a "
            "constant on another, through whose result no gradient would flow back. Only "
            "fshard.grad can join the two. Use that, or select the constant with torch.where. If "
            "the result needs no gradient, detach the operand."
        )


def log_collective(mesh: Mesh, name: str, token: Tensor | None) -> None:
    if name:
        for log in grad_context.get().collective_logs:
            log.append(RanCollective(mesh, name, token))


def begin_adjoint(name: str) -> Agreement:
    """The round before the adjoint of the collective called `name`, since two may look alike."""
    if (active := recorder.get()) is not None:
        active.adjoints.append(name)
    which = "the forward collective that backward undoes", name
    return lambda mesh, fingerprints: agree(mesh, [*fingerprints, which], REMEDY)


def repeat(active: Recorder, numbers: range, adjoints: Sequence[str]) -> None:
    """Notes that the collectives of these `numbers` run again with their `adjoints`, under the
    numbers that they would get on a rank which records them again."""
    shift = active.collectives - numbers.start
    active.collectives += len(numbers)
    active.adjoints += [re.sub(r"\d+", lambda n: str(int(n[0]) + shift), x) for x in adjoints]


def forced_roots(
    log: Sequence[RanCollective], reach: Callable[[list[Tensor]], Iterable[Any]]
) -> list[Tensor]:
    """The tokens from which backward must start too. `reach` gives the nodes that it then runs."""
    tokens = {name: token for _, name, token in log if token is not None}
    if (active := recorder.get()) is not None:
        return [token for name, token in tokens.items() if name in active.forced_adjoints]
    if not log:
        return []
    roots: list[Tensor] = []
    needed: set[str] = set()
    while True:
        reached = set(reach(roots)) if tokens else ()
        ours = [name for name, token in tokens.items() if token.grad_fn in reached]
        everyones = all_gather_json(log[0].mesh, ours)
        before, needed = needed, needed.union(*everyones)
        if before == needed or all(theirs == ours for theirs in everyones):
            return roots
        roots = [token for name, token in tokens.items() if name in needed]
