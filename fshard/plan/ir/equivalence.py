"""Checks that a rewritten program computes what the original did.

Both are run on numbers in place of tensors: an operation gets the same number whenever it is
applied to the same data. So a pass may reorder, repeat, share and regroup work, as long as each
effect, each result and each argument's final contents keep their numbers.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from fshard.plan.ir.graph import RETURN, Op, Program, Start, Value, Wait
from fshard.plan.ir.verify import Invalid, fail, name, verify
from fshard.utils.errors import FshardError


class _Done(NamedTuple):
    step: int
    op: Op
    act: Hashable
    """What it does, whatever it does it to."""
    number: int
    lasting: bool
    """Whether it matters even if nothing reads its results."""


def checked(rewrite: Callable[[Program], Program], program: Program) -> Program:
    """`rewrite(program)`, once it is known to be well formed and to compute the same."""
    title = getattr(getattr(rewrite, "func", rewrite), "__name__", repr(rewrite))
    result = rewrite(program)
    valid = isinstance(result, Program) and all(isinstance(op, Op) for op in result.ops)
    if not valid or result.inputs != program.inputs:
        raise FshardError(
            f"The pass {title} did not return a program of operations on the same inputs. "
            "Return program.running(ops)."
        )
    try:
        verify(result, frees=False)
        verify_rewrite(program, result)
    except Invalid as error:
        raise FshardError(f"The pass {title} made an invalid plan: {error.fault}.") from None
    return result


def verify_rewrite(before: Program, after: Program) -> None:
    """Raises unless `after`, which is well formed, is equivalent to `before`."""
    numbers: dict[Hashable, int] = {}
    old, new = (list(_Numbering(program, numbers).run()) for program in (before, after))
    if [x.number for x in old if x.lasting] == [x.number for x in new if x.lasting]:
        return
    acts, known = {x.act for x in old}, {x.number for x in old}
    wrong = next((x for x in new if x.number not in known), None)
    if wrong is not None and wrong.act not in acts:
        fail(wrong.step, wrong.op, "is not an operation of the recorded function")
    reached = {x.number for x in new}
    lost = next((x for x in old if x.number not in reached and (x.lasting or x.op.writes)), None)
    if lost is not None and _count(new, lost.act) < _count(old, lost.act):
        where = f" at {lost.op.line}" if lost.op.line else ""
        fail(None, None, f"drops {name(lost.op)}{where}, which is needed")
    assert wrong is not None
    if wrong.lasting and wrong.op.target is not RETURN:
        fail(wrong.step, wrong.op, "has an effect, and is out of its turn or reads other data")
    fail(
        wrong.step,
        wrong.op,
        "reads other data than it was recorded with: its operands were swapped, or a write in "
        "place was moved past it",
    )


def _count(done: list[_Done], act: Hashable) -> int:
    return sum(x.act == act for x in done)


class _Numbering:
    """Follows each storage's contents, and each value's way of viewing its storage."""

    def __init__(self, program: Program, numbers: dict[Hashable, int]) -> None:
        self._program, self._numbers = program, numbers
        self._roots = {v: v for v in program.inputs}
        self._views: dict[Value, int] = {}
        self._contents = {v: self._number(v) for v in program.inputs}
        self._turn = 0

    def run(self) -> Iterator[_Done]:
        flying: dict[Value, list[int]] = {}
        for step, op in enumerate(self._program.ops):
            if isinstance(op.target, Start):
                # Leaf by leaf, so that how they are bucketed makes no difference.
                comm = op.comm
                leaves = [
                    self._do(
                        step, op, (comm.bucket_key, layout), self._read(value), comm.is_explicit
                    )
                    for layout, value in zip(comm.layouts, op.reads, strict=True)
                ]
                flying[op.outs[0]] = [leaf.number for leaf in leaves]
                yield from leaves
            elif isinstance(op.target, Wait):
                for value, number in zip(op.outs, flying[op.reads[0]], strict=True):
                    self._roots[value], self._contents[value] = value, number
            else:
                yield self._compute(step, op)

    def _compute(self, step: int, op: Op) -> _Done:
        act = op.target, repr(op.call), op.writes, op.base
        seen: list[Hashable] = [self._read(value) for value in op.reads]
        is_view = op.base is not None and (len(op.outs) == 1 or (op.aten and op.aten.is_view))
        if op.base is not None and is_view:  # It may be taken before or after a write.
            seen[op.base] = self._views.get(op.reads[op.base])
        if op.target is RETURN:  # The caller sees the arguments too, and which results alias.
            roots = [self._roots[value] for value in (*self._program.inputs, *op.reads)]
            first = {root: i for i, root in reversed(list(enumerate(roots)))}
            seen += [(first[root], self._contents[root]) for root in roots]
        done = self._do(step, op, act, tuple(seen), _has_effect(op))
        for place in op.writes:
            self._contents[self._roots[op.reads[place]]] = self._number((done.number, "at", place))
        for i, value in enumerate(op.outs):
            self._roots[value] = value if op.base is None else self._roots[op.reads[op.base]]
            table = self._contents if op.base is None else self._views
            table[value] = self._number((done.number, i))
        return done

    def _do(self, step: int, op: Op, act: Hashable, seen: Hashable, lasting: bool) -> _Done:
        self._turn += lasting
        return _Done(step, op, act, self._number((act, seen, lasting and self._turn)), lasting)

    def _read(self, value: Value) -> Hashable:
        return self._views.get(value), self._contents[self._roots[value]]

    def _number(self, term: Hashable) -> int:
        return self._numbers.setdefault(term, len(self._numbers))


def _has_effect(op: Op) -> bool:
    # A function of no tensors, such as one that saves the generator's state, depends on its turn.
    opaque = op.call is None and not op.reads
    return op.impure or opaque or op.is_random
