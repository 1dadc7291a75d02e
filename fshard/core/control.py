"""Small messages from every rank of a job to every other.

They go point to point, which is what lets an error name the rank that did not answer.
"""

import contextlib
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core import private
from fshard.core.errors import PeerError
from fshard.core.mesh import Job
from fshard.core.tickets import Tickets, Topic

_Answers = Callable[[], list[bytes]]
"""Waits for each rank's message. If it is interrupted, it may be called again."""


def unanimous(job: Job, digest: bytes) -> bool:
    """Whether all ranks hold the same `digest`, going by its first 64 bits.

    The others count a vote even if an interrupt kept us from it, so that one is counted first. If
    it failed, they are waiting to `share`.
    """
    mine = digest[:8]
    votes = set() if job.uncounted is None else set(job.uncounted())
    if len(votes) <= 1 and mine not in votes:
        if job.neighbours is None:
            job.uncounted = _by_socket(job, mine, [len(mine)] * job.size)
        else:
            job.uncounted = _by_pipe(job, mine, job.neighbours.tickets)
        votes = set(job.uncounted())
    job.uncounted = None
    return len(votes) == 1


def share(job: Job, value: Any) -> list[Any]:
    """Each rank's JSON `value`."""
    text = json.dumps(value).encode()
    sizes = map(int.from_bytes, _by_socket(job, len(text).to_bytes(8), [8] * job.size)())
    return list(map(json.loads, _by_socket(job, text, list(sizes))()))


@contextlib.contextmanager
def answering(job: Job, peer: int | None) -> Iterator[None]:
    """Turns a backend's failure to reach `peer` into an error that names it."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        who = "Another rank" if peer is None else f"Rank {peer}"
        if "timed out" in str(error).lower() or "timeout" in str(error).lower():
            raise PeerError(
                f"{who} did not arrive within the timeout of {job.timeout.total_seconds():g} "
                f"seconds (rank {job.rank} was waiting). Make the same calls on every rank, or "
                "pass make_mesh a longer timeout. This mesh can no longer be used."
            ) from error
        raise PeerError(
            f"{who} has ended or lost its connection (rank {job.rank} was waiting). "
            "Look at its output for the cause, then restart the job."
        ) from error


def _by_socket(job: Job, mine: bytes, sizes: Sequence[int]) -> _Answers:
    def wrap(data: bytearray) -> list[Tensor]:
        return [torch.frombuffer(data, dtype=torch.uint8)]

    boxes = [bytearray(mine if rank == job.rank else size) for rank, size in enumerate(sizes)]
    receives, sends = [], []
    with private.no_transforms():
        for peer in range(job.size):
            if peer != job.rank:
                with answering(job, peer):
                    receives.append((peer, job.control.recv(wrap(boxes[peer]), peer, 0)))
                    sends.append((peer, job.control.send(wrap(boxes[job.rank]), peer, 0)))
    works = deque(receives + sends)

    def answers() -> list[bytes]:
        while works:
            with answering(job, works[0][0]):
                # An interrupt is raised only once gloo's wait is over.
                works.popleft()[1].wait(job.timeout)
        return list(map(bytes, boxes))

    return answers


def _by_pipe(job: Job, mine: bytes, tickets: Tickets) -> _Answers:
    number, found, turns = int.from_bytes(mine, signed=True), {job.rank: mine}, {}
    for peer in range(job.size):
        if peer != job.rank:
            with answering(job, peer):
                turns[peer] = tickets.trade(peer, Topic.DIGEST, number, job.timeout.total_seconds())

    def answers() -> list[bytes]:
        for peer in sorted(turns.keys() - found.keys()):
            with answering(job, peer):
                theirs = tickets.take(peer, turns[peer], job.timeout.total_seconds())
                found[peer] = theirs.to_bytes(len(mine), signed=True)
        return [found[rank] for rank in range(job.size)]

    return answers
