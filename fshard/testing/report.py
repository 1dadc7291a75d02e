"""What a comparison found."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fshard.utils.errors import listing, size


@dataclass(frozen=True)
class Divergence:
    """One difference between the sides.

    `step` counts batches from 0. `error` is relative, and infinite where there is no number to
    give. `wrong` is "fshard", the peer's name, or "both", as judged by the run in one process.
    """

    step: int
    quantity: str
    leaf: str
    error: float
    wrong: str
    detail: str

    def __str__(self) -> str:
        where = f"{self.quantity} of {self.leaf}" if self.leaf else self.quantity
        verdict = "Both are" if self.wrong == "both" else f"{self.wrong} is"
        return f"step {self.step}, {where}: {self.detail.rstrip('.')}. {verdict} wrong."


@dataclass(frozen=True)
class Event:
    """A collective of either side, or a forward call. `nbytes` counts the full tensors.

    `sent_bytes` is what rank 0 sends, as a plan counts it.
    """

    kind: str
    nbytes: int
    serves: str
    sent_bytes: int = 0


@dataclass(frozen=True)
class Redundancy:
    """A unit that the peer gathered more often in one step than its forward and backward need."""

    step: int
    unit: str
    gathers: int
    needed: int
    wasted_bytes: int

    def __str__(self) -> str:
        return (
            f"step {self.step}: {self.unit} was gathered {self.gathers} times and needed "
            f"{self.needed} ({size(self.wasted_bytes)} wasted)"
        )


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of `compare`, the same on every rank.

    A comparison ends with the first step that has `divergences`. `not_run` is why the peer cannot
    run these options. `collectives` holds the last step's, in order, for each side that has a list.
    `first_module` is where the side that is wrong first leaves plain PyTorch. Its `leaf` names a
    module.
    """

    peer: str
    options: Mapping[str, str]
    steps: int = 0
    divergences: tuple[Divergence, ...] = ()
    not_run: str | None = None
    collectives: Mapping[str, tuple[Event, ...]] = dataclasses.field(default_factory=dict)
    redundant_gathers: tuple[Redundancy, ...] = ()
    notes: tuple[str, ...] = ()
    first_module: Divergence | None = None

    @property
    def ok(self) -> bool:
        """Whether both sides ran, and agreed."""
        return self.not_run is None and not self.divergences

    @property
    def first_divergence(self) -> Divergence | None:
        return self.divergences[0] if self.divergences else None

    def __bool__(self) -> bool:
        return self.ok

    def headline(self) -> str:
        """The options and the outcome, in one line."""
        given = ", ".join(f"{name}={value}" for name, value in self.options.items())
        outcome = f"agree over {self.steps} {'step' if self.steps == 1 else 'steps'}"
        if not self.ok:
            found = self.first_divergence
            outcome = f"DIVERGE at {found}" if found else f"NOT RUN: {self.not_run}"
        return f"fshard and {self.peer}{f' ({given})' if given else ''}: {outcome}"

    def __str__(self) -> str:
        lines = [self.headline()]
        if others := self.divergences[1:]:
            names = listing((f"{d.quantity} {d.leaf}".strip() for d in others), 4)
            lines.append(f"Also in that step: {names}.")
        if (module := self.first_module) is not None:
            where = f"{module.leaf}, in its {module.quantity}"
            lines.append(f"The first module that differs is {where}: {module.detail}.")
        if any(self.collectives.values()):
            lines += ["", *_table(self.collectives), ""]
        lines += [f"Redundant in {self.peer}, {found}" for found in self.redundant_gathers]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(lines).rstrip()

    def to_json(self) -> str:
        """Every field, with `ok` and `first_divergence`. An error that is not finite is null."""
        fields: dict[str, Any] = dataclasses.asdict(self)
        for found in filter(None, (*fields["divergences"], fields["first_module"])):
            found["error"] = found["error"] if math.isfinite(found["error"]) else None
        first = next(iter(fields["divergences"]), None)
        return json.dumps({"ok": self.ok, "first_divergence": first, **fields})


def _table(sides: Mapping[str, Sequence[Event]]) -> Iterable[str]:
    yield f"{'per step':<16}" + "".join(f" {side[:19]:>19}" for side in sides)
    for kind in dict.fromkeys(one.kind for side in sides.values() for one in side):
        columns = ([one.nbytes for one in side if one.kind == kind] for side in sides.values())
        yield f"{kind:<16}" + "".join(f"{len(c):>8} {size(sum(c)):>11}" for c in columns)
    totals = (size(sum(one.sent_bytes for one in side)) for side in sides.values())
    yield f"{'sent by rank 0':<16}" + "".join(f"{total:>20}" for total in totals)
