"""Work that goes on beside training, one piece at a time."""

import atexit
import os
import threading
from collections.abc import Callable

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import check_reports
from fshard.distributed.agreement.rounds import ConsistencyCheck, digest
from fshard.distributed.connections import connections
from fshard.distributed.in_process.turns import current_rank
from fshard.distributed.job.make_mesh import side_mesh
from fshard.distributed.worker import Job


class Pending:
    """What `save` returns with `background=True`."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._job, self._process = Job(work), os.getpid()
        if (rank := current_rank()) is not None:
            rank.turns.start(rank, self._job.run, "save")
        else:  # Not a daemon, so that Python waits for it before it exits.
            threading.Thread(target=self._job.run, name="fshard save", daemon=False).start()
        _unawaited.append(self)

    def wait(self) -> None:
        """Returns when the work is done. If it failed on any rank, this raises on every rank."""
        self._job.join()
        if self in _unawaited:
            _unawaited.remove(self)
        self._job.result()


_unawaited: list[Pending] = []
"""Of any mesh, since the next save or load, and the end of the process, wait for them all."""


def start(mesh: Mesh, work: Callable[[Mesh], None]) -> Pending:
    """Starts `work` on every rank or on none, with a mesh of its own.

    Were an interrupt to keep one rank from starting, the others' threads would wait for it. So it
    is the thread of the round that starts it, as soon as the ranks have agreed to.
    """
    step, started = [("the next step", "starting in the background")], list[Pending]()

    def begin() -> None:
        side = side_mesh(mesh)
        started.append(Pending(lambda: work(side)))

    if mesh.world.size == 1:
        begin()
    else:
        check_reports(ConsistencyCheck(connections(mesh), step, digest(step), begin).result())
    return started[0]


@atexit.register
def wait_for_all() -> None:
    """Raises any failure that nobody has waited for."""
    ours = os.getpid(), current_rank()
    for pending in [x for x in _unawaited if (x._process, x._job.rank) == ours]:
        pending.wait()
