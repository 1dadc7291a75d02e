"""What each position of a program needs, as more and more of it is recomputed."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fshard.plan.budget.units import Graph, Unit, is_late
from fshard.plan.ir.graph import Value

Span = tuple[int, int]


class Burst(NamedTuple):
    """The units that are repeated before one position, and what their temporaries add to it."""

    units: Collection[Unit] = ()
    nbytes: int = 0


class Trial(NamedTuple):
    """The `needs` after a move, and what else it changes."""

    needs: NDArray[np.int64]
    when: Mapping[Unit, int]
    spans: Mapping[Value, list[Span]]
    bursts: Mapping[int, Burst]


class Lifetimes:
    """`when` says before which position each unit is repeated."""

    def __init__(self, graph: Graph, needs: NDArray[np.int64]) -> None:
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
