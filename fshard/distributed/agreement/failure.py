"""The failure protocol: an error on one rank is raised on all, and the mesh stays usable.

A rank that raises in mid-step never sends what its peers are waiting for. It must first free them,
and then report its error in a round of agreement, where they raise it too, as a `PeerError`.

    failed rank   running --error--> freeing its peers --> reporting --> raises its error
                                       gloo: hang up           |
                                       NCCL: drain with zeros  | one round
                                                               |
    gloo peer     running --a wait fails--> cut off -------> reporting --> raises PeerError
    NCCL peer     running --reaches its next agreement-----> comparing --> raises PeerError

    any rank      waiting --a peer has died, or is late----> lost: every later call raises

To hang up is to close the connections that carry data, so that every wait on them fails. Rounds
have links of their own, and the round that reports a hang-up makes the connections anew.

NCCL cannot be told to stop, and its hosts run ahead of their GPUs. So there the failed rank drains
with zeros: it still starts each collective that comes before the next agreement. An agreement comes
before any gradient is returned and before a plan's first write, so no such zero is ever kept.

Say rank 1 runs out of memory in layer 3 of 8. On gloo, rank 0's wait for the weights of layer 4
fails, it reports that it is cut off, and it learns why in that round. On NCCL, rank 0 goes through
all of backward, and learns of the failure just before it would update a weight.

The catch is a rank that fails within the very launch of an NCCL collective, or again as it drains.
It cannot know what its peers have had, so it is out of step, and every later collective is refused.
"""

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
    """For a rank that failed while its peers were bound for a round, and so need no freeing."""
    if (
        _has_peers(mesh)
        and not isinstance(error, PeerLostError)
        and not rounds.already_broadcast(error)
    ):
        rounds.report(connections(mesh), error)
    rounds.mark_broadcast(error)


@contextlib.contextmanager
def reporting_failure(mesh: Mesh) -> Iterator[None]:
    """A block of local work that a round follows. If it fails, the error is stated in that one."""
    try:
        yield
    except BaseException as error:
        report_failure(mesh, error)
        raise


@contextlib.contextmanager
def all_or_none(mesh: Mesh, what: str) -> Iterator[None]:
    """A block of local work that raises on every rank if it raises on any."""
    with reporting_failure(mesh):
        yield
    agree(mesh, [("the next step", what)], SAME_CALLS)


def spread(mesh: Mesh, error: BaseException) -> None:
    """Frees the peers that may be waiting for this rank's data, and reports `error` to them.

    If `error` is only a lost connection, this raises its cause in its place.
    """
    if not _has_peers(mesh):
        return
    net = connections(mesh)
    if isinstance(error, PeerLostError) and (net.lost is not None or error.late):
        # The mesh is lost. Our neighbours hear whom to blame when they next wait for us.
        control_plane.give_up(net, error.peer, late=error.late)
        groups.hang_up(net)
    elif rounds.already_broadcast(error):
        rounds.mark_broadcast(error)
    elif not isinstance(error, PeerLostError):
        with contextlib.suppress(PeerLostError):  # Our own error says more.
            rounds.report(net, error, hang_up=True)
    else:  # A peer has hung up, and will say why in this round.
        try:
            check_reports(rounds.report(net, error, hang_up=True, cut_off=True))
        except Exception as cause:
            raise cause from None


@contextlib.contextmanager
def spreading(mesh: Mesh | None) -> Iterator[None]:
    """A block whose failure is `spread`, unless it is being recorded: `jit` then reports it."""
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
