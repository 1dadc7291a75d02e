"""The mesh that --tensor-parallel and --expert-parallel ask for."""

import math

import fshard
from fshard import Mesh
from fshard.cli.train.config import Settings, flag
from fshard.utils import FshardError


def axes(settings: Settings) -> dict[str, int]:
    """Those in use, beside "shard". The tensor axis comes last, which keeps it within a host."""
    sizes = {"expert": settings.expert_parallel, "tensor": settings.tensor_parallel}
    return {name: size for name, size in sizes.items() if size > 1}


def arranged(mesh: Mesh, settings: Settings) -> Mesh:
    """The ranks of `mesh` on those axes. Every rank calls this."""
    if not (inner := axes(settings)):
        return mesh
    if mesh.size % (group := math.prod(inner.values())):
        flags = " with ".join(f"{flag(name)}-parallel {size}" for name, size in inner.items())
        raise FshardError(
            f"{flags} needs a multiple of {group} ranks, and there are {mesh.size}. "
            f"Start {group * math.ceil(mesh.size / group)}, or pass a size that divides them."
        )
    everything = {"shard": mesh.size // group} | inner
    return fshard.make_mesh(everything, device=mesh.device, timeout=settings.timeout)


def data_mesh(mesh: Mesh) -> Mesh:
    """The ranks that have rows of their own. Those along the tensor axis share theirs."""
    return mesh[tuple(name for name, _ in mesh.axes if name != "tensor")]


def check_batch(settings: Settings, mesh: Mesh) -> None:
    count = data_mesh(mesh).size
    takers = f"{count} ranks" if count == mesh.size else f"{count} tensor-parallel groups"
    if settings.batch < (least := count * settings.microbatches):
        raise FshardError(
            f"--batch {settings.batch} is for all ranks together, and {takers} with "
            f"--microbatches {settings.microbatches} need a row for each. "
            f"Pass --batch {least} or more."
        )
    if settings.expert_parallel > 1 and settings.batch % count:
        raise FshardError(
            f"With --expert-parallel, the {takers} need equal shares of --batch {settings.batch}. "
            f"Pass a multiple of {count}."
        )
