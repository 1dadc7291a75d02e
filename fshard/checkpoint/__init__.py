"""Checkpoints that load at any world size."""

from fshard.checkpoint.atomic_io import reading, write_atomically
from fshard.checkpoint.materialize import Fill, copier, filled
from fshard.checkpoint.metadata import contents, resolve_mesh
from fshard.checkpoint.safetensors_io import Stored
from fshard.utils.paths import StrPath
