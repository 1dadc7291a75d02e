"""Having the ranks compare their claims, and the inputs that those name.

To settle a plan, they exchange all of both, and judge each claim. After that each call compares
only checksums. Those travel in the vote that starts every call, if they were equal across the
whole job, as they are on a mesh of one axis. Otherwise they take a round of their own. A difference
is no error yet: the ranks settle again, and that finds what to say.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import all_gather_json
from fshard.distributed.agreement.rounds import digest, mark_broadcast
from fshard.distributed.connections import connections
from fshard.plan.axes.checksums import RunningTotals, checksum, source
from fshard.plan.axes.facts import Causes, Claim
from fshard.plan.axes.scan import claims_of
from fshard.plan.trace.capture import Recording
from fshard.plan.trace.inputs import Arguments
from fshard.sharding.sharded import Sharded
from fshard.utils.errors import FshardError

_GENERATOR, _CAPTURED = "torch's generator", "a tensor that the function closes over"


class _Rank(NamedTuple):
    """What one rank has told the others."""

    claims: Mapping[str, Any]
    """By axis and key, the causes and then the given causes: a digest of the code, and places."""
    sums: Mapping[str, Any]
    """By place, each input's name and checksum, and its running total if it has one."""
    calls: int


class AxisCheck:
    """The check of one plan, along all the axes of a job."""

    def __init__(self, recording: Recording, arguments: Arguments, mesh: Mesh) -> None:
        program, count = recording.program, len(arguments.tensors)
        leaves = [arguments.leaves[place] for place in arguments.places]
        layouts = [x.layout if isinstance(x, Sharded) else None for x in leaves]
        layouts += [None] * (len(program.inputs) - count)
        results = (*recording.results.layouts, *recording.closure.results.layouts)
        # A number, or a short list that the code has made a tensor, may be this rank's offset.
        batches = frozenset(
            i for i, v in enumerate(program.inputs) if len(v.shape) >= (1 if i < count else 2)
        )
        lines = {axis: mesh[axis] for axis, size in mesh.axes if size > 1}
        found = {
            a: claims_of(program, line, layouts, results, batches) for a, line in lines.items()
        }
        self._mesh, self._claims = mesh, {axis: some for axis, some in found.items() if some}
        self._summary = {
            axis: {x.key: [_outline(x.causes), _outline(x.given)] for x in some}
            for axis, some in self._claims.items()
        }
        self._places = {axis: _places(some) for axis, some in self._claims.items()}
        self._names = {
            i: _GENERATOR if i < 0 else arguments.name(i) if i < count else _CAPTURED
            for i in set().union(*self._places.values())
        }
        self._unsettle()

    def _unsettle(self) -> None:
        """Expects every rank to have the same claims and inputs."""
        self._settled, self._in_vote, self._watched = False, True, self._places
        self._token, self._totals = _digest(self._summary), RunningTotals()

    def vote(self, inputs: list[Tensor]) -> str:
        """What to state in the vote that starts a call."""
        return self._token + (_digest(self._checksums(inputs)) if self._in_vote else "")

    def finish(self, inputs: list[Tensor], *, unanimous: bool) -> None:
        """Raises on every rank if a claim fails. Call it after that vote."""
        if unanimous and not self._settled:
            ours = _Rank(self._summary, *self._all_checksums(inputs))
            self._raise(self._judged([ours] * self._mesh.size)[0])
            self._settled = True
        elif not unanimous or not (self._in_vote or self._lines_agree(inputs)):
            self._settle(inputs)

    def _checksums(self, inputs: list[Tensor]) -> dict[str, str]:
        """For each axis, a digest of the inputs that must be equal along it."""
        tensors = {i: source(i, inputs) for some in self._watched.values() for i in some}
        later = {i: x for i, x in tensors.items() if self._settled and not x.is_cpu}
        sums: dict[int, object] = {i: checksum(x) for i, x in tensors.items() if i not in later}
        sums.update(self._totals.add(connections(self._mesh).votes, later))
        return {
            axis: _digest(sorted({f"{self._names[i]} {sums.get(i)}" for i in places}))
            for axis, places in self._watched.items()
        }

    def _lines_agree(self, inputs: list[Tensor]) -> bool:
        ours = {f"{a} {self._mesh[a].members[0]}": x for a, x in self._checksums(inputs).items()}
        everyones = all_gather_json(self._mesh, ours)
        stated = {pair for theirs in everyones for pair in theirs.items()}
        return len(stated) == len(dict(stated))

    def _all_checksums(self, inputs: list[Tensor]) -> tuple[dict[str, Any], int]:
        totals = self._totals.read()
        sums = {
            str(i): [name, checksum(source(i, inputs)), totals.get(i)]
            for i, name in self._names.items()
        }
        return sums, self._totals.calls

    def _settle(self, inputs: list[Tensor]) -> None:
        mesh, ours = self._mesh, self._all_checksums(inputs)
        self._unsettle()
        summaries = all_gather_json(mesh, self._summary)  # Apart, since most are equal.
        pairs = zip(summaries, all_gather_json(mesh, ours), strict=True)
        error, watched = self._judged([_Rank(claims, *sums) for claims, sums in pairs])
        stated = {a: sorted(ours[0][str(i)][:2] for i in some) for a, some in watched.items()}
        verdicts = all_gather_json(mesh, [error, self._token, stated])
        self._raise(min((error for error, _, _ in verdicts if error), default=None))
        self._settled, self._watched = True, watched
        self._in_vote = all(theirs == stated for _, _, theirs in verdicts)
        # These now stand for one combination of plans, so a rank that changes its own is noticed.
        if not self._in_vote or watched != self._places or len({x[1] for x in verdicts}) > 1:
            self._token = _digest([[token, _digest(x)] for _, token, x in verdicts])

    def _judged(self, ranks: Sequence[_Rank]) -> tuple[Any, dict[str, set[int]]]:
        """The number and message of our first claim that fails, and the inputs to keep equal."""
        watched: dict[str, set[int]] = {}
        errors = []
        for axis, claims in self._claims.items():
            line = [ranks[member] for member in self._mesh[axis].members]
            for claim in claims:
                holders = [x for x in line if claim.key in x.claims.get(axis, ())]
                if claim.must != "fault" and len(holders) < 2:
                    continue
                differing, excused = (_difference(holders, axis, claim.key, i) for i in (0, 1))
                if claim.must == "equal" and not differing and len(holders) == len(line):
                    watched.setdefault(axis, set()).update(_places([claim], given=False))
                fails = {"fault": True, "differ": not differing, "equal": differing and not excused}
                if fails[claim.must]:
                    errors.append([claim.number, _message(claim, axis, differing)])
                    break
        return min(errors, default=None), watched

    def _raise(self, error: Any) -> None:
        if error is not None:
            mark_broadcast(raised := FshardError(error[1]))
            raise raised


