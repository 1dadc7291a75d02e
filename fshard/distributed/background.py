"""Work that goes on beside training, one piece at a time."""

import atexit
import os
import threading
from collections.abc import Callable

from fshard.distributed.worker import Job


class Pending:
    """What `save` returns with `background=True`."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._job, self._process = Job(work), os.getpid()
        # Not a daemon, so that Python waits for it before it exits.
        thread = threading.Thread(target=self._job.run, name="fshard save", daemon=False)
        _unawaited.append(self)
        thread.start()

    def wait(self) -> None:
        """Returns when the work is done. If it failed on any rank, this raises on every rank."""
        self._job.join()
        if self in _unawaited:
            _unawaited.remove(self)
        self._job.result()


_unawaited: list[Pending] = []


def is_done(pending: Pending) -> bool:
    return pending._job.done


@atexit.register
def wait_for_all() -> None:
    """Raises any failure that nobody has waited for."""
    for pending in [x for x in _unawaited if x._process == os.getpid()]:
        pending.wait()
