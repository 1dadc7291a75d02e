"""One round of comparison among all ranks: a vote on a digest and then, only if the digests
differ, an exchange of everyone's fingerprints.

Rounds run in order on a worker thread. One that an interrupt abandons is still played out, since
the other ranks are in it.
"""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from fshard.core.comm_op import Fingerprint, FingerprintLike
from fshard.distributed import groups
from fshard.distributed.agreement import control_plane
from fshard.distributed.connections import Connections
from fshard.distributed.worker import Job
from fshard.utils.errors import FshardError

Reports = list[list[Fingerprint]]
"""Each rank's fingerprints, or an empty list if all have the same."""

FAILED, CUT_OFF = "failed", "cut off"
"""The keys that a rank states if it has failed, and if it has only lost its connections."""
_HUNG_UP = Fingerprint("hung up", "")

_BROADCAST_IN = "_fshard_on_all_ranks"
"""An attribute of an error: the id of the last round before all ranks came to know of it."""
_round_ids = itertools.count(1)
_last_round = ContextVar("fshard.last_round", default=0)
"""For each thread, since another thread's rounds must not make this one's error new again."""

_RETRY_SECONDS = 1
"""How long an interrupted rank has to make its call again, before the others are told."""
_INTERRUPT_SECONDS = 0.5
"""How long an interrupted rank waits for the others to hear of it."""


def digest(fingerprints: Sequence[FingerprintLike]) -> bytes:
    pairs = [fingerprint[:2] for fingerprint in fingerprints]
    return hashlib.blake2b(repr(pairs).encode(), digest_size=16).digest()


def mark_broadcast(error: BaseException) -> None:
    setattr(error, _BROADCAST_IN, _last_round.get())


def already_broadcast(error: BaseException) -> bool:
    """Whether every rank has raised `error` or its cause, or has been told, since the last round.

    An error passes several handlers on its way out, and only the first may report it, since the
    others come to just one round. One that is raised again after a later round is a new failure.
    """
    return _last_round.get() in (getattr(x, _BROADCAST_IN, None) for x in (error, error.__cause__))


@contextlib.contextmanager
def exclusive(net: Connections) -> Iterator[None]:
    """A block in which no other thread may use the mesh."""
    if net.port is not None:
        net.port.rank.check_may_wait()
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
    """One round. If the vote passes, the worker calls `then`, even on an interrupted rank."""

    def __init__(
        self,
        net: Connections,
        fingerprints: Iterable[FingerprintLike],
        vote: bytes,
        then: Callable[[], object] = lambda: None,
    ) -> None:
        self._net, self._fingerprints, self.vote, self._then = net, fingerprints, vote, then
        self._passed = self._abandoned = False
        self._next: ConsistencyCheck | None = None
        self._followed: Job[None] | None = None

    def result(self) -> Reports:
        """Has the worker `run` the round, and waits for it in a way that can be interrupted."""
        net = self._net
        with exclusive(net):
            _last_round.set(next(_round_ids))
            earlier, net.abandoned = net.abandoned, None
            if earlier is not None:
                earlier._next = self
                earlier._followed.run()
            try:
                return net.rounds.submit(self.run).result()
            except Exception:
                raise
            except BaseException as interrupt:
                self._abandon(interrupt)
                raise

    def run(self) -> Reports:
        net = self._net
        if not net.mismatch_details_pending:
            if self._passed or control_plane.unanimous(net, self.vote):
                self._passed = True
                self._then()
                return []
            net.mismatch_details_pending = True
        if self._abandoned:  # The next call may be what the others are waiting at, such as a save.
            return []
        net.mismatch_details_pending = False
        texts = control_plane.all_gather_text(net, json.dumps(list(self._fingerprints)))
        parsed = {text: [Fingerprint(*x) for x in json.loads(text)] for text in set(texts)}
        if any(_HUNG_UP in theirs for theirs in parsed.values()):
            groups.reconnect(net)
        return [parsed[text] for text in texts]

    def _abandon(self, interrupt: BaseException) -> None:
        """If the vote passes, the others go ahead. Unless the call is made again, they are told."""

        def follow_up() -> None:
            if not self._passed:
                return
            followed.join(_RETRY_SECONDS)
            if self._next and self._next.vote == self.vote:
                self._next._passed = True
            else:
                _broadcast(self._net, failure, hang_up=True)

        failure, followed = _failure(self._net, interrupt), Job(lambda: None)
        self._abandoned, self._followed, self._net.abandoned = True, followed, self
        self._net.rounds.submit(follow_up)
        mark_broadcast(interrupt)


def report(
    net: Connections, error: BaseException, *, hang_up: bool = False, cut_off: bool = False
) -> Reports:
    """States `error` in the other ranks' next round. An interrupt hardly waits for them.

    With `hang_up`, ranks that are waiting for data from this one fail at once, and so come to it.
    """
    failure = Fingerprint(CUT_OFF, str(error)) if cut_off else _failure(net, error)
    mark_broadcast(error)
    job = net.rounds.submit(lambda: _broadcast(net, failure, hang_up=hang_up))
    if isinstance(error, Exception):
        return job.result()
    job.join(_INTERRUPT_SECONDS)
    return []


def _failure(net: Connections, error: BaseException) -> Fingerprint:
    """Its group is how far this rank had come, which tells who failed first."""
    kind = "" if isinstance(error, FshardError) else f"{type(error).__name__}: "
    return Fingerprint(FAILED, f"{kind}{error}".removesuffix(": "), net.collectives_started)


def _broadcast(net: Connections, failure: Fingerprint, *, hang_up: bool) -> Reports:
    hung_up = hang_up and groups.hang_up(net)
    fingerprints = [failure, _HUNG_UP] if hung_up else [failure]
    reports = ConsistencyCheck(net, fingerprints, digest(fingerprints)).run()
    if hung_up and not reports:  # Every rank has failed alike.
        groups.reconnect(net)
    return reports
