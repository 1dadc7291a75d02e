"""Fully sharded data-parallel training for PyTorch, in the style of JAX."""

from fshard import _pickle_compat, optim, testing, tree  # noqa: F401
from fshard.checkpoint.export import export
from fshard.checkpoint.load import load
from fshard.checkpoint.save import save
from fshard.core.mesh import Mesh, abstract_mesh
from fshard.distributed.job.launch import launch
from fshard.distributed.job.make_mesh import make_mesh
from fshard.interop.dtensor import from_dtensor, to_dtensor
from fshard.interop.hf.export import export_pretrained
from fshard.interop.hf.load import from_pretrained
from fshard.interop.nn.functional import from_module
from fshard.interop.nn.meta_init import init, meta_module
from fshard.plan.report.plan import Plan
from fshard.plan.schedule import Schedule
from fshard.sharding.collectives import (
    all_gather,
    all_to_all,
    pmax,
    pmean,
    ppermute,
    psum,
    psum_scatter,
    varying,
)
from fshard.sharding.gather import from_local, gather, scatter
from fshard.sharding.ragged import ragged_all_to_all
from fshard.sharding.reshard import reshard
from fshard.sharding.shard import shard
from fshard.sharding.sharded import Sharded
from fshard.transforms.accumulate import accumulate
from fshard.transforms.cast import cast
from fshard.transforms.debug import debug
from fshard.transforms.fsdp import fsdp
from fshard.transforms.grad import grad, value_and_grad
from fshard.transforms.jit import jit
from fshard.transforms.offload import offload, to_disk, to_host
from fshard.transforms.remat import remat
from fshard.transforms.reproducible import reproducible
from fshard.transforms.seeded import seeded
from fshard.utils.errors import FshardError, FshardWarning, PeerError

__version__ = "0.1.0"

__all__ = [
    "FshardError",
    "FshardWarning",
    "Mesh",
    "PeerError",
    "Plan",
    "Schedule",
    "Sharded",
    "abstract_mesh",
    "accumulate",
    "all_gather",
    "all_to_all",
    "cast",
    "debug",
    "export",
    "export_pretrained",
    "from_dtensor",
    "from_local",
    "from_module",
    "from_pretrained",
    "fsdp",
    "gather",
    "grad",
    "init",
    "jit",
    "launch",
    "load",
    "make_mesh",
    "meta_module",
    "offload",
    "optim",
    "pmax",
    "pmean",
    "ppermute",
    "psum",
    "psum_scatter",
    "ragged_all_to_all",
    "remat",
    "reproducible",
    "reshard",
    "save",
    "scatter",
    "seeded",
    "shard",
    "testing",
    "to_disk",
    "to_dtensor",
    "to_host",
    "tree",
    "value_and_grad",
    "varying",
]
