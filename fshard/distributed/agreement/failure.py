"""A failure on one rank is an event of the whole job."""

import contextlib
from collections.abc import Iterable, Iterator

from fshard.core.context import recorder
from fshard.core.mesh import Mesh
from fshard.distributed import groups
from fshard.distributed.agreement import control_plane, rounds
from fshard.distributed.agreement.consistency import SAME_CALLS, agree, check_reports
from fshard.distributed.connections import connections
from fshard.utils.errors import PeerLostError


def report_failure(mesh: Mesh, error: BaseException) -> None:
    """Takes the place of `agree` on a rank that has failed, so that the others raise its error."""
    if (
        _has_peers(mesh)
        and not isinstance(error, PeerLostError)
        and not rounds.already_broadcast(error)
    ):
        rounds.report(connections(mesh), error)
    rounds.mark_broadcast(error)


@contextlib.contextmanager
def all_or_none(mesh: Mesh, what: str) -> Iterator[None]:
    """A block of local work that raises on every rank if it raises on any."""
    try:
        yield
    except BaseException as error:
        report_failure(mesh, error)
        raise
    agree(mesh, [("the next step", what)], SAME_CALLS)


def spread(mesh: Mesh, error: BaseException) -> None:
    """Has the other ranks raise `error` too, even if they are waiting for this one's data.

    If `error` is only a lost connection, this raises its cause in its place.
    """
    if not _has_peers(mesh):
        return
    net = connections(mesh)
    if isinstance(error, PeerLostError) and (net.lost is not None or error.late):
        control_plane.give_up(net, error.peer, late=error.late)
        groups.hang_up(net)
    elif rounds.already_broadcast(error):
        rounds.mark_broadcast(error)
    elif not isinstance(error, PeerLostError):
        with contextlib.suppress(PeerLostError):  # Our own error says more.
            rounds.report(net, error, hang_up=True)
    else:
        try:
            check_reports(rounds.report(net, error, hang_up=True, cut_off=True) or [])
        except Exception as cause:
            raise cause from None


@contextlib.contextmanager
def spreading(mesh: Mesh | None) -> Iterator[None]:
    """A block after which the others would wait for this rank. A recording reports for itself."""
    try:
        yield
    except BaseException as error:
        if mesh is not None and recorder.get() is None:
            spread(mesh, error)
        raise


@contextlib.contextmanager
def job_wide(meshes: Iterable[Mesh]) -> Iterator[None]:
    """A block with collectives, which no other thread may enter. Its failure is `spread`."""
    if not (meshes := list(filter(_has_peers, meshes))):
        yield
        return
    first, *others = meshes
    with rounds.exclusive(connections(first)):
        try:
            yield
        except BaseException as error:
            # Only the first mesh has a round in which to reconnect.
            for mesh in () if rounds.already_broadcast(error) else others:
                groups.hang_up(connections(mesh))
            spread(first, error)
            raise


def _has_peers(mesh: Mesh) -> bool:
    return mesh.world.size > 1 and not mesh.world.abstract
