"""How the ranks of `fshard train` decide things together.

Much of a run is local work, such as reading a file, which may fail on one rank alone. If the others
went on, they would wait for it in their next collective, and could not say why. So such work is
done under `all_or_none`, which ends with a collective that spreads the failure.

Numbers travel by `fshard.pmax`, which keeps to --timeout and names a rank that has died. Python
objects travel by `torch.distributed`, which does neither. So `gather` and `broadcast` are called
only just after the ranks have met, when none can be late.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import fshard
from fshard import FshardError, Mesh, PeerError

T = TypeVar("T")


def maximum(mesh: Mesh, *numbers: float) -> list[float]:
    """The largest of each number over all ranks. Of a flag, that is whether any rank has it set."""
    return fshard.pmax(torch.tensor(numbers, dtype=torch.float64), mesh).tolist()


def gather(mesh: Mesh, value: T) -> list[T]:
    """Each rank's `value`."""
    values = [value] * mesh.size
    if mesh.size > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast(mesh: Mesh, value: Any) -> Any:
    """Rank 0's `value`."""
    holder = [value]
    if mesh.size > 1:
        dist.broadcast_object_list(holder, 0)
    return holder[0]


@contextlib.contextmanager
def all_or_none(mesh: Mesh) -> Iterator[None]:
    """A block with no collectives, which raises on every rank if it raises on any."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(PeerError):  # This rank's own error says more.
            _first_failure(mesh, str(error) if isinstance(error, FshardError) else repr(error))
        raise
    if failure := _first_failure(mesh, None):
        raise PeerError(failure)


def _first_failure(mesh: Mesh, own: str | None) -> str | None:
    if not any(maximum(mesh, own is not None)):
        return None
    failures = enumerate(gather(mesh, own))
    return next(f"Rank {rank} failed: {text}" for rank, text in failures if text is not None)


def check_same(mesh: Mesh, values: Mapping[str, object], remedy: str) -> None:
    """Raises on every rank unless all have the same `values`, which are named for the message."""
    first, *others = gather(mesh, {name: str(value) for name, value in values.items()})
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise FshardError(
                    f"{name} is {value} on rank 0 but {theirs.get(name)} on rank {rank}. {remedy}"
                )
