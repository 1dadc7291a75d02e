"""The figures of a plan, from which its text, picture and estimate are made."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fshard.plan.analysis import cost_model
from fshard.plan.analysis.memory import Usage
from fshard.plan.ir.graph import Program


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


class Step(NamedTuple):
    """One operation of a plan: a computation, a start or a wait."""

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
