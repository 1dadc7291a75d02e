"""Under a memory budget, ranks whose batches differ settle on one way to gather their weights."""

import json
from collections.abc import Callable, Sequence

from fshard.core import Mesh
from fshard.distributed import digest
from fshard.distributed.consistency import check_reports, compare
from fshard.plan.budget.search import Search, best_rung
from fshard.plan.ir.graph import Program
from fshard.plan.report.plan import Plan
from fshard.transforms._jit_run import REMEDY, Planned

_ESTIMATES = "the step's estimates under a memory budget"


class Budgeted:
    """The plans of one recording. They hold for dynamic sizes up to the recorded `sizes`."""

    def __init__(
        self, search: Search, build: Callable[[Program, Plan], Planned], sizes: Sequence[int]
    ) -> None:
        search.check()
        self._search, self._build, self.sizes = search, build, sizes
        self._rung, self._settled = best_rung([search.seconds]), False
        self._plans = {self._rung: build(*search.fastest[:2])}

    @property
    def planned(self) -> Planned:
        """The plan that ranks last settled on, or else this rank's own choice."""
        if self._rung not in self._plans:
            self._plans[self._rung] = self._build(*self._search.at(self._rung)[:2])
        return self._plans[self._rung]

    def has_room(self, sizes: Sequence[int]) -> bool:
        return all(size <= most for size, most in zip(sizes, self.sizes, strict=True))

    def settle(self, meshes: Sequence[Mesh]) -> Planned:
        """While every rank's recording has been settled on the same rung, only a digest is sent."""
        seconds = [self._search.seconds]
        known = digest([("the rung", str(self._rung))]) if self._settled else None
        for mesh in meshes:
            if reports := compare(mesh, [(_ESTIMATES, json.dumps(seconds[0]))], known):
                masked = [[(c[0], "") if c[0] == _ESTIMATES else c for c in r] for r in reports]
                check_reports(masked, REMEDY)
                seconds += [json.loads(theirs[0][1]) for theirs in reports]
                self._rung = best_rung(seconds)
        self._settled = True
        return self.planned
