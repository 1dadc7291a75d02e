"""The Agreement law: ranks compare what they are about to do, before any data moves.

Ranks that start different collectives hang, or add up unrelated tensors. So each first states its
`Fingerprint`s, in a round (`rounds.py`), and if they differ, all raise an error that says how.
All ranks of the job take part, even for a collective on a submesh, so two ranks that picked
different submeshes raise instead of waiting for each other.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from fshard.core.comm_op import Fingerprint, FingerprintLike
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.rounds import (
    CUT_OFF,
    FAILED,
    ConsistencyCheck,
    Reports,
    digest,
    mark_broadcast,
)
from fshard.distributed.connections import connections
from fshard.utils.errors import FshardError, PeerError, PeerLostError

SAME_CALLS = "Make the same calls on every rank."
_ENDED, _VALUE = "ended", "a value"


def agree(mesh: Mesh, fingerprints: Iterable[FingerprintLike], remedy: str) -> None:
    """Raises on every rank, naming the first difference, unless all state the same fingerprints."""
    if reports := compare(mesh, fingerprints):
        check_reports(reports, remedy)


def meet(mesh: Mesh, what: str) -> None:
    """`agree` on the next step, but first waits for ranks that have yet to report a failed one."""
    while reports := compare(mesh, [("the next step", what)]):
        if not (stating(reports, FAILED) or stating(reports, CUT_OFF)):
            return check_reports(reports)


def on_any_rank(
    mesh: Mesh,
    what: str,
    flag: bool,
    fingerprints: Iterable[FingerprintLike] = (),
    remedy: str = SAME_CALLS,
) -> bool:
    """Whether `flag` is set on some rank. The same round has the ranks agree on `fingerprints`."""
    if not (reports := compare(mesh, [*fingerprints, (what, str(flag))])):
        return flag
    check_reports(reports, remedy, may_differ=what)
    return any(theirs[-1].value == "True" for theirs in reports)


def all_gather_json(mesh: Mesh, value: Any) -> list[Any]:
    """Each rank's JSON `value`, for every rank of the job. Equal values are one object."""
    ours = [Fingerprint(_VALUE, json.dumps(value))]
    reports = compare(mesh, ours) or [ours] * mesh.world.size
    if len(stating(reports, _VALUE)) < len(reports):
        check_reports(reports, may_differ=_VALUE)
    texts = [theirs[0].value for theirs in reports]
    values = {text: json.loads(text) for text in set(texts)}
    return [values[text] for text in texts]


def announce_end(mesh: Mesh) -> None:
    """Waits for all ranks to finish, however long they take, and tells any that is waiting in a
    collective that this one will never come. A mesh that has lost a rank is left as it is."""
    net = connections(mesh)
    patience, net.timeout = net.timeout, timedelta(days=365)
    try:
        with contextlib.suppress(PeerLostError):
            while compare(mesh, [(_ENDED, "")]):
                pass
    finally:
        net.timeout = patience


def progress(mesh: Mesh) -> Fingerprint:
    """To state before data moves. Ranks that were interrupted at different points would otherwise
    pair off the wrong messages."""
    key = "the count of collectives begun (if a step was interrupted, restart the job)"
    return Fingerprint(key, str(connections(mesh).collectives_started))


def tick(mesh: Mesh) -> None:
    """Advances `World.clock`, since a step is being taken. Call it just after the ranks agree."""
    mesh.world.clock = connections(mesh).votes


def compare(
    mesh: Mesh, fingerprints: Iterable[FingerprintLike], known_digest: bytes | None = None
) -> Reports:
    """Each rank's fingerprints, or an empty list if all have the same.

    A `known_digest` saves reading them. It must be equal on two ranks only if they are.

    Another rank may need something of this one before it can come to the same point. If the mesh
    has a `server`, that is shown each mismatch, and if it could help, the round is repeated.
    """
    if mesh.world.abstract:
        raise FshardError(
            f"{mesh.world.full_mesh} has no processes: it is abstract, or came from another "
            "process. Use jit(f).plan(...) to plan on it, and make_mesh or launch to run."
        )
    if mesh.world.size == 1:
        return []
    net = connections(mesh)
    vote = known_digest or digest(fingerprints := list(fingerprints))
    while reports := ConsistencyCheck(net, fingerprints, vote).result():
        if net.server is None or peer_failure(reports) or not net.server.serve(mesh, reports):
            break
        fingerprints = reports[net.rank]  # Ours may have been an iterator.
    return reports


def check_reports(
    reports: Reports, remedy: str = SAME_CALLS, *, may_differ: str | None = None
) -> None:
    """Raises if a rank has failed, or if ranks differ in anything but the value of `may_differ`."""
    error: FshardError
    if failure := peer_failure(reports):
        error = PeerError(failure)
    elif difference := _difference(reports, may_differ, remedy):
        error = FshardError(difference)
    else:
        return
    mark_broadcast(error)
    raise error


def stating(reports: Reports, key: str) -> dict[int, Fingerprint]:
    """By rank, each first fingerprint that has `key`."""
    return {rank: found[0] for rank, found in enumerate(reports) if found and found[0].key == key}


def peer_failure(reports: Reports) -> str | None:
    """What to tell the user, if some rank has failed or ended."""
    if failed := stating(reports, FAILED):
        # The rank that had started the fewest collectives failed first. Others may have followed.
        first = min(failed, key=lambda rank: failed[rank].group)
        return f"Rank {first} failed: {failed[first].value}"
    if cut_off := stating(reports, CUT_OFF):
        return cut_off[min(cut_off)].value
    if ended := stating(reports, _ENDED):
        return (
            f"Rank {min(ended)} has returned from its function, so it will not arrive at this "
            "collective before any timeout. Make the same calls on every rank."
        )
    return None


def _difference(reports: Reports, may_differ: str | None, remedy: str) -> str | None:
    def shown(x: Fingerprint | None) -> str:
        if x is None:
            return "nothing more"
        return x.key if x.key == may_differ else f"{x.key} ({x.value})"

    for row in itertools.zip_longest(*reports):
        firsts: dict[int, int] = {}
        for rank, theirs in enumerate(row):
            if theirs is None or row[0] is None or theirs.key != row[0].key:
                if theirs != row[0]:
                    found = f"Rank 0 has {shown(row[0])} where rank {rank} has {shown(theirs)}."
                    return f"{found} {remedy}"
                continue
            first = firsts.setdefault(theirs.group, rank)
            if theirs != row[first] and theirs.key != may_differ:
                what, ours = theirs.key[0].upper() + theirs.key[1:], row[first].value
                found = f"{what} is {ours} on rank {first} but {theirs.value} on rank {rank}."
                return f"{found} {theirs.remedy or remedy}"
    return None