def _difference(ranks: Sequence[_Rank], axis: str, key: str, which: int) -> str:
    """The name of a cause in which the ranks differ, if there is one."""
    outlines = [x.claims[axis][key][which] for x in ranks]
    if len({code for code, _ in outlines}) > 1:
        return "code"
    width = 3 if len({x.calls for x in ranks}) == 1 else 2  # Totals must cover the same calls.
    sums = [
        {tuple(x.sums[str(i)][:width]) for i in places}
        for x, (_, places) in zip(ranks, outlines, strict=True)
    ]
    return min((name for name, *_ in set.union(*sums) - set.intersection(*sums)), default="")


def _message(claim: Claim, axis: str, differing: str) -> str:
    remedy = ""
    if claim.must != "equal":
        pass
    elif differing == _GENERATOR:
        remedy = (
            ", but the ranks' generators differ. Wrap the draw in fshard.seeded, with one key for "
            f'all ranks along "{axis}".'
        )
    elif differing == "code":
        remedy = (
            ", but each rank computes its own: from its own slice, constant or seed, or after "
            "draws of another size. Combine it first, as with fshard.all_gather or fshard.pmean, "
            "or draw it under fshard.seeded with one key."
        )
    else:
        remedy = (
            f", but {differing} differs there. Give those ranks one value, as by choosing the "
            "batch by their rank on the other axes, or combine theirs with fshard.pmean."
        )
    return (
        f"{claim.message}{remedy} If this is meant, pass the value through "
        f'fshard.varying(x, mesh["{axis}"]) within the function.'
    )


def _outline(causes: Causes) -> list[Any]:
    code = sorted(x for x in causes if isinstance(x, str))
    return [_digest(code), sorted(x for x in causes if isinstance(x, int))]


def _places(claims: Sequence[Claim], *, given: bool = True) -> set[int]:
    causes = set().union(*(x.causes | x.given if given else x.causes for x in claims))
    return {x for x in causes if isinstance(x, int)}


def _digest(x: Any) -> str:
    return digest([("", json.dumps(x, sort_keys=True))]).hex()
