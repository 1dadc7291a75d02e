"""What a user sees of a planned step."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

from fshard.core.agree import Fact
from fshard.plan.ir import FREE, Program, Start, Value, Wait
from fshard.plan.memory import peak_bytes
from fshard.plan.render import render


@dataclass(frozen=True)
class Collective:
    """One collective or transfer. `nbytes` counts the whole tensors, in `dtype`.

    `start` and `wait` are step numbers, and `line` is the user's line that it serves. They may
    differ between ranks, and take no part in comparisons.
    """

    kind: str
    paths: tuple[str, ...]
    dtype: torch.dtype
    nbytes: int
    axes: tuple[str, ...]
    backward: bool
    start: int = field(compare=False)
    wait: int = field(compare=False)
    line: str = field(compare=False)


@dataclass(frozen=True)
class Plan:
    """A recorded step with its communication placed. Made by `jit(f).plan(*args)`.

    `collectives` are in the order that they start. `transfers` are the fetches and stores of
    offloaded shards. `peak_bytes` is the most that tensors take on one rank's device.
    """

    collectives: tuple[Collective, ...]
    transfers: tuple[Collective, ...]
    peak_bytes: int
    _program: Program | None = field(compare=False, repr=False)

    def __str__(self) -> str:
        return render(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.collectives, self.transfers, self.peak_bytes, None)


def summarize(program: Program) -> Plan:
    found: list[Collective] = []
    flying: dict[Value, int] = {}
    for step, op in enumerate(op for op in program.unrolled() if op.target is not FREE):
        if isinstance(op.target, Start):
            move, flying[op.outs[0]] = op.target.move, len(found)
            paths = tuple(at.path for at in move.layouts if not move.is_plain)
            axes = tuple(name for name, _ in move.mesh.axes)
            size = sum(move.sizes(op.reads))
            found.append(
                Collective(move.kind, paths, move.dtype, size, axes, op.backward, step, 0, op.line)
            )
        elif isinstance(op.target, Wait):
            place = flying.pop(op.reads[0])
            found[place] = dataclasses.replace(found[place], wait=step)
    transfers = tuple(c for c in found if c.kind in ("fetch", "store"))
    collectives = tuple(c for c in found if c.kind not in ("fetch", "store"))
    return Plan(collectives, transfers, peak_bytes(program), program)


def facts(program: Program) -> list[Fact]:
    """What ranks must agree on before they run `program`. Symbolic sizes are compared later."""
    found: list[Fact] = []
    for op in program.unrolled():
        if isinstance(op.target, Start) and not op.target.move.is_transfer:
            move = op.target.move
            found += move.facts(None if any(v.symbolic for v in op.reads) else op.reads)
            found.append(("the end of a bucket", f"{len(op.reads)} leaves"))
    return found
