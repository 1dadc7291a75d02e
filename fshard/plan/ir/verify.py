"""Checks on a program: that it is valid, and which form it has on its way through the passes.

They share no analysis with the passes, so that one mistake cannot be made in both.
"""

from collections import Counter
from typing import NamedTuple, NoReturn

from fshard.core.comm_op import CommOp
from fshard.plan.ir.graph import FREE, RETURN, Op, Program, Start, Value, Wait
from fshard.utils.errors import FshardError, listing

# Checks a finished program before it may run. It shares no analysis with the passes.


class Invalid(FshardError):
    """A program that must not run."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return (
            f"The plan is invalid: {self.fault}. This is a fault in fshard: please report it, and "
            "meanwhile run without jit."
        )


def verify(program: Program, *, frees: bool = True) -> None:
    """Raises unless each start has one wait, nothing is read before it is made or after it is
    freed, nothing is written or freed while in flight, and all that is made is freed.

    Without `frees`, the program is one that has none yet.
    """
    if not program.ops or program.ops[-1].target is not RETURN:
        fail(None, None, "does not end in a return")
    live, freed, inputs = set(program.inputs), set[Value](), set(program.inputs)
    awaited = {v: op for op in program.ops if isinstance(op.target, Wait) for v in op.outs}
    roots: dict[Value, Value] = {}
    flying: dict[Value, Op] = {}
    carried: Counter[Value] = Counter()
    busy: Counter[Value] = Counter()
    for i, op in enumerate(program.ops):
        if isinstance(op.target, CommOp):
            fail(i, op, "was never split into a start and a wait")
        if op.target is RETURN and i < len(program.ops) - 1:
            fail(i, op, "comes before the end")
        if isinstance(op.target, Wait):
            start = flying.pop(op.reads[0], None)
            if start is None:
                fail(i, op, "waits for what has not started, or was waited for already")
            comm = op.comm
            alike = start.comm is comm and start.reads == op.reads[1:]
            if not alike or not len(start.reads) == len(op.outs) == len(comm.layouts):
                fail(i, op, "does not match its start")
            carried.subtract(start.reads)
            busy.subtract(roots.get(v, v) for v in start.reads)
        for value in op.reads:
            if value in freed:
                fail(i, op, "uses a value after its free")
            if value not in live and value in awaited:
                fail(i, op, f"reads the result of {name(awaited[value])} before its wait")
            if value not in live:
                fail(i, op, "reads a value that has not been made")
        if op.writes and any(busy[roots.get(v, v)] for v in op.written):
            fail(i, op, "writes to the input of a collective in flight")
        if op.target is FREE:
            if not frees:
                fail(i, op, "frees, which is left to the planner")
            if any(v in flying or carried[v] for v in op.reads):
                fail(i, op, "frees the input of a collective in flight")
            live.difference_update(op.reads)
            freed.update(op.reads)
        for value in op.outs:
            if value in live or value in freed:
                fail(i, op, "makes a value a second time")
            live.add(value)
            if op.base is not None:
                roots[value] = roots.get(op.reads[op.base], op.reads[op.base])
        if isinstance(op.target, Start):
            flying[op.outs[0]] = op
            carried.update(op.reads)
            busy.update(roots.get(v, v) for v in op.reads)
    for start in flying.values():
        fail(program.ops.index(start), start, "starts and has no wait")
    if frees and live - inputs - set(program.outputs):
        fail(None, None, "leaves values that are never freed")


def name(op: Op) -> str:
    if op.kind:
        paths = listing(repr(x.path) for x in op.comm.layouts)
        return f"the {op.kind} of {'a plain tensor' if op.comm.is_explicit else paths}"
    function = getattr(op.target, "func", op.target)  # Of a partial.
    title = str(getattr(function, "__name__", function))
    return "a microbatch" if isinstance(op.target, Program) else title


def short_name(op: Op) -> str:
    """The kind of a collective, or the name of an operator without its overload."""
    return op.kind or name(op).partition(".")[0]


def fail(at: int | None, op: Op | None, fault: str) -> NoReturn:
    """Blames the operation at a position or, given none, the whole program."""
    where = f" at {op.line}" if op and op.line else ""
    raise Invalid(f"step {at} ({name(op)}{where}) {fault}" if op else f"it {fault}")


# The forms that a program takes on its way through the passes.
#
# Collectives are first one for each leaf. Then, kind by kind, they are bucketed, and split into a
# start and a wait.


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
                kind, split = "plain" if op.comm.is_explicit else op.kind, type(op.target) is Start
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
