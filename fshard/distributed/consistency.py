"""The Agreement law: ranks compare what they are about to do, before any data moves.

All ranks of the job take part, even for a collective on a submesh, so two ranks that picked
different submeshes raise instead of waiting for each other.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from fshard.core.mesh import Job, Mesh
from fshard.distributed import control_plane
from fshard.utils.errors import FshardError, PeerError

Fact = tuple[str, str] | tuple[str, str, int]
"""A subject, and what this rank holds true of it. With a third member, which tells the lines of a
submesh apart, only ranks on one line need hold the same."""

SAME_CALLS = "Make the same calls on every rank."
_FAILED, _ENDED = "failed", "ended"


def digest(facts: Sequence[Fact]) -> bytes:
    return hashlib.blake2b(repr([fact[:2] for fact in facts]).encode(), digest_size=16).digest()


def agree(mesh: Mesh, facts: Iterable[Fact], remedy: str, *, known: bytes | None = None) -> None:
    """Raises on every rank, naming the first difference, unless all state the same `facts`.

    `known` stands in for their digest: it must be equal on two ranks only if the facts are.
    """
    reports = _compare(mesh.job, facts, known)
    if reports is not None:
        _refuse(reports, remedy)


def _refuse(reports: list[Any], remedy: str = SAME_CALLS) -> None:
    if failure := _failure(reports):
        raise FshardError(failure)
    if difference := _difference(reports):
        raise FshardError(f"{difference} {remedy}")


def report_failure(mesh: Mesh, error: BaseException) -> None:
    """Takes the place of `agree` on a rank that has failed, so that the others raise its error."""
    text = str(error) if isinstance(error, FshardError) else f"{type(error).__name__}: {error}"
    if not isinstance(error, PeerError) and not mesh.job.abstract:
        _compare(mesh.job, [(_FAILED, text)], None)


@contextlib.contextmanager
def together(mesh: Mesh, what: str) -> Iterator[None]:
    """A block of local work that raises on every rank if it raises on any."""
    try:
        yield
    except Exception as error:
        report_failure(mesh, error)
        raise
    agree(mesh, [("the next step", what)], SAME_CALLS)


def announce_end(mesh: Mesh) -> None:
    """Waits for all ranks to finish, however long they take, and tells any that is waiting in a
    collective that this one will never come. A mesh that has lost a rank is left as it is."""
    job = mesh.job
    patience, job.timeout = job.timeout, timedelta(days=365)
    try:
        with contextlib.suppress(PeerError):
            while _compare(job, [(_ENDED, "")], None) is not None:
                pass
    finally:
        job.timeout = patience


def share(mesh: Mesh, value: Any) -> list[Any]:
    """Each rank's JSON `value`, for every rank of the job. Call it just after they agree."""
    return control_plane.share(mesh.job, value)


def on_any_rank(mesh: Mesh, what: str, flag: bool) -> bool:
    """Whether `flag` is set on some rank. While all hold the same, this costs one agreement."""
    reports = _compare(mesh.job, [(what, str(flag))], None)
    if reports is None:
        return flag
    _refuse([[(what, "asked") if f[0] == what else f for f in facts] for facts in reports])
    return [[what, "True"]] in reports


def _compare(job: Job, facts: Iterable[Fact], known: bytes | None) -> list[Any] | None:
    if job.abstract:
        raise FshardError(
            f"{job.whole} has no processes: it is abstract, or came from another process. "
            "Use jit(f).plan(...) to plan on it, and make_mesh or launch to run."
        )
    if job.size == 1:
        return None
    mine = known or digest(facts := list(facts))
    return None if control_plane.unanimous(job, mine) else control_plane.share(job, list(facts))


def _failure(reports: list[Any]) -> str | None:
    for rank, facts in enumerate(reports):
        if facts and facts[0][0] == _FAILED:
            return f"Rank {rank} failed: {facts[0][1]}"
    for rank, facts in enumerate(reports):
        if facts and facts[0][0] == _ENDED:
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
                here, there = (
                    f"{f[0]} ({f[1]})" if f else "nothing more" for f in (row[0], theirs)
                )
                return f"Rank 0 has {here} where rank {rank} has {there}."
            first = firsts.setdefault(theirs and tuple(theirs[2:]), rank)
            if theirs != row[first]:
                subject = theirs[0][0].upper() + theirs[0][1:]
                return (
                    f"{subject} is {row[first][1]} on rank {first} but {theirs[1]} on rank {rank}."
                )
    return None
