"""Immutable descriptions of meshes, layouts and collectives. Nothing here does I/O."""

from fshard.core.comm_op import CommOp, Fingerprint
from fshard.core.layout import Layout, OffloadTarget
from fshard.core.mesh import Axes, Mesh, World, coordinates, members
from fshard.core.summation import summable
from fshard.core.trace_state import TensorMeta, effect, recorder
