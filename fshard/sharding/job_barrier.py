"""The start of a call that all ranks of the job make together, outside any step, such as `save`."""

from collections.abc import Iterable
from typing import Any

from fshard.core.context import recorder
from fshard.core.mesh import Mesh
from fshard.distributed import background
from fshard.distributed.agreement.consistency import agree, meet, progress
from fshard.distributed.job.make_mesh import live_meshes, make_mesh
from fshard.sharding.autograd import is_transformed
from fshard.sharding.gather import is_sharded
from fshard.utils.errors import FshardError


def job_barrier(what: str, mesh: Mesh | None, named: Iterable[tuple[str, Any]] = ()) -> Mesh:
    """Waits until every rank has come to do `what`, and has finished any background save.

    Returns all ranks of the job: that of `mesh`, or else of the first `Sharded` among the `named`
    leaves, or else of the newest mesh.
    """
    if recorder.get() is not None or is_transformed():
        raise FshardError("Files cannot be used under jit, grad or vmap. Make this call outside.")
    if mesh is None:
        mesh = next((x.layout.mesh for _, x in named if is_sharded(x)), None)
    if mesh is None:
        mesh = next(iter(live_meshes()), None) or make_mesh(device="cpu")
    if not isinstance(mesh, Mesh):
        raise FshardError(f"Expected a mesh, not {mesh!r}. Make one with fshard.make_mesh().")
    background.wait_for_all()
    meet(mesh, what)
    if mesh.device.type != "cpu":  # A copy would wait for ever behind half a collective.
        agree(mesh, [progress(mesh)], "The last checkpoint is kept.")
    return mesh.world.full_mesh
