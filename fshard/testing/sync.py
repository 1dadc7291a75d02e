"""Keeping the ranks, and the sides, in step: failures, messages and random draws."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import SAME_CALLS, agree, all_gather_json
from fshard.distributed.agreement.failure import all_or_none
from fshard.distributed.connections import connections
from fshard.distributed.groups import process_group
from fshard.distributed.transport import in_process
from fshard.utils.errors import FshardError, PeerLostError

R = TypeVar("R")

_OVER = "the end of its work"


class RunnerError(FshardError):
    """Some rank raised in `attempt`. Every rank gets this, with the same text."""


def attempt(mesh: Mesh, work: Callable[[], R]) -> R:
    """`work()`, which may communicate so long as it calls `agree` before each collective."""
    failure = None
    try:
        result = work()
    except PeerLostError:
        raise
    except Exception as error:
        failure = error
    # Each round stops the ranks that are still at a collective, until all have come here.
    while not _all_over(mesh):
        pass
    texts = all_gather_json(mesh, failure and f"{type(failure).__name__}: {failure}".strip())
    failed = [(_OVER in text, rank, text) for rank, text in enumerate(texts) if text]
    if failed:
        _, rank, text = min(failed)  # A cause, ahead of the ranks that it stopped.
        raise RunnerError(f"on rank {rank}, {text}") from failure
    return result


def _all_over(mesh: Mesh) -> bool:
    try:
        agree(mesh, [(_OVER, "no further collective")], SAME_CALLS)
    except PeerLostError:
        raise
    except FshardError:
        return False
    return True


def from_each_rank(mesh: Mesh, what: str, value: R) -> list[R]:
    """Every rank's `value`, which is pickled."""
    with all_or_none(mesh, f"sharing {what}"):
        data = pickle.dumps(value)
    found: list[Any] = [data] * mesh.size
    if mesh.size > 1 and connections(mesh).port is not None:
        found = in_process.share(mesh.world.full_mesh, data)()
    elif mesh.size > 1:
        dist.all_gather_object(found, data, group=process_group(mesh.world.full_mesh, "cpu"))
    return list(map(pickle.loads, found))


@contextlib.contextmanager
def seeded_globally(mesh: Mesh, seed: int, rank: int = 0) -> Iterator[Callable[[], bool]]:
    """Seeds the global generators, then restores them. Yields a test of whether any has drawn.

    Torch's differs by `rank`. Python's and NumPy's do not, since they tend to choose layers.
    """
    gpus = [mesh.device] if mesh.device.type == "cuda" else []

    def states() -> bytes:
        tensors = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
        others = random.getstate(), np.random.get_state()
        return pickle.dumps(([x.numpy().tobytes() for x in tensors], others))

    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed * mesh.size + rank)
            if gpus:
                torch.cuda.manual_seed(seed * mesh.size + rank)
            before = states()
            yield lambda: states() != before
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
