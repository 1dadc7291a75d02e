"""The Agreement law: ranks compare what they are about to do, before any data moves.

All ranks of the job take part, even for a collective on a submesh, so two ranks that picked
different submeshes raise instead of waiting for each other.

In a lazy call, a rank may instead make a request. Whatever the others came to agree on, they first
serve it. So no rank can wait here for one that is waiting for a weight.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from fshard.core.comm_op import Fingerprint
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
_ENDED, _REQUEST, _VALUE = "ended", "request", "a value"


def agree(
    mesh: Mesh, fingerprints: Iterable[Fingerprint], remedy: str, *, known: bytes | None = None
) -> None:
    """Raises on every rank, naming the first difference, unless all state the same `fingerprints`.

    `known` stands in for their digest: it must be equal on two ranks only if the fingerprints are.
    """
    reports = compare(mesh, fingerprints, known)
    if reports is not None:
        check_reports(reports, remedy)


def meet(mesh: Mesh, what: str) -> None:
    """`agree`, which waits for ranks that still have a step's failure to report."""
    while reports := compare(mesh, [("the next step", what)], None):
        if not any(claims and claims[0][0] in (FAILED, CUT_OFF) for claims in reports):
            return check_reports(reports)


def check_reports(reports: list[Any], remedy: str = SAME_CALLS) -> None:
    difference = None if (failure := _failure(reports)) else _difference(reports)
    if failure or difference:
        error = PeerError(failure) if failure else FshardError(f"{difference} {remedy}")
        mark_broadcast(error)
        raise error


def tick(mesh: Mesh) -> None:
    """Notes that a step has been taken. Call it just after the ranks agree."""
    mesh.world.clock = connections(mesh).votes


def add_server(mesh: Mesh, server: Any) -> int:
    """A number by which to `request` of `server`, while it lives. Call it just after agreeing."""
    net = connections(mesh)
    net.servers[number := next(net.server_ids)] = server
    return number


def request(mesh: Mesh, server: int, wish: Any) -> None:
    """Has every rank call `serve` on its own `server`, with the JSON wishes of all that ask now."""
    text = json.dumps([server, wish, connections(mesh).collectives_started])
    reports = compare(mesh, [(_REQUEST, text)], None)
    if reports is None:
        _serve(mesh, [json.loads(text)])
    else:
        check_reports(reports)


def _serve(mesh: Mesh, requests: Sequence[Any]) -> None:
    net = connections(mesh)
    begun = net.collectives_started
    numbers = list(dict.fromkeys(number for number, *_ in requests))
    try:
        while numbers:
            number = numbers.pop(0)
            net.servers[number].serve(wish for whose, wish, _ in requests if whose == number)
    finally:
        if numbers:
            net.lose_step()
        if net.in_step:
            net.collectives_started = (
                begun  # Ranks that are waiting to agree have stated the count already.
            )


def announce_end(mesh: Mesh) -> None:
    """Waits for all ranks to finish, however long they take, and tells any that is waiting in a
    collective that this one will never come. A mesh that has lost a rank is left as it is."""
    net = connections(mesh)
    patience, net.timeout = net.timeout, timedelta(days=365)
    try:
        with contextlib.suppress(PeerLostError):
            while compare(mesh, [(_ENDED, "")], None) is not None:
                pass
    finally:
        net.timeout = patience


def all_gather_json(mesh: Mesh, value: Any) -> list[Any]:
    """Each rank's JSON `value`, for every rank of the job."""
    text = json.dumps(value)
    reports = compare(mesh, [(_VALUE, text)], None) or [[(_VALUE, text)]] * mesh.world.size
    if any(not claims or claims[0][0] != _VALUE for claims in reports):
        check_reports([[(_VALUE, "") if c[0] == _VALUE else c for c in some] for some in reports])
    values = {text: json.loads(text) for text in {claims[0][1] for claims in reports}}
    return [values[claims[0][1]] for claims in reports]


def on_any_rank(
    mesh: Mesh, what: str, flag: bool, claims: Iterable[Fingerprint] = (), remedy: str = SAME_CALLS
) -> bool:
    """Whether `flag` is set on some rank. While all hold the same, this costs one agreement.

    That agreement covers `claims` too.
    """
    reports = compare(mesh, [*claims, (what, str(flag))], None)
    if reports is None:
        return flag
    check_reports([[(what, "asked") if f[0] == what else f for f in x] for x in reports], remedy)
    return any([what, "True"] in fingerprints for fingerprints in reports)


def compare(mesh: Mesh, claims: Iterable[Fingerprint], known: bytes | None) -> Reports:
    """Each rank's claims, or `None` if all have the same."""
    if mesh.world.abstract:
        raise FshardError(
            f"{mesh.world.full_mesh} has no processes: it is abstract, or came from another "
            "process. Use jit(f).plan(...) to plan on it, and make_mesh or launch to run."
        )
    if mesh.world.size == 1:
        return None
    net = connections(mesh)
    vote = known or digest(claims := list(claims))
    while reports := ConsistencyCheck(net, claims, vote).result():
        claims = reports[net.rank]
        asked = dict.fromkeys(found[0][1] for found in reports if _is_request(found))
        if not asked or _failure(reports):
            return reports
        requests = list(map(json.loads, asked))
        states = [
            (f"lazy call {number}", "running" if number in net.servers else "over")
            for number, *_ in requests
        ]
        agree(mesh, [progress(mesh), *states], "Run backward on every rank, or on none.")
        _serve(mesh, requests)
        if _is_request(claims):
            return []
    return None


def _is_request(claims: Sequence[Any]) -> bool:
    return bool(claims) and claims[0][0] == _REQUEST


def progress(mesh: Mesh) -> Fingerprint:
    """Ranks that were interrupted at different points would pair off the wrong messages."""
    subject = "the count of collectives begun (if a step was interrupted, restart the job)"
    return subject, str(connections(mesh).collectives_started)


def _failure(reports: list[Any]) -> str | None:
    firsts = [(claims[0], rank) for rank, claims in enumerate(reports) if claims]
    # The rank that had begun the fewest collectives failed first. The others may have followed.
    if failed := [(claim[2], rank, claim[1]) for claim, rank in firsts if claim[0] == FAILED]:
        return "Rank {1} failed: {2}".format(*min(failed))
    if cut_off := [claim[1] for claim, _ in firsts if claim[0] == CUT_OFF]:
        return str(cut_off[0])
    for rank, fingerprints in enumerate(reports):
        if fingerprints and fingerprints[0][0] == _ENDED:
            return (
                f"Rank {rank} has returned from its function, so it will not arrive at this "
                "collective before any timeout. Make the same calls on every rank."
            )
    return None


def _difference(reports: list[Any]) -> str | None:
    for row in itertools.zip_longest(*reports):
        firsts: dict[object, int] = {}
        for rank, theirs in enumerate(row):
            if not (row[0] and theirs and row[0][0] == theirs[0]) and row[0] != theirs:
                a, b = (f"{f[0]} ({f[1]})" if f else "nothing more" for f in (row[0], theirs))
                return f"Rank 0 has {a} where rank {rank} has {b}."
            first = firsts.setdefault(theirs and tuple(theirs[2:]), rank)
            if theirs != row[first]:
                what, ours = theirs[0][0].upper() + theirs[0][1:], row[first][1]
                return f"{what} is {ours} on rank {first} but {theirs[1]} on rank {rank}."
    return None
