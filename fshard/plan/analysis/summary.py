"""The figures of a plan, from which its text, picture and estimate are made."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch

from fshard.distributed.transport import activations
from fshard.plan.analysis import cost_model
from fshard.plan.analysis.memory import Usage, usage
from fshard.plan.ir import branches
from fshard.plan.ir.graph import FREE, Carried, Loop, Op, Program, Start, Value, Wait


@dataclass(frozen=True)
class Collective:
    """One collective or transfer. `nbytes` counts the full tensors, in `dtype`.

    `sent_bytes` is what this rank sends, `start` and `wait` are step numbers, and `line` is the
    user's line that it serves. They may differ between ranks, and take no part in comparisons.
    """

    kind: str
    paths: tuple[str, ...]
    dtype: torch.dtype
    nbytes: int
    axes: tuple[str, ...]
    backward: bool
    sent_bytes: int = field(compare=False)
    start: int = field(compare=False)
    wait: int = field(compare=False)
    line: str = field(compare=False)


TO_HOST, FROM_HOST = ("store", "offload"), ("fetch", "reload")
"""The kinds of transfer: of a shard, and of an activation."""
TRANSFERS = (*TO_HOST, *FROM_HOST)


class Step(NamedTuple):
    """One operation of a plan: a computation, a start or a wait. In a loop, all its turns."""

    phase: str
    flops: int
    memory: Usage
    work: cost_model.KernelCost = cost_model.KernelCost()


class Choice(NamedTuple):
    """What the planner chose for a budget of `memory` bytes."""

    memory: float
    needs: int
    """The plan's peak, with room for what its kernels allocate."""
    prefetch: float
    keep_bytes: float
    recomputed: tuple[tuple[str, int], ...]
    """How many operations of each name run again in backward."""
    seconds: float
    """The estimate by which it was chosen."""
    offloaded: tuple[tuple[str, int], ...] = ()
    """How many results of each operation go to the host."""
    host_bytes: int = 0
    """The host memory that those take."""


@dataclass(frozen=True)
class Summary:
    collectives: tuple[Collective, ...]
    transfers: tuple[Collective, ...]
    peak_bytes: int
    _steps: tuple[Step, ...] = field(compare=False, repr=False)
    _program: Program | None = field(compare=False, repr=False)
    _chunks: tuple[tuple[int, int], ...] = field(default=(), compare=False, repr=False)
    """The number and the rows of the chunks of each loss that has some."""
    _choice: Choice | None = field(default=None, compare=False, repr=False)
    _largest: tuple[dict[str, Any], ...] = field(default=(), compare=False, repr=False)
    """The largest tensors at the peak, if the program that they are found in was not pickled."""
    _block_loops: int = field(default=0, compare=False, repr=False)
    """How many loops run an MLP or a norm in tiles."""
    _carried: tuple[Carried, ...] = field(default=(), compare=False, repr=False)


def comms(plan: Summary) -> list[Collective]:
    """Collectives and transfers, in the order that they start."""
    return sorted(plan.collectives + plan.transfers, key=lambda comm: comm.start)


def summarize(program: Program) -> Summary:
    ops = [op for op in program.unrolled() if op.target is not FREE]
    found: list[Collective] = []
    flying: dict[Value, int] = {}
    for step, op in enumerate(ops):
        if isinstance(op.target, Start):
            comm, flying[op.outs[0]] = op.comm, len(found)
            paths = tuple(at.path for at in comm.layouts if not comm.is_explicit)
            axes = tuple(name for name, _ in comm.mesh.axes)
            what = comm.kind, paths, comm.dtype, sum(comm.sizes(op.reads)), axes, op.backward
            found.append(Collective(*what, cost_model.sent_bytes(comm, op.reads), step, 0, op.line))
        elif isinstance(op.target, activations.Offload) or op.target is activations.reload:
            flying[op.outs[0]] = len(found)
            found.append(_activation_transfer(op, step))
        elif isinstance(op.target, Wait) or op.target is activations.wait:
            place = flying.pop(op.reads[0])
            found[place] = replace(found[place], wait=step)
    transfers = tuple(c for c in found if c.kind in TRANSFERS)
    collectives = tuple(c for c in found if c.kind not in TRANSFERS)
    last = max((op.phase for op in ops if op.backward), default=ops[-1].phase)
    phases = ("backward" if x.backward else "update" if x.phase > last else "forward" for x in ops)
    cases = branches.cases(ops)
    steps = tuple(
        Step(phase, 0, held) if any(map(cases.get, op.outs)) else Step(phase, flops, held, work)
        for op, phase, held, (flops, work) in zip(
            ops, phases, usage(program), _costs(program), strict=True
        )
    )
    peak = max(sum(step.memory) for step in steps)
    losses = dict.fromkeys(chunks(loop) for loop in loops(program) if loop.is_head)
    blocks = sum(not loop.is_head for loop in loops(program))
    summary = Summary(collectives, transfers, peak, steps, program, tuple(losses))
    return replace(summary, _block_loops=blocks, _carried=program.carried)


def _activation_transfer(start: Op, step: int) -> Collective:
    is_reload = start.target is activations.reload
    kind, x = ("reload", start.outs[1]) if is_reload else ("offload", start.reads[1])
    assert x.dtype is not None
    return Collective(
        kind, (), x.dtype, x.nbytes, (), start.backward, x.nbytes, step, 0, start.line
    )


def _costs(program: Program) -> list[tuple[int, cost_model.KernelCost]]:
    """The FLOP and the work of each unrolled operation in all its turns, frees aside."""
    costs, costs_of, turns = [], functools.cache(_costs), program.turns
    for op in program.ops:
        for body in op.bodies:
            costs += costs_of(body)
        if not op.bodies and op.target is not FREE:
            work = cost_model.work(op)
            work = work._replace(flops=turns * work.flops, nbytes=turns * work.nbytes)
            costs.append((turns * cost_model.flops(op), work))
    return costs


def loops(program: Program) -> Iterator[Loop]:
    for op in program.ops:
        if isinstance(op.target, Program):
            yield from loops(op.target)
        elif op.bodies:
            yield cast(Loop, op.target)


def chunks(loop: Loop) -> tuple[int, int]:
    """How many tiles a loop has, and the rows of the largest."""
    return sum(body.turns for body in loop.bodies), min(loop.rows, loop.count)
