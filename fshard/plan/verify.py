"""Checks a finished program before it may run. It shares no analysis with the passes."""

from collections import Counter
from typing import NoReturn

from fshard.core.errors import FshardError, listing
from fshard.core.move import Move
from fshard.plan.ir import FREE, RETURN, Op, Program, Start, Value, Wait


def verify(program: Program) -> None:
    """Raises unless each start has one wait, nothing is read before it is made or after it is
    freed, nothing is written or freed while on the wire, and all that is made is freed."""
    if not program.ops or program.ops[-1].target is not RETURN:
        _fail(len(program.ops), None, "is not a return")
    live, freed, inputs = set(program.inputs), set[Value](), set(program.inputs)
    awaited = {v: op for op in program.ops if isinstance(op.target, Wait) for v in op.outs}
    roots: dict[Value, Value] = {}
    flying: dict[Value, Op] = {}
    busy: Counter[Value] = Counter()
    for i, op in enumerate(program.ops):
        if isinstance(op.target, Move):
            _fail(i, op, "was never split into a start and a wait")
        if isinstance(op.target, Wait):
            start = flying.pop(op.reads[0], None)
            if start is None:
                _fail(i, op, "waits for what has not started, or was waited for already")
            if start.target.move is not op.target.move or start.reads != op.reads[1:]:
                _fail(i, op, "does not match its start")
            busy.subtract(roots.get(v, v) for v in start.reads)
        for value in op.reads:
            if value in freed:
                _fail(i, op, "uses a value after its free")
            if value not in live and value in awaited:
                _fail(i, op, f"reads the result of {_name(awaited[value])} before its wait")
            if value not in live:
                _fail(i, op, "reads a value that has not been made")
        if op.writes and any(busy[roots.get(v, v)] for v in op.written):
            _fail(i, op, "writes to a tensor that is on the wire")
        if op.target is FREE:
            if any(v in flying or any(v in s.reads for s in flying.values()) for v in op.reads):
                _fail(i, op, "frees what is on the wire")
            live.difference_update(op.reads)
            freed.update(op.reads)
        for value in op.outs:
            if value in live or value in freed:
                _fail(i, op, "makes a value a second time")
            live.add(value)
            if op.base is not None:
                roots[value] = roots.get(op.reads[op.base], op.reads[op.base])
        if isinstance(op.target, Start):
            flying[op.outs[0]] = op
            busy.update(roots.get(v, v) for v in op.reads)
    for start in flying.values():
        _fail(program.ops.index(start), start, "starts and has no wait")
    if live - inputs - set(program.outputs):
        _fail(len(program.ops) - 1, None, "leaves values that are never freed")


def _name(op: Op) -> str:
    move = getattr(op.target, "move", op.target)
    if isinstance(move, Move):
        return f"the {move.kind} of {listing(repr(at.path) for at in move.layouts)}"
    return str(getattr(op.target, "__name__", op.target))


def _fail(at: int, op: Op | None, fault: str) -> NoReturn:
    what = f" ({_name(op)})" if op else ""
    raise FshardError(
        f"The plan is invalid: step {at}{what} {fault}. Unless a pass of your own did this, it is "
        "a fault in fshard: please report it, and meanwhile run without jit."
    )
