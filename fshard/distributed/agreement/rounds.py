"""One round of comparison among all ranks: a vote, and if they differ, everyone's claims.

Rounds run in order on a worker thread. One that an interrupt abandons is still played out, since
the other ranks are in it.
"""

import contextlib
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from fshard.core.comm_op import Fingerprint
from fshard.distributed import groups
from fshard.distributed.agreement import control_plane
from fshard.distributed.connections import Connections
from fshard.utils.errors import FshardError

Reports = list[Any] | None
"""Each rank's claims, or `None` if all are the same."""

FAILED, CUT_OFF = "failed", "cut off"
"""The subjects of a failure's claim, and of the claim of a rank that only lost its connections."""
_HUNG_UP = "hung up", ""
_TOLD = "_fshard_on_all_ranks"
_round_ids, _last_round = itertools.count(1), ContextVar("fshard.last_round", default=0)
_RETRY_SECONDS = 1
_INTERRUPT_SECONDS = 0.5


def digest(fingerprints: Sequence[Fingerprint]) -> bytes:
    return hashlib.blake2b(
        repr([fingerprint[:2] for fingerprint in fingerprints]).encode(), digest_size=16
    ).digest()


def mark_broadcast(error: BaseException) -> None:
    setattr(error, _TOLD, _last_round.get())


def already_broadcast(error: BaseException) -> bool:
    """Whether every rank has raised `error` or its cause, or has been told, since the last round.

    One that is raised again later is a new failure.
    """
    return _last_round.get() in (getattr(x, _TOLD, None) for x in (error, error.__cause__))


@contextlib.contextmanager
def exclusive(net: Connections) -> Iterator[None]:
    if not net.in_use.acquire(blocking=False):
        error = FshardError(
            "Two threads are using one mesh at once, and ranks would order their calls "
            "differently. Use save(..., background=True), or make a mesh for each thread."
        )
        mark_broadcast(error)
        raise error
    try:
        yield
    finally:
        net.in_use.release()


class ConsistencyCheck:
    """If the vote passes, the worker calls `then`: so every rank does, even an interrupted one."""

    def __init__(
        self,
        net: Connections,
        claims: Iterable[Fingerprint],
        vote: bytes,
        then: Callable[[], object] = lambda: None,
    ) -> None:
        self._net, self._claims, self.vote, self._then = net, claims, vote, then
        self._passed = self._abandoned = False
        self._next: ConsistencyCheck | None = None
        self._followed: threading.Event | None = None

    def run(self) -> Reports:
        """Runs on the worker."""
        net = self._net
        if not net.mismatch_details_pending:
            if self._passed or control_plane.unanimous(net, self.vote):
                self._passed = True
                self._then()
                return None
            net.mismatch_details_pending = True
        if self._abandoned:  # The next call may be what the others are waiting at, such as a save.
            return None
        net.mismatch_details_pending = False
        reports = control_plane.all_gather_json(net, list(self._claims))
        if any(list(_HUNG_UP) in claims for claims in reports):
            groups.reconnect(net)
        return reports

    def result(self) -> Reports:
        net = self._net
        with exclusive(net):
            _last_round.set(next(_round_ids))
            earlier, net.abandoned = net.abandoned, None
            if earlier is not None:
                earlier._next = self
                earlier._followed.set()
            try:
                return net.rounds.submit(self.run).result()
            except Exception:
                raise
            except BaseException as interrupt:
                self._abandon(interrupt)
                raise

    def _abandon(self, interrupt: BaseException) -> None:
        """If the vote passes, the others go ahead. Unless the call is made again, they are told."""

        def follow_up() -> None:
            if not self._passed:
                return
            if followed.wait(_RETRY_SECONDS) and self._next and self._next.vote == self.vote:
                self._next._passed = True
            else:
                _tell(self._net, claim, hang_up=True)

        claim, followed = _claim(self._net, interrupt), threading.Event()
        self._abandoned, self._followed, self._net.abandoned = True, followed, self
        self._net.rounds.submit(follow_up)
        mark_broadcast(interrupt)


def report(
    net: Connections, error: BaseException, *, hang_up: bool = False, cut_off: bool = False
) -> Reports:
    """Takes this rank's place in the others' next round. An interrupt hardly waits for them.

    With `hang_up`, ranks that are waiting for data from this one fail at once, and so come to it.
    """
    claim = (CUT_OFF, str(error), 0) if cut_off else _claim(net, error)
    mark_broadcast(error)
    job = net.rounds.submit(lambda: _tell(net, claim, hang_up=hang_up))
    if isinstance(error, Exception):
        return job.result()
    job.join(_INTERRUPT_SECONDS)
    return None


def _claim(net: Connections, error: BaseException) -> Fingerprint:
    kind = "" if isinstance(error, FshardError) else f"{type(error).__name__}: "
    return FAILED, f"{kind}{error}".removesuffix(": "), net.collectives_started


def _tell(net: Connections, claim: Fingerprint, *, hang_up: bool) -> Reports:
    hung_up = hang_up and groups.hang_up(net)
    claims = [claim, _HUNG_UP] if hung_up else [claim]
    reports = ConsistencyCheck(net, claims, digest(claims)).run()
    if hung_up and reports is None:
        groups.reconnect(net)
    return reports
