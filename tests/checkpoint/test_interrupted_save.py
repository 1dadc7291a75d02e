"""An interrupt between the call of a background save and the start of its thread."""

import contextlib
import itertools
import threading
from unittest import mock

import torch

import fshard
from fshard.distributed.worker import Job

from support.pool import PATIENCE, on_both, slow


def interrupting(wait, struck):
    """Interrupts the main thread at the end of its `wait`-th wait for the other ranks."""
    waits, result = itertools.count(), Job.result

    def interrupted(job):
        value = result(job)
        if threading.current_thread() is threading.main_thread() and next(waits) == wait:
            struck.append(wait)
            raise KeyboardInterrupt
        return value

    return mock.patch.object(Job, "result", interrupted)


@on_both(2, slow("sockets 3"))
def test_every_rank_writes_or_none_does_and_the_next_save_works(mesh, tmp_path):
    for wait in itertools.count():
        fresh, struck = fshard.make_mesh(device=mesh.device, timeout=PATIENCE / 4), []
        state = fshard.shard(torch.full((5, 2), float(wait)), fresh)
        with (
            contextlib.suppress(KeyboardInterrupt, fshard.PeerError),
            interrupting(wait if mesh.rank == 1 else None, struck),
        ):
            fshard.save(tmp_path / "first", state, background=True)
        fshard.save(tmp_path / "second", state)
        assert fshard.gather(fshard.load(tmp_path / "second", state)).unique().tolist() == [wait]
        if not fshard.psum(len(struck), fresh):
            break
    assert wait >= 3
