"""Keeps ranks' backward passes in step where their losses use different collectives.

The adjoint of a plain collective is a collective too, so if one rank's backward reaches it, every
rank's must. To run all of them would send zeros back through metrics, and zero times inf is NaN.

Operands differ too. If one rank's needs a gradient, every rank's result must, even that of a
pipeline stage which passed a constant.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor

from fshard.core.context import recorder, set_context_var
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import all_gather_json, on_any_rank
from fshard.distributed.connections import connections
from fshard.distributed.eager import adjoint_of, operand_tracked
from fshard.utils.errors import FshardError, user_frame

T = TypeVar("T")

Noted = list[tuple[Mesh, str, Tensor | None]]
"""Plain collectives, each with its name and, if backward can reach it, its token."""

_watchers: ContextVar[tuple[Noted, ...]] = ContextVar("fshard.collectives", default=())
differentiated: ContextVar[Tensor | None] = ContextVar("fshard.differentiated", default=None)
"""An input of the gradient being taken. Backward runs every node that leads to it."""


@contextlib.contextmanager
def watching() -> Iterator[Noted]:
    """The plain collectives that run within."""
    noted: Noted = []
    with set_context_var(_watchers, (*_watchers.get(), noted)):
        yield noted


def is_watching() -> bool:
    return bool(_watchers.get())


def run_named(mesh: Mesh, run: Callable[[], T], *, tracked: bool) -> tuple[T, str, bool]:
    """Runs a collective, whose operand on this rank is `tracked` by autograd or not.

    Gives its result, a name that is the same on every rank, and whether any operand is tracked.
    """
    if mesh.world.size == 1:
        return run(), "", tracked
    if (active := recorder.get()) is not None:
        result, name = run(), str(active.count_collective())
        if anywhere := tracked or f"{name} tracked" in active.forced_adjoints:
            active.adjoints.append(f"{name} tracked")
        return result, name, anywhere
    with set_context_var(operand_tracked, flags := [tracked]):
        return run(), str(connections(mesh).votes), any(flags)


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


def note(mesh: Mesh, name: str, token: Tensor | None) -> None:
    for noted in _watchers.get() if name else ():
        noted.append((mesh, name, token))


@contextlib.contextmanager
def undoing(name: str) -> Iterator[None]:
    """Around the adjoint of the collective called `name`, if it has a name."""
    if name and (active := recorder.get()) is not None:
        active.adjoints.append(name)
    claims = (("the forward collective that backward undoes", name),) if name else ()
    with set_context_var(adjoint_of, claims):
        yield


def extra_roots(noted: Noted, reach: Callable[[list[Tensor]], Iterable[Any]]) -> list[Tensor]:
    """The tokens from which backward must start too. `reach` gives the nodes that it then runs."""
    tokens = {name: token for _, name, token in noted if token is not None}
    if (active := recorder.get()) is not None:
        return [token for name, token in tokens.items() if name in active.forced_adjoints]
    roots: list[Tensor] = []
    needed: set[str] = set()
    while noted:
        reached = set(reach(roots)) if tokens else ()
        ours = [name for name, token in tokens.items() if token.grad_fn in reached]
        everyones = all_gather_json(noted[0][0], ours)
        before, needed = needed, needed.union(*everyones)
        if before == needed or all(theirs == ours for theirs in everyones):
            break
        roots = [token for name, token in tokens.items() if name in needed]
    return roots
