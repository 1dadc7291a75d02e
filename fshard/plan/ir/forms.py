"""The forms that a program takes on its way through the passes.

Collectives are first one for each leaf. Then, kind by kind, they are bucketed, and split into a
start and a wait.
"""

from typing import NamedTuple

from fshard.core import CommOp
from fshard.plan.ir.graph import FREE, Program, Start
from fshard.plan.ir.verify import name

_ORDER = ("all_gather", "fetch", "reduce_scatter", "all_reduce", "store", "plain")


class Form(NamedTuple):
    name: str
    started: tuple[str, ...] = ()
    bucketed: str | None = None

    def fault(self, program: Program) -> str | None:
        """What in `program` is not of this form, if anything."""
        for op in program.ops:
            if op.target is FREE and self is not FINAL:
                return "it has frees"
            if isinstance(op.target, (CommOp, Start)):
                kind, split = "plain" if op.comm.is_plain else op.kind, type(op.target) is Start
                if split != (kind in self.started):
                    return f"{name(op)} is {'already' if split else 'not yet'} split"
                if not split and len(op.reads) > 1 and kind not in (self.bucketed, "plain"):
                    return f"{name(op)} is already bucketed"
        return None


def bucketed(kind: str) -> Form:
    return Form(f"{kind}-bucketed", _ORDER[: _ORDER.index(kind)], kind)


def started(kind: str) -> Form:
    return Form(f"{kind}-async", _ORDER[: _ORDER.index(kind) + 1])


RECORDED, PER_LEAF = Form("recorded"), Form("per-leaf")
ASYNC, FINAL = Form("fully async", _ORDER), Form("final", _ORDER)
