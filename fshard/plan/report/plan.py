"""What a user sees of a planned step."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from fshard.plan.analysis import cost_model
from fshard.plan.analysis.memory import usage
from fshard.plan.ir import branches
from fshard.plan.ir.graph import FREE, Program, Start, Value, Wait
from fshard.plan.ir.row_loop import RowLoop
from fshard.plan.report import svg, text, timeline
from fshard.plan.report.summary import Collective, Step, Summary


class Plan(Summary):
    """A recorded step with its communication placed. Made by `jit(f).plan(*args)`.

    `collectives` are in the order that they start. `transfers` are the fetches and stores of
    offloaded shards. `peak_bytes` is the most that tensors take on one rank's device.
    """

    def __str__(self) -> str:
        return text.text(self)

    def to_json(self) -> str:
        """What `print` shows, unabridged and with exact numbers."""
        return text.as_json(self)

    def diff(self, other: "Plan") -> str:
        """What changes from this plan to `other`, as text. It is empty if nothing does."""
        return text.diff(self, other)

    def to_svg(
        self, *, flops: float | None = None, bandwidth: float | None = None, latency: float = 0
    ) -> str:
        """A picture of computation, communication and memory, as a self-contained SVG file.

        It runs over steps or, given this rank's FLOP per second, its bytes sent per second and
        the seconds of latency of a collective, over estimated time.
        """
        if flops is None and bandwidth is None and not latency:
            return svg.svg(self, timeline.in_steps(self))
        return svg.svg(self, timeline.estimate(self, flops, bandwidth, latency))

    def _repr_svg_(self) -> str:
        """What Jupyter shows."""
        return self.to_svg()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What IPython shows where there are no pictures."""
        printer.text(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        figures = self.collectives, self.transfers, self.peak_bytes, self._steps
        return Plan, (*figures, None, self._chunks, self._choice)


def summarize(program: Program) -> Plan:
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
        elif isinstance(op.target, Wait):
            place = flying.pop(op.reads[0])
            found[place] = dataclasses.replace(found[place], wait=step)
    transfers = tuple(c for c in found if c.kind in ("fetch", "store"))
    collectives = tuple(c for c in found if c.kind not in ("fetch", "store"))
    last = max((op.phase for op in ops if op.backward), default=ops[-1].phase)
    phases = ("backward" if x.backward else "update" if x.phase > last else "forward" for x in ops)
    cases = branches.cases(ops)
    steps = tuple(
        Step(phase, 0, held)
        if any(map(cases.get, op.outs))
        else Step(phase, cost_model.flops(op), held, cost_model.work(op))
        for op, phase, held in zip(ops, phases, usage(program), strict=True)
    )
    peak = max(sum(step.memory) for step in steps)
    return Plan(
        collectives, transfers, peak, steps, program, tuple(dict.fromkeys(_chunks(program)))
    )


def _chunks(program: Program) -> Iterator[tuple[int, int]]:
    for op in program.ops:
        if isinstance(op.target, Program):
            yield from _chunks(op.target)
        elif isinstance(op.target, RowLoop):
            yield len(op.bodies), min(op.target.rows, op.target.count)
