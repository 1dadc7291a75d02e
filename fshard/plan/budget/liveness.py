"""What backward could compute again, and the memory that is needed as more of it is."""

import bisect
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fshard.plan.analysis.dataflow import Flow, weight_copies
from fshard.plan.budget.footprint import Needs
from fshard.plan.ir import branches
from fshard.plan.ir.graph import RETURN, Op, Program, Start, Value, Wait
from fshard.plan.passes.tiling.loop import RowLoop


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


class Graph:
    """A program with its collectives in place, as the units that may be repeated."""

    def __init__(self, program: Program) -> None:
        self.ops, self.flow = program.ops, Flow(program)
        self.uses: dict[Value, list[int]] = defaultdict(list)
        for i, op in enumerate(self.ops):
            for value in op.reads:
                self.uses[self.flow.root(value)].append(i)
        self._cases = branches.cases(self.ops)
        self.copies = weight_copies(self.ops, self.flow)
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
    name = op.aten.__name__ if op.writes and op.aten else ""
    return op.writes if "batch_norm" in name and "legit" not in name else ()


def _is_repeatable(op: Op) -> bool:
    on_device = all(v.offload is None for v in (*op.reads, *op.outs))
    computes = op.call is not None or isinstance(op.target, RowLoop)
    return computes and not op.backward and (op.is_random or not op.impure) and on_device


Span = tuple[int, int]


class Burst(NamedTuple):
    """The units that are repeated before one position, and what their temporaries add to it."""

    units: Collection[Unit] = ()
    nbytes: int = 0


class Trial(NamedTuple):
    """The `needs` after a move, and what else it changes."""

    needs: Needs
    when: Mapping[Unit, int]
    spans: Mapping[Value, list[Span]]
    bursts: Mapping[int, Burst]


class Lifetimes:
    """What each position `needs`, as more and more is recomputed. `when` says before which
    position each unit is repeated."""

    def __init__(self, graph: Graph, needs: Needs) -> None:
        self._graph, self.needs = graph, needs.copy()
        self.when: dict[Unit, int] = {}
        self._known: dict[Value, list[Span]] = {}
        self._bursts: dict[int, Burst] = defaultdict(Burst)

    def lives(self, root: Value, at: int) -> bool:
        return any(first <= at <= last for first, last in self._present(root))

    def trial(self, changed: dict[Unit, int]) -> Trial:
        """What follows if these units are repeated at these positions."""
        graph, needs, when = self._graph, self.needs.copy(), ChainMap(changed, self.when)
        roots = {root for unit in changed for root in (*unit.made, *unit.needs)}
        roots |= {copy.value for root in roots for copy in graph.copies.get(root, ())}
        spans = {root: self._spans(root, when) for root in roots if graph.nbytes(root)}
        for root, new in spans.items():
            for sign, some in ((-1, self._present(root)), (1, new)):
                for first, last in some:
                    needs[first : last + 1] += sign * graph.nbytes(root)

        makers = {graph.units[root] for root in roots if root in graph.units}
        places = {*changed.values(), *(self.when[unit] for unit in makers if unit in self.when)}
        bursts = {}
        for at in places:
            units = {unit for unit in (*self._bursts[at].units, *changed) if when[unit] == at}
            bursts[at] = Burst(units, self._temporaries(at, units, spans))
            needs[at] += bursts[at].nbytes - self._bursts[at].nbytes
        return Trial(needs, changed, spans, bursts)

    def accept(self, trial: Trial) -> None:
        self.needs = trial.needs
        self.when.update(trial.when)
        self._known.update(trial.spans)
        self._bursts.update(trial.bursts)

    def _present(self, root: Value) -> list[Span]:
        if root not in self._known:
            self._known[root] = self._spans(root, self.when)
        return self._known[root]

    def _spans(self, root: Value, when: Mapping[Unit, int]) -> list[Span]:
        """The first and last position of the life of `root`, and of its recomputed twin's.

        A twin that only serves the units repeated with it is a temporary, and has no span.
        """
        graph, unit = self._graph, self._graph.units.get(root)
        made, uses = graph.flow.made.get(root, 0), graph.uses[root]
        again = [when[other] for other in graph.dependents[root] if other in when]
        again = [at for at in again if graph.source(root, at) is root]
        if unit is None or unit not in when:
            return [(made, max([made, *uses, *again]))]
        early = [i for i in uses if not is_late(graph.ops[i])]
        late = [i for i in uses if is_late(graph.ops[i])] + [at for at in again if at > when[unit]]
        return [(made, max([made, *early])), *([(when[unit], max(late))] if late else [])]

    def _temporaries(
        self, at: int, units: Collection[Unit], spans: Mapping[Value, list[Span]]
    ) -> int:
        """How far above the needs of position `at` memory goes, while `units` run before it."""
        graph, order = self._graph, sorted(units, key=lambda unit: unit.places[-1])
        sizes = {root: graph.nbytes(root) for unit in order for root in unit.made}
        last_use = {root: unit for unit in order for root in (*unit.made, *unit.needs)}
        freed: dict[Unit, int] = defaultdict(int)
        held = -graph.made_bytes(at)
        for root, size in sizes.items():
            if size and len(spans.get(root) or self._present(root)) > 1:
                held -= size  # The position counts it already.
            else:
                freed[last_use[root]] += size
        most = 0
        for unit in order:
            held += sum(sizes[root] for root in unit.made)
            most, held = max(most, held), held - freed[unit]
        return most
