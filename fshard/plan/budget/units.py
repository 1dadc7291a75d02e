"""What forward computes that backward could compute again, and which weights it would find."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir import branches
from fshard.plan.ir.graph import RETURN, Op, Program, Start, Value, Wait


@dataclass(frozen=True, eq=False)
class Unit:
    """Operations that are repeated together: one and those that then write to its results, or the
    branches of one choice. Values here are roots."""

    places: tuple[int, ...]
    made: tuple[Value, ...]
    needs: tuple[Value, ...]
    first_late: int | None
    """Where backward first reads what it made."""
    deadline: int
    """The last position before which its operands are as they were."""


class Copy(NamedTuple):
    """One gather of a weight."""

    start: int
    wait: int
    value: Value


class Graph:
    """A program with its collectives in place, as the units that may be repeated."""

    def __init__(self, program: Program) -> None:
        self.ops, self.flow = program.ops, Flow(program)
        self.uses: dict[Value, list[int]] = defaultdict(list)
        for i, op in enumerate(self.ops):
            for value in op.reads:
                self.uses[self.flow.root(value)].append(i)
        self._cases = branches.cases(self.ops)
        self.copies = _copies(self.ops, self.flow)
        """All gathers of the same weight, for each of them."""
        units = filter(None, map(self._unit, self._groups()))
        self.units = {root: unit for unit in units for root in unit.made}
        self.dependents: dict[Value, list[Unit]] = defaultdict(list)
        """The units that read each root, or another gather of the same weight."""
        for unit in dict.fromkeys(self.units.values()):
            for need in unit.needs:
                for root in [copy.value for copy in self.copies.get(need, ())] or [need]:
                    self.dependents[root].append(unit)

    def nbytes(self, root: Value) -> int:
        """As the plan counts it: arguments are always there, and one branch stands for all."""
        return root.nbytes if root in self.flow.made and not self._cases.get(root) else 0

    def made_bytes(self, at: int) -> int:
        """What the kernel at a position allocates for its results."""
        op = self.ops[at]
        return sum(map(self.nbytes, op.outs)) if op.call is not None and op.base is None else 0

    def source(self, root: Value, at: int) -> Value:
        """What a recomputation reads for `root`: of a weight, the latest gather that has begun."""
        if root not in self.copies:
            return root
        begun = bisect.bisect_left(self.copies[root], at, key=lambda copy: copy.start)
        return self.copies[root][begun - 1].value

    def _groups(self) -> Iterator[list[int]]:
        groups: dict[int, list[int]] = {}
        for i, op in enumerate(self.ops):
            roots = [self.flow.root(v) for v in op.reads]
            joined = [roots[place] for place in op.writes if place not in statistics(op)]
            if not op.backward and (op.base is None or op.target is branches.merge):
                joined += [root for root in roots if root in self._cases]
            group = groups[i] = [i]
            for root in joined:
                other = groups[self.flow.made[root]] if root in self.flow.made else group
                if other is not group:
                    other += group
                    groups.update(dict.fromkeys(group, other))
                    group = other
        return (sorted(group) for group in {id(group): group for group in groups.values()}.values())

    def _unit(self, places: list[int]) -> Unit | None:
        ops, flow = [self.ops[i] for i in places], self.flow
        made = tuple(v for op in ops if op.base is None for v in op.outs)
        if not made or not all(map(_is_repeatable, ops)) or any(v.dtype is None for v in made):
            return None
        uses = sorted(i for root in made for i in self.uses[root])
        late = [i for i in uses if is_late(self.ops[i])]
        views = (self.ops[i] for i in uses if self.ops[i].base is not None)
        if (late and late[0] < places[-1]) or not all(op.is_view for op in views):
            return None
        needs, deadline = dict[Value, None](), len(self.ops)
        for i, op in zip(places, ops, strict=True):
            for place, value in enumerate(op.reads):
                root = flow.root(value)
                if root in made or value.dtype is None or place in statistics(op):
                    continue
                if place in op.writes:
                    return None
                needs[root] = None
                deadline = min(deadline, flow.deadline(Op(op.target, (root,)), i) or deadline)
        return Unit(tuple(places), made, tuple(needs), min(late, default=None), deadline)


def is_late(op: Op) -> bool:
    """Whether `op` is backward's, and can be given a recomputed operand."""
    return op.backward and op.target is not RETURN and not isinstance(op.target, Start | Wait)


def statistics(op: Op) -> tuple[int, ...]:
    """The running statistics of a batch norm, which its results do not depend on."""
    return (
        op.writes
        if op.writes
        and op.aten
        and "batch_norm" in op.aten.__name__
        and "legit" not in op.aten.__name__
        else ()
    )


def _is_repeatable(op: Op) -> bool:
    on_device = all(v.offload is None for v in (*op.reads, *op.outs))
    return op.call is not None and not op.backward and (op.is_random or not op.impure) and on_device


def _copies(ops: Sequence[Op], flow: Flow) -> dict[Value, list[Copy]]:
    names: dict[Value, object] = {}
    found: dict[object, list[Copy]] = defaultdict(list)
    for i, op in enumerate(ops):
        if (
            not isinstance(op.target, Wait)
            or op.comm.is_plain
            or op.kind not in ("all_gather", "fetch")
        ):
            continue
        for shard, layout, out in zip(op.reads[1:], op.comm.layouts, op.outs, strict=True):
            if not flow.is_written(out):
                contents = names.get(shard) or (shard, flow.ready(Op(op.target, (shard,)), i))
                names[out] = op.comm.bucket_key, layout, contents
                found[names[out]].append(Copy(flow.made[op.reads[0]], i, out))
    return {
        copy.value: sorted(copies, key=lambda c: c.start)
        for copies in found.values()
        for copy in copies
    }
